"""Small scripts in the forms that people write, and ways to schedule and to damage them."""

import contextlib
import re
import textwrap

import numpy as np

import tilewright as tw


def script(params, body):
    """`params` is like "A 4 6, I 3 int32": a name, the extents and maybe a dtype for each."""
    declared = []
    for name, *rest in map(str.split, params.split(",")):
        dtype = rest.pop() if rest and not rest[-1].isdigit() else "float32"
        declared.append(f'{name}: T.Buffer({tuple(map(int, rest))}, "{dtype}")')
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    return f"@T.prim_func\ndef main({', '.join(declared)}):\n{body}\n"


def inputs(func, seed=0):
    """Small whole numbers, so that sums are exact in any order. Integers are valid as indices."""
    rng = np.random.default_rng(seed)
    return [rng.integers(0 if "int" in p.dtype else -3, 4, p.shape).astype(p.dtype) for p in func.inputs]


PLAIN = {
    "matmul and relu": script("A 6 4, B 4 5, D 6 5", """
        C = T.alloc_buffer((6, 5))
        for i, j, k in T.grid(6, 5, 4):
            with T.block("C"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    C[vi, vj] = 1.0
                C[vi, vj] += A[vi, vk] * B[vk, vj]
        for i, j in T.grid(6, 5):
            with T.block("D"):
                vi, vj = T.axis.remap("SS", [i, j])
                D[vi, vj] = T.max(C[vi, vj], 0)"""),
    "padded convolution": script("X 1 9 2, W 3 2, Y 1 5", """
        P = T.alloc_buffer((1, 11, 2))
        for n, i, c in T.grid(1, 11, 2):
            P[n, i, c] = T.if_then_else(1 <= i < 10, X[n, i - 1, c], 0.0)
        for n, i in T.grid(1, 5):
            Y[n, i] = 0
            for r, c in T.grid(3, 2):
                Y[n, i] += P[n, 2 * i + r, c] * W[r, c]"""),
    "row maximum": script("X 4 6, Y 4 6", """
        M = T.alloc_buffer((4,))
        S = T.alloc_buffer((4, 6))
        for i in range(4):
            M[i] = T.min_value("float32")
            for k in range(6):
                M[i] = T.max(X[i, k], M[i])
            for j in range(6):
                S[i, j] = X[i, j] - M[i]
        for i, j in T.grid(4, 6):
            Y[i, j] = S[i, j] * S[i, 5 - j]"""),
    "stencils": script("A 12, D 8", """
        B = T.alloc_buffer((12,))
        C = T.alloc_buffer((10,))
        for i in range(12):
            B[i] = A[i] * 2
        for i in range(10):
            C[i] = B[i] + B[i + 2]
        for i in range(8):
            D[i] = C[i] - C[i + 2]"""),
    "gather": script("A 4 3, J 5 int32, C 5", """
        B = T.alloc_buffer((4, 3))
        for i, j in T.grid(4, 3):
            B[i, j] = A[i, j] + 1
        for i in range(5):
            C[i] = A[0, 0]
            for k in range(3):
                C[i] = C[i] + B[J[i], k]"""),
}  # fmt: skip

