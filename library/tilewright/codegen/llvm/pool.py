"""The thread pool behind `launch`, as LLVM text.

A launch cuts its range into units and deals each thread a contiguous share, in that thread's slot. One
word of the slot holds `epoch, threads, high, low` in 16 bits each. A thread claims half of what is left with
a compare-and-swap: from the front of its own share, and then from the back of the others'. The caller is
thread 0 and waits only for units that have been claimed, so a worker that is asleep delays nothing.
A claim keeps its launch alive, so the slot's other fields are read only after one.

The pool serves one launch at a time. A caller that finds it taken works alone, and keeps trying.
"""

from __future__ import annotations

from string import Template

from tilewright.target.cpu import MAX_THREADS, Cpu

UNITS_PER_THREAD = 16
LINGER_PAUSES = 64
SPIN_NS = 300_000
# Exported objects share these symbols, so the number changes whenever their layout or protocol does.
PREFIX = "tilewright1"
LAUNCH, RESET = f"{PREFIX}_launch", f"{PREFIX}_reset"

_POOL = """
; word, task, context, count, units | awake, pthread, mutex, condition, the last epoch dealt
%slot = type { i64, ptr, ptr, i64, i64, [11 x i64], i64, i64, [8 x i64], [8 x i64], i64, [13 x i64] }
; taken, workers, cores, the caller's core, the workers' affinity mask
%pool = type { i64, i64, i64, i64, [16 x i64] }
@$P.slots = $linkage global [$most x %slot] zeroinitializer, align 128
@$P.pool = $linkage global %pool zeroinitializer, align 128
@$P.done = $linkage global [16 x i64] zeroinitializer, align 128

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)

; Run all that can be claimed from one slot. Returns the number of units.
define internal i64 @$P.drain(i64 %from, i64 %me) nounwind {
entry:
  %slot = getelementptr %slot, ptr @$P.slots, i64 %from
  %own = icmp eq i64 %from, %me
  br label %look
look:
  %total = phi i64 [0, %entry], [%total, %claim], [%more, %run]
  %word = load atomic i64, ptr %slot monotonic, align 8
  %low = and i64 %word, 65535
  %word16 = lshr i64 %word, 16
  %high = and i64 %word16, 65535
  %word32 = lshr i64 %word, 32
  %threads = and i64 %word32, 65535
  %some = icmp ult i64 %low, %high
  %invited = icmp ult i64 %me, %threads
  %go = and i1 %some, %invited
  br i1 %go, label %claim, label %out
claim:
  %left = sub i64 %high, %low
  %kept = lshr i64 %left, 1
  %take = sub i64 %left, %kept
  %step = select i1 %own, i64 1, i64 -65536
  %change = mul i64 %take, %step
  %new = add i64 %word, %change
  %swap = cmpxchg ptr %slot, i64 %word, i64 %new acquire monotonic
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %run, label %look
run:
  %job.at = getelementptr %slot, ptr %slot, i64 0, i32 1
  %job = load { ptr, ptr, i64, i64 }, ptr %job.at
  %task = extractvalue { ptr, ptr, i64, i64 } %job, 0
  %context = extractvalue { ptr, ptr, i64, i64 } %job, 1
  %count = extractvalue { ptr, ptr, i64, i64 } %job, 2
  %units = extractvalue { ptr, ptr, i64, i64 } %job, 3
  %back = sub i64 %high, %take
  %first = select i1 %own, i64 %low, i64 %back
  %last = add i64 %first, %take
  %first.scaled = mul i64 %first, %count
  %last.scaled = mul i64 %last, %count
  %begin = udiv i64 %first.scaled, %units
  %end = udiv i64 %last.scaled, %units
  call void %task(ptr %context, i64 %begin, i64 %end, i64 %me)
  %more = add i64 %total, %take
  br label %look
out:
  ret i64 %total
}

; Drain every slot, starting with our own. A worker reports its units as it goes; the caller returns them.
; Stolen work is in another core's cache, so linger first: the launch may end by itself. A worker sees that
; when its epoch is no longer %mark, and the caller when all the units done add up to %mark.
define internal i64 @$P.work(i64 %me, i64 %threads, i64 %mark) nounwind {
entry:
  %worker = icmp ne i64 %me, 0
  %slot = getelementptr %slot, ptr @$P.slots, i64 %me
  %watched = select i1 %worker, ptr %slot, ptr @$P.done
  br label %visit
visit:
  %from = phi i64 [%me, %entry], [%next, %advance]
  %total = phi i64 [0, %entry], [%more, %advance]
  %units = call i64 @$P.drain(i64 %from, i64 %me)
  %more = add i64 %total, %units
  %own = icmp eq i64 %from, %me
  %some = icmp ne i64 %units, 0
  %tell = and i1 %some, %worker
  br i1 %tell, label %report, label %linger
report:
  %before = atomicrmw add ptr @$P.done, i64 %units release
  br label %linger
linger:
  %spins = phi i64 [0, %visit], [0, %report], [%spun, %pause]
  %seen = load atomic i64, ptr %watched monotonic, align 8
  %epoch = lshr i64 %seen, 48
  %moved.on = icmp ne i64 %epoch, %mark
  %sum = add i64 %seen, %more
  %complete = icmp eq i64 %sum, %mark
  %over = select i1 %worker, i1 %moved.on, i1 %complete
  br i1 %over, label %out, label %pause
pause:
  $pause
  %spun = add i64 %spins, 1
  %brief = icmp ult i64 %spun, $linger
  %patient = and i1 %brief, %own
  br i1 %patient, label %linger, label %advance
advance:
  %after = add i64 %from, 1
  %wraps = icmp uge i64 %after, %threads
  %next = select i1 %wraps, i64 0, i64 %after
  %round = icmp eq i64 %next, %me
  br i1 %round, label %out, label %visit
out:
  ret i64 %more
}

; A worker's life: spin until its slot's epoch changes, sleep if that takes long, and work.
define internal ptr @$P.serve(ptr %number) nounwind {
entry:
  %time = alloca [2 x i64]
  %time.ns = getelementptr i64, ptr %time, i64 1
  %me = ptrtoint ptr %number to i64
  %slot = getelementptr %slot, ptr @$P.slots, i64 %me
  %awake = getelementptr %slot, ptr %slot, i64 0, i32 6
  %mutex = getelementptr %slot, ptr %slot, i64 0, i32 8
  %condition = getelementptr %slot, ptr %slot, i64 0, i32 9
  br label %idle
idle:
  %seen = phi i64 [0, %entry], [%epoch, %work], [%seen, %woken]
  call i32 @clock_gettime(i32 0, ptr %time)
  %since = load i64, ptr %time.ns
  br label %spin
spin:
  %spins = phi i8 [0, %idle], [%spun, %pause], [0, %clock]
  %word = load atomic i64, ptr %slot acquire, align 8
  %epoch = lshr i64 %word, 48
  %same = icmp eq i64 %epoch, %seen
  br i1 %same, label %pause, label %called
pause:
  $pause
  %spun = add i8 %spins, 1
  %due = icmp eq i8 %spun, 0
  br i1 %due, label %clock, label %spin
clock:
  call i32 @clock_gettime(i32 0, ptr %time)
  %now = load i64, ptr %time.ns
  %waited = sub i64 %now, %since
  %long = icmp ugt i64 %waited, $spin_ns
  br i1 %long, label %doze, label %spin
doze:
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i64 0, ptr %awake seq_cst, align 8
  %again = load atomic i64, ptr %slot seq_cst, align 8
  %again.epoch = lshr i64 %again, 48
  %still = icmp eq i64 %again.epoch, %seen
  br i1 %still, label %sleep, label %woken
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %woken
woken:
  store atomic i64 1, ptr %awake monotonic, align 8
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %idle
called:
  %word32 = lshr i64 %word, 32
  %threads = and i64 %word32, 65535
  %quit = icmp eq i64 %threads, 0
  br i1 %quit, label %out, label %work
work:
  call i64 @$P.work(i64 %me, i64 %threads, i64 %epoch)
  br label %idle
out:
  ret ptr null
}

define internal void @$P.wake(ptr %slot) nounwind {
entry:
  %awake.at = getelementptr %slot, ptr %slot, i64 0, i32 6
  %awake = load atomic i64, ptr %awake.at seq_cst, align 8
  %asleep = icmp eq i64 %awake, 0
  br i1 %asleep, label %signal, label %out
signal:
  %mutex = getelementptr %slot, ptr %slot, i64 0, i32 8
  %condition = getelementptr %slot, ptr %slot, i64 0, i32 9
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i64 1, ptr %awake.at monotonic, align 8
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_signal(ptr %condition)
  br label %out
out:
  ret void
}

; Start the workers that are missing, and keep all of them on the caller's cores but off the one it is on.
define internal void @$P.arrange(i64 %wanted, i32 %core) nounwind {
entry:
  %mask = alloca [16 x i64]
  $first_use
  $count_cores
  store i64 %cores, ptr $cores
  %core64 = sext i32 %core to i64
  store i64 %core64, ptr $core
  %threads = call i64 @llvm.smin.i64(i64 %wanted, i64 %cores)
  %had = load i64, ptr $workers
  br label %grow
grow:
  %workers = phi i64 [%had, %entry], [%new, %start]
  %new = add i64 %workers, 1
  %short = icmp slt i64 %new, %threads
  br i1 %short, label %start, label %grown
start:
  %slot = getelementptr %slot, ptr @$P.slots, i64 %new
  %awake = getelementptr %slot, ptr %slot, i64 0, i32 6
  %handle = getelementptr %slot, ptr %slot, i64 0, i32 7
  %mutex = getelementptr %slot, ptr %slot, i64 0, i32 8
  %condition = getelementptr %slot, ptr %slot, i64 0, i32 9
  %epoch = getelementptr %slot, ptr %slot, i64 0, i32 10
  store i64 0, ptr %slot
  store i64 0, ptr %epoch
  store i64 1, ptr %awake
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  %number = inttoptr i64 %new to ptr
  %error = call i32 @pthread_create(ptr %handle, ptr null, ptr @$P.serve, ptr %number)
  %started = icmp eq i32 %error, 0
  br i1 %started, label %grow, label %grown
grown:
  store i64 %workers, ptr $workers
  $place
  ret void
}

define $linkage void @$LAUNCH(ptr %task, ptr %context, i64 %count, i64 %limit) nounwind {
entry:
  %wanted = call i64 @llvm.smin.i64(i64 %count, i64 %limit)
  %several = icmp sgt i64 %wanted, 1
  br i1 %several, label %try, label %few
few:
  %any = icmp sgt i64 %count, 0
  br i1 %any, label %alone, label %out
alone:
  call void %task(ptr %context, i64 0, i64 %count, i64 0)
  br label %out
try:
  %taken = atomicrmw xchg ptr @$P.pool, i64 1 acquire
  %ours = icmp eq i64 %taken, 0
  br i1 %ours, label %inspect, label %busy
busy:
  %front = lshr i64 %count, 1
  call void %task(ptr %context, i64 %front, i64 %count, i64 0)
  tail call void @$LAUNCH(ptr %task, ptr %context, i64 %front, i64 %limit)
  ret void
inspect:
  %core = $which_core
  %core64 = sext i32 %core to i64
  %last.core = load i64, ptr $core
  %moved = icmp ne i64 %core64, %last.core
  %awake = load atomic i64, ptr getelementptr (%slot, ptr @$P.slots, i64 1, i32 6) monotonic, align 8
  %cold = icmp eq i64 %awake, 0
  %had.cores = load i64, ptr $cores
  %had.workers = load i64, ptr $workers
  %possible = call i64 @llvm.smin.i64(i64 %wanted, i64 %had.cores)
  %had.threads = add i64 %had.workers, 1
  %short = icmp slt i64 %had.threads, %possible
  %stale = or i1 %moved, %cold
  %rearrange = or i1 %stale, %short
  br i1 %rearrange, label %arrange, label %plan
arrange:
  call void @$P.arrange(i64 %wanted, i32 %core)
  br label %plan
plan:
  %cores = load i64, ptr $cores
  %workers = load i64, ptr $workers
  %present = add i64 %workers, 1
  %allowed = call i64 @llvm.smin.i64(i64 %wanted, i64 %cores)
  %threads = call i64 @llvm.smin.i64(i64 %allowed, i64 %present)
  %finest = mul i64 %threads, $units
  %units = call i64 @llvm.smin.i64(i64 %count, i64 %finest)
  %done.before = load atomic i64, ptr @$P.done monotonic, align 8
  %threads32 = shl i64 %threads, 32
  br label %deal
deal:
  %above = phi i64 [%threads, %plan], [%thread, %deal]
  %high = phi i64 [%units, %plan], [%low, %deal]
  %thread = sub i64 %above, 1
  %scaled = mul i64 %units, %thread
  %low = udiv i64 %scaled, %threads
  %slot = getelementptr %slot, ptr @$P.slots, i64 %thread
  %task.at = getelementptr %slot, ptr %slot, i64 0, i32 1
  %context.at = getelementptr %slot, ptr %slot, i64 0, i32 2
  %count.at = getelementptr %slot, ptr %slot, i64 0, i32 3
  %units.at = getelementptr %slot, ptr %slot, i64 0, i32 4
  store ptr %task, ptr %task.at
  store ptr %context, ptr %context.at
  store i64 %count, ptr %count.at
  store i64 %units, ptr %units.at
  %epoch.at = getelementptr %slot, ptr %slot, i64 0, i32 10
  %last.epoch = load i64, ptr %epoch.at
  %epoch = add i64 %last.epoch, 281474976710656
  store i64 %epoch, ptr %epoch.at
  %header = or i64 %epoch, %threads32
  %high16 = shl i64 %high, 16
  %share = or i64 %high16, %low
  %word = or i64 %header, %share
  store atomic i64 %word, ptr %slot release, align 8
  %dealt = icmp eq i64 %thread, 0
  br i1 %dealt, label %publish, label %deal
publish:
  fence seq_cst
  br label %next
next:
  %sleeper = phi i64 [1, %publish], [%following, %wake]
  %all = icmp eq i64 %sleeper, %threads
  br i1 %all, label %work, label %wake
wake:
  %sleeper.slot = getelementptr %slot, ptr @$P.slots, i64 %sleeper
  call void @$P.wake(ptr %sleeper.slot)
  %following = add i64 %sleeper, 1
  br label %next
work:
  %mark = add i64 %done.before, %units
  %mine = call i64 @$P.work(i64 0, i64 %threads, i64 %mark)
  %goal = sub i64 %mark, %mine
  br label %wait
wait:
  %spins = phi i16 [0, %work], [%spun, %pause], [0, %yield]
  %done = load atomic i64, ptr @$P.done acquire, align 8
  %finished = icmp eq i64 %done, %goal
  br i1 %finished, label %release, label %pause
pause:
  $pause
  %spun = add i16 %spins, 1
  %long = icmp eq i16 %spun, 8192
  br i1 %long, label %yield, label %wait
yield:
  call i32 @sched_yield()
  br label %wait
release:
  store atomic i64 0, ptr @$P.pool release, align 8
  br label %out
out:
  ret void
}

; Forget the workers: after a fork they do not exist.
define $linkage void @$RESET() nounwind {
  store i64 0, ptr $workers
  store i64 0, ptr getelementptr (%slot, ptr @$P.slots, i64 1, i32 6)
  store atomic i64 0, ptr @$P.pool release, align 8
  ret void
}
"""

