"""Kernels as CUDA C or OpenCL C."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.codegen.c import arithmetic
from tilewright.codegen.c.arithmetic import held_as, is_half
from tilewright.codegen.c.dialects import CUDA, MMA_TYPES, OPENCL, Dialect
from tilewright.codegen.c.values import Values, uniform
from tilewright.ir.dtypes import BITS, is_float, itemsize
from tilewright.ir.expr import Buffer, Cast, Const, Expr, Load, Select
from tilewright.ir.index import Index, Var, const
from tilewright.lower.flat import Store
from tilewright.lower.gpu.copies import substituted
from tilewright.lower.gpu.statements import (
    THREADS,
    VECTOR_BYTES,
    Barrier,
    Fragment,
    Kernel,
    Mma,
    Prefetch,
    Repeat,
    Shuffle,
    Step,
    When,
    for_all_lanes,
    run_start,
    walk,
    whole_vectors,
)
from tilewright.lower.gpu.textures import Image
from tilewright.schedule.edit import live
from tilewright.schedule.tensor_cores import FIRST_CAPABILITY
from tilewright.target.gpu import Gpu

NAME = "@"


@dataclass(frozen=True)
class Printed:
    """`text` has `NAME` for the kernel's name. It takes `args`, then if it `checks_indices` an int to set."""

    text: str
    args: tuple[Buffer, ...]
    checks_indices: bool


def dialect(gpu: Gpu) -> Dialect:
    return CUDA if gpu.api == "cuda" else OPENCL


def print_kernel(kernel: Kernel, gpu: Gpu, images: Mapping[Buffer, Image]) -> Printed:
    return _Printer(kernel, gpu, images).printed()


def source(kernels: Iterable[str], gpu: Gpu) -> str:
    """Kernels, after the helpers that they name."""
    text = "\n\n".join(kernels)
    words = set(re.findall(r"tw_\w+|double", text))
    return (
        "\n\n".join([*(helper for name, helper in dialect(gpu).helpers.items() if name in words), text])
        + "\n"
    )


def _unrounded(value: Expr) -> Expr:
    """Inlining rounds a padded half through float32, which changes nothing but hides the copy."""
    match value:
        case Cast(Cast(Select(_, Load(), Const()) as padded, "float32"), dtype) if is_half(dtype):
            return padded if padded.dtype == dtype else value
    return value