FORMS = {
    "transposed write": script("A 3 4, B 4 3", "for i, j in T.grid(3, 4):\n B[j, i] = A[i, j]"),
    "flattened write": script("A 3 4, B 12", "for i, j in T.grid(3, 4):\n B[j * 3 + i] = A[i, j]"),
    "unflattened write": script("A 12, B 3 4", "for i in range(12):\n B[i // 4, i % 4] = A[i]"),
    "reshaped write": script("A 2 6, B 3 4", """
        for i, j in T.grid(2, 6):
            B[(i * 6 + j) // 4, (i * 6 + j) % 4] = A[i, j]"""),
    "blocked write": script("A 12 2, B 2 3 2 2", """
        for c, h in T.grid(12, 2):
            B[c // 6, c // 2 % 3, h, c % 2] = A[c, h]"""),
    "reversed write": script("A 5, B 5", "for i in range(5):\n B[4 - i] = A[i]"),
    "concatenation": script("A 3, B 4, C 7", """
        for i in range(3):
            with T.block("left"):
                vi = T.axis.S(3, i)
                C[vi] = A[vi]
        for i in range(4):
            with T.block("right"):
                vi = T.axis.S(4, i)
                C[vi + 3] = B[vi]"""),
    "interleaving": script("A 4, B 4, C 8", "for i in range(4):\n C[2 * i] = A[i]\n C[2 * i + 1] = B[i]"),
    "fill then interior": script("A 4, B 6", """
        for i in range(6):
            B[i] = 7
        for i in range(1, 5):
            B[i] = A[i - 1]"""),
    "guarded pieces": script("A 5, B 5", """
        for i in range(5):
            if i >= 1:
                B[i] = A[i - 1]
            if i < 1:
                B[i] = 9"""),
    "if and else": script("A 5, B 5", """
        for i in range(5):
            if i == 0 or i > 3:
                B[i] = 0
            elif A[i] > 0:
                B[i] = A[i + 1]
            else:
                B[i] = A[i - 1]"""),
    "tiles by hand": script("A 10 7, B 10", """
        for io, ii in T.grid(3, 4):
            i = io * 4 + ii
            if i < 10:
                B[i] = 0
                for ko, ki in T.grid(2, 4):
                    if ko * 4 + ki < 7:
                        B[i] += A[i, ko * 4 + ki]"""),
    "stepped loops": script("A 8, B 8", """
        for i in range(0, 8, 4):
            for j in T.vectorized(4):
                B[i + j] = A[i + j] + i"""),
    "triangle": script("A 5, B 5", """
        for i in range(5):
            B[i] = 0
            for k in range(i + 1):
                B[i] += A[k]"""),
    "left-nested sum": script("A 3 4, B 3", """
        for i, k in T.grid(3, 4):
            with T.sblock("B"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    B[vi] = A[vi, 0]
                B[vi] = B[vi] + A[vi, vk] - A[0, vk] * 2 + 1"""),
    "product": script("A 4, B", "B[()] = 2\nfor k in range(4):\n B[()] = (A[k] + 5) * B[()]"),
    "count": script("A 3, B 3", "for i in range(3):\n B[i] = A[i]\n for k in range(4):\n  B[i] -= 1"),
    "conditional sum": script("A 9, B 1", """
        B[0] = 0
        for k in range(9):
            if A[k] > 0:
                B[0] += A[k]"""),
    "two sums in a block": script("A 3 4, V 3", """
        S = T.alloc_buffer((3,))
        Q = T.alloc_buffer((3,))
        for i, k in T.grid(3, 4):
            with T.block("sums"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    S[vi] = 0
                    Q[vi] = 0
                s: T.float32 = S[vi] + A[vi, vk]
                q: T.float32 = Q[vi] + A[vi, vk] * A[vi, vk]
                S[vi] = s
                Q[vi] = q
        for i in range(3):
            V[i] = Q[i] * 4 - S[i] * S[i]"""),
    "clamped and curved indices": script("A 10, B 4 4", """
        for i, j in T.grid(4, 4):
            B[i, j] = A[T.min(T.max(3 * i - j, 0), 7)] + A[i * j] + A[T.abs(i - j)] + i"""),
    "dilated input": script("A 4, B 9", """
        for i in range(T.int64(9)):
            B[i] = T.Select(i >= 1 and i < 8 and (i - 1) % 2 == 0, A[(i - 1) // 2], 0)"""),
    "groups": script("X 6 4, W 3 2 6, Y 4 6", """
        for i, o in T.grid(4, 6):
            Y[i, o] = 0
            for r, c in T.grid(3, 2):
                Y[i, o] += T.if_then_else(i + r >= 1, X[i + r - 1, o // 3 * 2 + c] * W[r, c, o], 0.0)"""),
    "three factors": script("A 3 4, B 4 5, C 5 2, D 3 2", """
        for i, l in T.grid(3, 2):
            D[i, l] = 0
            for j, k, unused in T.grid(4, 5, 2):
                D[i, l] += A[i, j] * B[j, k] * C[k, l] - A[i, j] * C[k, 0] / 2"""),
}  # fmt: skip