_ONE_THREAD = """
define $linkage void @$LAUNCH(ptr %task, ptr %context, i64 %count, i64 %limit) nounwind {
entry:
  %any = icmp sgt i64 %count, 0
  br i1 %any, label %alone, label %out
alone:
  call void %task(ptr %context, i64 0, i64 %count, i64 0)
  br label %out
out:
  ret void
}

define internal void @$P.stop() nounwind {
  ret void
}
"""

_LINUX = {
    "which_core": "call i32 @sched_getcpu()",
    "count_cores": """store i1024 -1, ptr %mask, align 8
  call i32 @sched_getaffinity(i32 0, i64 128, ptr %mask)
  %cores32 = call i32 @__sched_cpucount(i64 128, ptr %mask)
  %cores = zext i32 %cores32 to i64""",
    "place": """%bit = and i64 %core64, 1023
  %byte = lshr i64 %bit, 3
  %byte.at = getelementptr i8, ptr %mask, i64 %byte
  %shift64 = and i64 %bit, 7
  %shift = trunc i64 %shift64 to i8
  %only = icmp eq i64 %cores, 1
  %one = select i1 %only, i8 0, i8 1
  %caller = shl i8 %one, %shift
  %others = xor i8 %caller, -1
  %bits = load i8, ptr %byte.at
  %cleared = and i8 %bits, %others
  store i8 %cleared, ptr %byte.at
  %order = call i32 @memcmp(ptr %mask, ptr $mask, i64 128) nobuiltin
  call ptr @memcpy(ptr $mask, ptr %mask, i64 128) nobuiltin
  %same = icmp eq i32 %order, 0
  %settled = select i1 %same, i64 %had, i64 0
  br label %next
next:
  %placed = phi i64 [%settled, %grown], [%worker, %place]
  %all = icmp eq i64 %placed, %workers
  br i1 %all, label %out, label %place
place:
  %worker = add i64 %placed, 1
  %thread.at = getelementptr %slot, ptr @$P.slots, i64 %worker, i32 7
  %thread = load i64, ptr %thread.at
  call i32 @pthread_setaffinity_np(i64 %thread, i64 128, ptr %mask)
  br label %next
out:""",
    "declarations": """
declare i32 @sched_getcpu()
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @__sched_cpucount(i64, ptr)
declare i32 @pthread_setaffinity_np(i64, i64, ptr)
declare i32 @memcmp(ptr, ptr, i64)
declare ptr @memcpy(ptr, ptr, i64)
""",
}
_ELSEWHERE = dict.fromkeys(_LINUX, "") | {
    "which_core": "add i32 0, 0",
    "count_cores": "%cores = add i64 $most, 0",
}

