// Runs emitted CUDA C on the CPU, for tests. Each thread is a fiber that runs until it must wait, so a missing
// barrier shows as a wrong result. Fragments are laid out as the PTX manual documents, and an asynchronous copy
// lands only when it is waited for.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ static inline
#define __launch_bounds__(threads)

struct Dim { int x, y, z; };
struct Pending { void* to; const void* from; int size, group; };
struct Fiber { ucontext_t context; Dim id; bool done; int groups, first, count; Pending copies[1024]; };
struct Gate { int arrived, round; };

static Dim blockIdx, threadIdx;
alignas(16) static unsigned char tw_shared[256 << 10];
static Fiber* fibers;
static ucontext_t scheduler;
static Gate block_gate, warp_gates[32];
static int me, threads, progress;
static const char* fault;
static struct { const void* a; const void* b; } posted[1024];

static void meet(Gate& gate, int count) {
  const int round = gate.round;
  progress++;
  if (++gate.arrived == count) gate = {0, round + 1};
  while (gate.round == round) swapcontext(&fibers[me].context, &scheduler);
}
static void __syncthreads() { meet(block_gate, threads); }
static void meet_warp() { meet(warp_gates[me / 32], 32); }
static void post(const void* a, const void* b = 0) { posted[me] = {a, b}; meet_warp(); }
static auto& from_lane(int lane) { return posted[me / 32 * 32 + lane]; }

template <class T> static T min(T a, T b) { return a < b ? a : b; }
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static double rsqrt(double x) { return 1 / sqrt(x); }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static float tw_from_float16(unsigned short h) { return __builtin_bit_cast(_Float16, h); }
static unsigned short tw_to_float16(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }

template <class T> static T __shfl_xor_sync(unsigned, T mine, int mask) {
  post(&mine);
  const T theirs = *(const T*)from_lane((me % 32) ^ mask).a;
  meet_warp();
  return theirs;
}

static void copy(void* to, const void* from, int size) {
  Fiber& f = fibers[me];
  if (((size_t)to | (size_t)from) % size) fault = "misaligned cp.async";
  memset(to, 0xFF, size);
  f.copies[f.count++ % 1024] = {to, from, size, f.groups};
}
static void tw_copy4(void* to, const void* from) { copy(to, from, 4); }
static void tw_copy8(void* to, const void* from) { copy(to, from, 8); }
static void tw_copy16(void* to, const void* from) { copy(to, from, 16); }
static void tw_commit() { fibers[me].groups++; }
template <int N> static void tw_wait() {
  for (Fiber& f = fibers[me]; f.first < f.count && f.copies[f.first % 1024].group < f.groups - N; f.first++) {
    const Pending& p = f.copies[f.first % 1024];
    memcpy(p.to, p.from, p.size);
  }
}

// Lanes 8m to 8m + 7 give the rows of matrix m. Lane l gets elements 2(l % 4) and the next of row l / 4.
static void ldmatrix(unsigned* to, const void* row, int matrices, bool transposed) {
  if ((size_t)row % 16) fault = "misaligned ldmatrix";
  post(row);
  for (int m = 0; m < matrices; m++) {
    unsigned short pair[2];
    for (int e = 0; e < 2; e++) {
      const int r = me % 32 / 4, c = me % 4 * 2 + e;
      pair[e] = ((const unsigned short*)from_lane(8 * m + (transposed ? c : r)).a)[transposed ? r : c];
    }
    memcpy(to + m, pair, 4);
  }
  meet_warp();
}
static void tw_ldmatrix2(unsigned* to, const void* row) { ldmatrix(to, row, 2, false); }
static void tw_ldmatrix4(unsigned* to, const void* row) { ldmatrix(to, row, 4, false); }
static void tw_ldmatrix2_trans(unsigned* to, const void* row) { ldmatrix(to, row, 2, true); }
static void tw_ldmatrix4_trans(unsigned* to, const void* row) { ldmatrix(to, row, 4, true); }

// With g = lane / 4, t = lane % 4 and n elements in a register, element i of a lane is at
//   A: row g + 8 (i / n % 2), column n t + i % n + 4 n (i / 2n)
//   B: row n t + i % n + 4 n (i / n), column g
//   C: row g + 8 (i / 2), column 2 t + i % 2
template <class E, class T, class F> static void mma(T* c[4], const unsigned* a, const unsigned* b, F widen) {
  const int n = 4 / sizeof(E);
  T left[16][8 * n], right[8 * n][8];
  post(a, b);
  for (int lane = 0; lane < 32; lane++) {
    const int g = lane / 4, t = lane % 4;
    for (int i = 0; i < 4 * n; i++)
      left[g + 8 * (i / n % 2)][n * t + i % n + 4 * n * (i / (2 * n))] = widen(((const E*)from_lane(lane).a)[i]);
    for (int i = 0; i < 2 * n; i++)
      right[n * t + i % n + 4 * n * (i / n)][g] = widen(((const E*)from_lane(lane).b)[i]);
  }
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 8 * n; k++) *c[i] += left[me % 32 / 4 + 8 * (i / 2)][k] * right[k][me % 4 * 2 + i % 2];
  meet_warp();
}
#define MMA(kind, E, T, widened) \
  static inline void tw_mma_##kind(T& c0, T& c1, T& c2, T& c3, const unsigned* a, const unsigned* b) { \
    T* c[] = {&c0, &c1, &c2, &c3}; \
    mma<E>(c, a, b, [](E x) -> T { return widened; }); \
  }
MMA(f16, unsigned short, float, tw_from_float16(x))
MMA(bf16, unsigned short, float, __uint_as_float((unsigned)x << 16))
MMA(s8, signed char, int, x)
MMA(u8, unsigned char, int, x)

static void (*kernel)(void**);
static void** arguments;
static void start() { kernel(arguments); fibers[me].done = true; progress++; }

// Returns 0, or what went wrong. Odd blocks run their threads in reverse.
static const char* launch(void (*entry)(void**), const int* shape, void** args) {
  const int stack = 128 << 10, blocks = shape[0] * shape[1] * shape[2], shared = shape[6];
  threads = shape[3] * shape[4] * shape[5], kernel = entry, arguments = args, fault = 0;
  fibers = (Fiber*)malloc(threads * sizeof(Fiber));
  char* stacks = (char*)malloc((size_t)threads * stack);
  for (int b = 0; b < blocks && !fault; b++) {
    blockIdx = {b % shape[0], b / shape[0] % shape[1], b / shape[0] / shape[1]};
    memset(tw_shared, 0xFF, shared + 256);
    for (int t = 0; t < threads; t++) {
      Fiber& f = fibers[t];
      f.id = {t % shape[3], t / shape[3] % shape[4], t / shape[3] / shape[4]};
      f.done = f.groups = f.first = f.count = 0;
      getcontext(&f.context);
      f.context.uc_stack = {stacks + (size_t)t * stack, 0, stack};
      f.context.uc_link = &scheduler;
      makecontext(&f.context, start, 0);
    }
    for (int running = threads; running && !fault;) {
      running = progress = 0;
      for (int t = 0; t < threads; t++) {
        if (fibers[me = b % 2 ? threads - 1 - t : t].done) continue;
        threadIdx = fibers[me].id;
        swapcontext(&scheduler, &fibers[me].context);
        running += !fibers[me].done;
      }
      if (running && !progress) fault = "threads wait at a barrier that others never reach";
    }
    for (int n = 0; n < 256; n++)
      if (tw_shared[shared + n] != 0xFF) fault = "a write past the end of shared memory";
  }
  free(stacks);
  free(fibers);
  return fault;
}