OLD_SPELLING = """
import tvm
from tvm.script import tir as Tir

M, N = 3, 2 * 2
DTYPE = "float32"

@Tir.prim_func
def scale(a: Tir.handle, B: Tir.Buffer[(M, N), DTYPE]) -> None:
    \"""Twice the input.\"""
    Tir.func_attr({"global_symbol": "scale", "tir.noalias": Tir.bool(True), "level": Tir.int64(2)})
    A = Tir.match_buffer(a, [Tir.int64(M), N], dtype=DTYPE, offset_factor=1)
    with Tir.block("root"):
        Tir.reads()
        Tir.block_attr({"unroll": 16})
        for i in Tir.serial(0, M, annotations={"hint": [1, "a"]}):
            for j in Tir.thread_binding(A.shape[1], thread="threadIdx.x"):
                with Tir.block("B"):
                    vi = Tir.axis.S(Tir.int64(M), i)
                    vj = Tir.axis.spatial(N, j)
                    Tir.reads(A[vi, 0:N])
                    Tir.writes([B[vi, vj]])
                    B[vi, vj] = Tir.fabs(A[vi, vj], dtype="float32") * Tir.cast(2, "float32")
"""

MODULE = """
@I.ir_module
class Module:
    I.module_attrs({"version": 3})
    I.module_global_infos({"vdevice": [I.vdevice("llvm"), I.vdevice("llvm:threads=1", 1, "local")]})

    @T.prim_func
    def main(X: T.Buffer((2, 3), "float32"), Y: T.Buffer((6,), "float32")):
        cls = Module
        H = T.alloc_buffer((3, 2))
        cls.square(X, H)
        Module.square(H.data, Y)

    @T.prim_func(private=True)
    def square(A: T.Buffer((6,), "float32"), B: T.Buffer((6,), "float32")):
        T.func_attr({"vdevice": I.lookup_vdevice("llvm", 1)})
        for i in range(6):
            B[i] = A[i] * A[i]
"""


def scheduled(func, rng, steps=8):
    """`func` after random steps, of which those that are refused do not count."""
    sch = tw.Schedule(func)
    for _ in range(steps * 3):
        block, other = (sch.get_block(name) for name in rng.choices(list(sch.func.blocks), k=2))
        loops, hosts = sch.get_loops(block), sch.get_loops(other)
        if not loops or not hosts or len(sch.func.blocks) > 12:
            continue
        at = rng.randrange(len(loops))
        loop, host, factor = loops[at], rng.choice(hosts), rng.randint(1, 4)
        name, *args = rng.choice([
            ("split", loop, [None, factor]), ("split", loop, [factor, None]), ("fuse", *loops[at : at + 2]),
            ("reorder", *rng.sample(loops, len(loops))), ("loop_partition", loop, [factor, None]),
            *[("compute_at", block, host, factor == 1), ("reverse_compute_at", block, host)] * 3,
            ("compute_inline", block), ("reverse_compute_inline", block), ("rfactor", loop, 0),
            ("cache_read", block, 0, "local"), ("cache_write", block, 0, "global"),
            ("decompose_reduction", block, loop), ("decompose_padding", block, loop),
            ("parallel", loop), ("vectorize", loop), ("unroll", loop), ("annotate", loop, "note", factor),
            ("storage_align", block, 0, 0, 4, 1),
            ("transform_layout", block, ("write", 0), lambda *i: (i[0] // 2, *i[1:], i[0] % 2)),
        ])  # fmt: skip
        with contextlib.suppress(tw.ScheduleError):
            getattr(sch, name)(*args)
            if not (steps := steps - 1):
                break
    return sch.func


def damaged(text, rng):
    """`text` with one number, loop variable, operator or line in its body changed."""
    head, body = re.split(r"(?<=\):\n)", text, maxsplit=1)
    lines, names = body.splitlines(keepends=True), re.findall(r"for (\w+)", body) or ["i"]
    if rng.random() < 0.1:
        del lines[rng.randrange(len(lines))]
        return head + "".join(lines)
    pattern, change = rng.choice([
        *[(r"(?<![\w.])\d+\b(?!\.)", lambda n: str(int(n) + rng.choice((-1, 1))))] * 3,
        (rf"\b({'|'.join(names)})\b(?=[ )\]])(?! in)", lambda _: rng.choice(names)),
        (r" [-+] ", lambda sign: " - " if "+" in sign else " + "),
        (r"\brange\b", lambda _: "T.parallel"),
    ])  # fmt: skip
    if not (found := list(re.finditer(pattern, body))):
        return text
    spot = rng.choice(found)
    return head + body[: spot.start()] + change(spot[0]) + body[spot.end() :]