# What the loader does for a pool inside Python, an exported pool does for itself.
_STANDALONE = """
@$P.once = $linkage global [2 x i64] zeroinitializer
declare i32 @pthread_once(ptr, ptr)
declare i32 @pthread_atfork(ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)

define internal void @$P.watch_forks() nounwind {
  call i32 @pthread_atfork(ptr null, ptr null, ptr @$RESET)
  ret void
}

; End the workers, before their code is unloaded. A word with a new epoch and no threads tells one to quit.
define internal void @$P.stop() nounwind {
entry:
  %taken = atomicrmw xchg ptr @$P.pool, i64 1 acquire
  %ours = icmp eq i64 %taken, 0
  br i1 %ours, label %next, label %out
next:
  %stopped = phi i64 [0, %entry], [%worker, %stop]
  %workers = load i64, ptr $workers
  %all = icmp eq i64 %stopped, %workers
  br i1 %all, label %reset, label %stop
stop:
  %worker = add i64 %stopped, 1
  %slot = getelementptr %slot, ptr @$P.slots, i64 %worker
  %old = load atomic i64, ptr %slot monotonic, align 8
  %epoch = and i64 %old, -281474976710656
  %word = add i64 %epoch, 281474976710656
  store atomic i64 %word, ptr %slot seq_cst, align 8
  call void @$P.wake(ptr %slot)
  %thread.at = getelementptr %slot, ptr %slot, i64 0, i32 7
  %thread = load i64, ptr %thread.at
  call i32 @pthread_join(i64 %thread, ptr null)
  br label %next
reset:
  call void @$RESET()
  br label %out
out:
  ret void
}
"""
_PAUSE = {"x86_64": "call void @llvm.x86.sse2.pause()", "aarch64": "call void @llvm.aarch64.isb(i32 15)"}
STOP = f"{PREFIX}.stop"