class _Printer:
    def __init__(self, kernel: Kernel, gpu: Gpu, images: Mapping[Buffer, Image]) -> None:
        self.kernel, self.c = kernel, dialect(gpu)
        self.v = Values(self.c, kernel, images)
        self.asynchronous, self.prefetching = gpu.capability >= FIRST_CAPABILITY, False
        self.reads, self.writes = kernel.reads, kernel.writes
        stores = [s for s in walk(kernel.body) if isinstance(s, Store) and s.buffer in self.writes]
        self.revisits = len(stores) > len(self.writes) or not set(self.writes).isdisjoint(self.reads)
        self.fence = " | CLK_GLOBAL_MEM_FENCE" * self.revisits

    def printed(self) -> Printed:
        kernel, c, v = self.kernel, self.c, self.v
        args, params = tuple(dict.fromkeys((*self.reads, *self.writes))), []
        for buffer in args:
            written = buffer in self.writes
            kind = c.pointer.format(type="const " * (not written) + c.types[buffer.dtype])
            # Through a restricted pointer, a compiler would carry a value across a barrier.
            kind += c.restrict * (not (written and self.revisits))
            if buffer in v.images:
                kind = f"__{'write' if written else 'read'}_only image2d_array_t"
            params.append(f"{kind} {v.names.setdefault(buffer, v.fresh('global'))}")
        offset = 0
        for buffer, size in kernel.shared.items():
            name, kind = v.names.setdefault(buffer, v.fresh("shared")), c.types[buffer.dtype]
            if c is CUDA:
                v.say(f"{kind}* const {name} = ({kind}*)(tw_shared + {offset});")
            else:
                v.say(f"__local {kind} {name}[{size}] __attribute__((aligned({VECTOR_BYTES})));")
            offset += whole_vectors(size, buffer) * itemsize(buffer.dtype)
        for buffer, size in kernel.private.items():
            v.say(f"{held_as(c, buffer.dtype)} {v.names.setdefault(buffer, v.fresh('local'))}[{size}];")
        for axis, var in kernel.axes.items():
            if var.extent > 1:
                v.say(f"const int {v.names.setdefault(var, axis[0] + axis[-1])} = {c.axes[axis]};")
        self.steps(kernel.body)
        params += [c.pointer.format(type="int") + " status"] * v.checks_indices
        head = c.kernel.format(threads=math.prod(kernel.block), **dict(zip("xyz", kernel.block)))
        text = "\n".join([head, f"{NAME}({', '.join(params)}) {{", *v.lines, "}"])
        return Printed(text, args, v.checks_indices)

    def steps(self, body: Iterable[Step]) -> None:
        v = self.v
        for step in body:
            if isinstance(step, Store):
                self.store(step, None)
            elif isinstance(step, Repeat):
                self.loop(step)
            elif isinstance(step, When):
                with self.guarded(step.guards):
                    self.steps(step.body)
            elif isinstance(step, Barrier):
                if self.asynchronous and step.in_flight is not None:
                    v.say(f"tw_wait<{step.in_flight}>();")
                v.say(self.c.barrier.format(fence=self.fence))
            elif isinstance(step, Prefetch) and self.asynchronous:
                self.prefetching = True
                self.steps(step.body)
                self.prefetching = False
                v.say("tw_commit();")
            elif isinstance(step, Shuffle):
                self.shuffle(step)
            elif isinstance(step, Fragment):
                self.fragment(step)
            elif isinstance(step, Mma):
                operands = [f"&{v.element(load.buffer, load.at[0])}" for load in (step.left, step.right)]
                sums = [v.element(step.buffer, at) for at in step.at]
                v.say(f"tw_mma_{MMA_TYPES[step.dtype]}({', '.join(sums + operands)});")
            else:
                self.steps(step.body)

    def guarded(self, guards: Sequence[Index]) -> contextlib.AbstractContextManager[None]:
        return self.v.block(f"if ({self.v.test(guards)})") if guards else contextlib.nullcontext()

    def loop(self, loop: Repeat) -> None:
        v, lane, first = self.v, loop.var, loop.body[0] if loop.body else None
        if loop.kind == "vector" and isinstance(first, Store) and self.moves_vectors(first, lane):
            guards = [for_all_lanes(guard, lane) for guard in first.guards]
            edges = [guard for guard in guards if lane in guard.vars]
            if all(guard.coefficient(lane) is not None for guard in edges):
                ends = live(guard.substitute({lane: const(n)}) for guard in edges for n in (0, lane.hi))
                with self.guarded([guard for guard in guards if guard not in edges]):
                    with self.guarded(ends):
                        self.store(replace(first, guards=()), lane)
                    if ends:
                        with v.block("else"):
                            self.loop(Repeat(lane, "unroll", (replace(first, guards=tuple(edges)),)))
                return
        name = v.names[lane] = v.fresh("i")
        if loop.kind != "serial":
            v.say("#pragma unroll")
        with v.block(f"for ({v.counter(lane.extent)} {name} = 0; {name} < {lane.extent}; ++{name})"):
            self.steps(loop.body)

    def moves_vectors(self, store: Store, lane: Var) -> bool:
        accesses = [(store.buffer, store.at), *((load.buffer, load.at[0]) for load in store.value.loads)]
        return any(self.v.run(buffer, at, lane) for buffer, at in accesses)

    def store(self, store: Store, lane: Var | None) -> None:
        v, buffer, value = self.v, store.buffer, _unrounded(store.value)
        v.begin(value)
        with self.guarded(store.guards):
            if isinstance(value, Select) and isinstance(value.otherwise, Const) and not store.reducer:
                condition = uniform(value.condition, lane)
                if isinstance(value.then, Load) and lane not in condition.vars:  # padding: a copy, or a fill
                    for head, side in (
                        (f"if ({v.value(condition)[0]})", value.then),
                        ("else", value.otherwise),
                    ):
                        with v.block(head):
                            self.store(replace(store, value=side, guards=()), lane)
                    return
            if self.prefetching and self.copy(store, lane):
                return
            places = (
                [store.at.substitute({lane: const(n)}) for n in range(lane.extent)] if lane else [store.at]
            )
            if store.reducer:
                return self.reduce(
                    store.reducer, buffer, places, v.value(value, lane, store.reducer in ("min", "max"))
                )
            texts = v.bits(value, buffer.dtype, lane) if v.is_packed(buffer) else v.value(value, lane)
            if (
                is_half(buffer.dtype)
                and not v.is_packed(buffer)
                and not isinstance(value, Const | Cast | Load)
            ):
                texts = [arithmetic.cast(self.c, text, "float32", buffer.dtype) for text in texts]
            if not (run := v.run(buffer, store.at, lane)):
                for at, text in zip(places, texts):
                    v.say(f"{v.element(buffer, at)} = {text};")
                return
            start, width = run
            for n in range(0, len(texts), width):
                if buffer in v.images:
                    texel = f"(float4)({', '.join(texts)})"
                    v.say(f"write_imagef({v.names[buffer]}, {v.texel(buffer, start)}, {texel});")
                else:
                    parts = [f"({self.c.types[buffer.dtype]}){text}" for text in texts[n : n + width]]
                    v.say(v.vector(self.c.store, buffer, start + n, width, parts))

    def reduce(self, reducer: str, buffer: Buffer, places: Sequence[Index], terms: Sequence[str]) -> None:
        packed = self.v.is_packed(buffer)
        for at, term in zip(places, terms):
            element = self.v.element(buffer, at)
            old = f"tw_from_{buffer.dtype}({element})" if packed else element
            new = arithmetic.operation(self.c, reducer, buffer.dtype, old, term)
            self.v.say(f"{element} = {f'tw_to_{buffer.dtype}({new})' if packed else new};")

    def copy(self, store: Store, lane: Var | None) -> bool:
        """Start a copy from global to shared memory that bypasses registers, if the store can be one."""
        v, source = self.v, store.value
        if not isinstance(source, Load) or source.buffer not in self.reads:
            return False
        size, sides = itemsize(source.dtype), [(store.buffer, store.at), (source.buffer, source.at[0])]
        runs = [v.run(buffer, at, lane) for buffer, at in sides]
        width = min(run[1] if run else 1 for run in runs)
        if size * width < 4:
            return False
        for n in range(0, lane.extent if lane else 1, width):
            first = {lane: const(n)} if lane else {}
            to, origin = (v.element(buffer, at.substitute(first)) for buffer, at in sides)
            v.say(f"tw_copy{size * width}(&{to}, &{origin});")
        return True

    def shuffle(self, step: Shuffle) -> None:
        v, dtype = self.v, step.buffer.dtype
        mine, kind = v.element(step.buffer, const(0)), held_as(self.c, dtype)
        moved = mine if is_float(dtype) or BITS[dtype] >= 32 else f"(int){mine}"
        for shift in reversed(range(step.width.bit_length() - 1)):
            other = v.named(f"__shfl_xor_sync(0xFFFFFFFFu, {moved}, {1 << shift})", kind)
            self.reduce(step.reducer, step.buffer, [const(0)], [other])

    def fragment(self, step: Fragment) -> None:
        """Register `r` of lane `l` has word `l % 4` of row `l // 4` of one 8-row, 16-byte matrix."""
        v, buffer, [at], row, depth = self.v, step.value.buffer, step.value.at, step.row, step.depth
        lane, high, size = self.kernel.axes[THREADS[0]].index, row.extent // 8, itemsize(buffer.dtype)
        guards = [for_all_lanes(for_all_lanes(guard, row), depth) for guard in step.guards]
        wide, registers = VECTOR_BYTES // size, [v.element(step.buffer, step.at + r) for r in range(2 * high)]
        down, across = lane // 8 % high * 8, lane // 8 // high % 2 * wide
        whole = buffer in self.kernel.shared and not any(guard.vars & {row, depth} for guard in guards)
        forms = [("", depth, {row: down + lane % 8, depth: across})]
        forms += [("_trans", row, {row: down, depth: across + lane % 8})] * (size == 2)
        for suffix, along, place in forms if whole else ():
            if run_start(at, along, wide) is not None:
                with self.guarded(guards):
                    address = v.element(buffer, at.substitute(place))
                    v.say(f"tw_ldmatrix{len(registers)}{suffix}(&{registers[0]}, &{address});")
                if guards:
                    v.say(f"else {' = '.join(registers)} = 0;")
                return
        for r, register in enumerate(registers):
            v.say(f"{register} = 0;")
            for n in range(4 // size):
                place = {row: lane // 4 + r % high * 8, depth: lane % 4 * (4 // size) + r // high * wide + n}
                one = substituted(Store(buffer, at, step.value, step.guards), place)
                v.begin(one.value)
                with self.guarded(live(one.guards)):
                    [bits] = v.bits(one.value, buffer.dtype, None) if size == 2 else v.value(one.value)
                    unsigned = self.c.types[f"uint{8 * size}"]
                    v.say(f"{register} |= (unsigned)({unsigned}){bits} << {8 * size * n};")