def pool_text(cpu: Cpu, standalone: bool = False) -> str:
    """Defines LAUNCH and RESET. On Hexagon, LAUNCH runs everything on the caller.

    A `standalone` pool has weak symbols, so that all copies in a program are one. It resets itself after
    a fork, and defines STOP for a destructor to call.
    """
    threaded = cpu.arch in _PAUSE
    system = _LINUX if threaded and "linux" in cpu.triple else _ELSEWHERE
    first_use = "call i32 @pthread_once(ptr @$P.once, ptr @$P.watch_forks)" if standalone else ""
    text = (_POOL + _STANDALONE * standalone if threaded else _ONE_THREAD) + "$declarations"
    text = Template(text).safe_substitute(system, first_use=first_use)
    fields = enumerate(("workers", "cores", "core", "mask"), start=1)
    return Template(text).substitute(
        {name: f"getelementptr (%pool, ptr @{PREFIX}.pool, i64 0, i32 {i})" for i, name in fields},
        P=PREFIX,
        LAUNCH=LAUNCH,
        RESET=RESET,
        linkage="weak" if standalone else "",
        most=MAX_THREADS,
        units=UNITS_PER_THREAD,
        linger=LINGER_PAUSES,
        spin_ns=SPIN_NS,
        pause=_PAUSE.get(cpu.arch),
    )
