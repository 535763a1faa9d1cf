"""Small random programs whose results are exact in any order of evaluation, and random steps on them."""

from __future__ import annotations

import math
import random
from typing import Any, NamedTuple

import numpy as np

from tilewright.ir import dtypes, index
from tilewright.ir.expr import Buffer, Expr, IndexValue, Load, Select, all_of, cast, const, holds, op, select
from tilewright.ir.index import Index, Var
from tilewright.ir.program import Block, Definition, PrimFunc, nest
from tilewright.schedule import Schedule
from tilewright.schedule.edit import common
from tilewright.schedule.intrinsics import INTRINSICS, same_form

EXTENTS = (1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 13, 16, 17, 35)
MAX_POINTS = 2500
EXACT = {"bfloat16": 1 << 8, "float16": 1 << 11, "float32": 1 << 24, "float64": 1 << 30}
FORMS = {"same": 26, "reduce": 9, "window": 3, "shift": 2, "pad": 3, "clamp": 1, "flip": 1, "stride": 1}
FORMS |= {"repeat": 1, "wrap": 1, "fixed": 1, "gather": 1, "digits": 1, "diagonal": 1}
Term = tuple[Expr, int]  # a value, and a bound on its magnitude


def pick(rng: random.Random, weights: dict[Any, Any]) -> Any:
    return rng.choices(list(weights), list(weights.values()))[0]


class Program:
    """A chain or diamond of stages. Floats hold only whole numbers that their type has exactly."""

    def __init__(self, rng: random.Random) -> None:
        self.rng, self.sizes = rng, [rng.choice(EXTENTS) for _ in range(3)]
        self.dtype = rng.choice([*dtypes.BITS, *["float32"] * 10, "int32"])
        self.ranges: dict[Buffer, tuple[int, int]] = {}
        self.bounds: dict[Buffer, int] = {}
        self.stages: list[Definition] = []
        shape = [rng.choice(self.sizes) for _ in range(rng.choice((1, 2, 2, 2, 3, 3)))]
        source = self.input(tuple(shape if math.prod(shape) < 700 else shape[:1]), self.dtype)
        stages = rng.choice((1, 2, 2, 3, 3, 4, 5))
        if rng.random() < 0.1:
            source, stages = self.product(), stages // 2
        for _ in range(stages):
            source = self.stage(source if rng.random() < 0.8 else rng.choice(list(self.bounds)))
        read = {buffer for stage in self.stages for buffer in stage.reads}
        outputs = [s.buffer for s in self.stages if s.buffer not in read or rng.random() < 0.08]
        body = tuple(nest(stage.buffer.name, stage) for stage in self.stages)
        self.func = PrimFunc((*self.ranges, *outputs), body)

    def inputs(self) -> list[Any]:
        rng = np.random.default_rng(self.rng.getrandbits(32))
        drawn = [(rng.integers(low, high + 1, b.shape), b.dtype) for b, (low, high) in self.ranges.items()]
        return [np.asarray(values).astype(dtypes.numpy_dtype(dtype)) for values, dtype in drawn]

    def input(self, shape: tuple[int, ...], dtype: str, below: int | None = None) -> Buffer:
        buffer = Buffer(f"X{len(self.ranges)}", shape, dtype, constant=self.rng.random() < 0.15)
        low, high = (0, 1) if dtype == "bool" else (0, 3) if dtype.startswith("u") else (-3, 3)
        self.ranges[buffer], self.bounds[buffer] = (0, below - 1) if below else (low, high), below or 3
        return buffer

    def define(
        self, axes: list[Var], spatial: list[Var], term: Term, reducer: str | None, init: Expr | None
    ) -> Buffer:
        buffer = Buffer(f"S{len(self.stages)}", tuple(axis.extent for axis in spatial), term[0].dtype)
        self.stages.append(Definition(buffer, tuple(axes), tuple(spatial), term[0], reducer, init))
        self.bounds[buffer] = term[1]
        return buffer

    def product(self) -> Buffer:
        """A matmul in the types of an intrinsic."""
        meaning, m, n, k = self.rng.choice(list(INTRINSICS.values())).meaning, *self.sizes
        i, j, r, depth = Var("v_i", min(m, 5)), Var("v_j", n), Var("v_k", k), meaning.reduce[0].extent
        first, second = (load.dtype for load in meaning.loads)
        a, at = Load(self.input((i.extent, k), first), (i.index, r.index)), (j.index, r.index)
        at = self.rng.choice((at, at[::-1], (r.index // depth, j.index, r.index % depth)))
        b, dtype = Load(self.input(tuple(e.hi + 1 for e in at), second), at), meaning.buffer.dtype
        value = op("mul", cast(a, dtype), cast(b, dtype))
        return self.define([i, j, r], [i, j], (value, 9 * k + 1), "add", const(1, dtype))

    def fit(self, term: Term, dtype: str, most: int) -> Term:
        """`term` in `dtype`. For a float, a value that may exceed `most` is hashed down to 1."""
        value, bound = term
        if not dtypes.is_float(dtype):
            wraps = dtype.startswith("u") or bound > 100
            return cast(value, dtype), 1 if dtype == "bool" else 1 << 64 if wraps else bound
        if bound > most:
            value, bound = op("floormod", cast(value, "int32"), const(3, "int32")), 1
            value = op("sub", value, const(1, "int32"))
        return cast(value, dtype), bound

    def operand(self, axes: list[Var], dtype: str) -> Term:
        rng, kind = self.rng, self.rng.random()
        used = [axis for axis in axes if rng.random() < 0.7]
        if kind < 0.08:
            return const(1 if dtype == "bool" else 2, dtype), 2
        if kind < 0.16 and used:
            return IndexValue(used[0].index, "int32"), used[0].extent
        if kind < 0.55 or not axes:
            rng.shuffle(used)
            buffer = self.input(tuple(axis.extent for axis in used), dtype)
            return Load(buffer, tuple(axis.index for axis in used)), 3
        buffer, at, free = rng.choice(list(self.bounds)), [], list(axes)
        for size in buffer.shape:
            axis = next((axis for axis in free if axis.extent == size), rng.choice(axes))
            free = [other for other in free if other is not axis]
            at.append(axis.index % size)
        return Load(buffer, tuple(at)), self.bounds[buffer]

    def stage(self, source: Buffer) -> Buffer:
        rng, spatial, reduce, tests = self.rng, list[Var](), list[Var](), list[Expr]()

        def axis(extent: int, group: list[Var] = spatial) -> Index:
            group.append(Var(f"v_{'i' if group is spatial else 'k'}{len(group)}", max(1, extent)))
            return group[-1].index

        def room() -> int:
            return MAX_POINTS // max(source.size, math.prod(a.extent for a in spatial + reduce))

        at, shifted = list[Index](), list[Index]()
        plain = rng.random() < 0.2
        for size in source.shape:
            small, shift = rng.randint(1, min(size, 3)), 0
            match "same" if plain or room() < 2 else pick(rng, FORMS):
                case "reduce":
                    e = axis(size, reduce)
                case "window":
                    stride = rng.choice((1, 1, 2))
                    e = axis((size - small) // stride + 1) * stride + axis(small, reduce)
                case "shift":
                    e, shift = axis(size - small + 1), small - 1
                case "pad":
                    e = axis(size + small + rng.randint(0, 2)) - small
                    e += axis(2, reduce) if rng.random() < 0.2 else 0
                    tests += [holds(e), holds(size - 1 - e)]
                case "clamp":
                    e = index.minimum(
                        index.maximum(axis(size + 2) - small, index.ZERO), index.const(size - 1)
                    )
                case "flip":
                    e = size - 1 - axis(size)
                case "stride":
                    e = axis((size - 1) // (step := rng.choice((2, 3, 5))) + 1) * step
                case "repeat":
                    e = axis(size * 2) // 2
                case "wrap":
                    e = (axis(size) + small) % size
                case "fixed":
                    e = index.const(small - 1)
                case "digits":
                    e = axis(size // small) * small + axis(small, rng.choice((spatial, reduce)))
                case "diagonal" if spatial:
                    e = spatial[-1].index // small % size
                case "gather":
                    where = axis(rng.choice((size, small + 1)), rng.choice((spatial, spatial, reduce)))
                    table = self.input(
                        (where.hi + 1,), rng.choice(("int32", "int64", "uint8")), min(size, 99)
                    )
                    if rng.random() < 0.4:
                        own = Var("v_t", table.size)
                        table = self.define([own], [own], (Load(table, (own.index,)), size), None, None)
                    e = index.lookup(Load(table, (where,)), size)
                case _:
                    e = axis(size)
            at.append(e)
            shifted.append(e + shift)
        for group, chance in ((spatial, 0.5 if reduce else 0.1), (reduce, 0.05)):
            if len(spatial) < 4 and rng.random() < chance and (extent := rng.choice(self.sizes)) <= room():
                axis(extent, group)
        if rng.random() < 0.25:
            rng.shuffle(spatial)

        dtype = self.dtype if rng.random() < 0.85 else rng.choice(list(dtypes.BITS))
        floats, count = dtypes.is_float(dtype), math.prod(a.extent for a in reduce)
        if count * 3 > EXACT.get(dtype, math.inf):
            dtype = "float32"
        most = max(1, EXACT.get(dtype, 0) // (count + 1))
        side = max(1, math.isqrt(most) // 2)
        logic = ["min", "max"] + ["and", "or", "xor"] * (not floats)
        value, bound = self.fit((Load(source, tuple(at)), self.bounds[source]), dtype, side)
        others = [(Load(source, tuple(shifted)), self.bounds[source])] if shifted != at else []
        if tests and not others and rng.random() < 0.8:
            value, tests = select(all_of(tests), value, const(rng.choice((0, 0, 1)), dtype)), []
        for term in [
            *others,
            *(self.operand(spatial + reduce, dtype) for _ in range(rng.choice((0, 1, 1, 2)))),
        ]:
            other, size = self.fit(term, dtype, side)
            name = rng.choice(logic + ["add", "sub", "mul", "mul", "mul", "where"] * 3 * (dtype != "bool"))
            value = (
                select(op("lt", other, value), other, value) if name == "where" else op(name, value, other)
            )
            grown = bound * size if name == "mul" else 2 * (bound + size)
            value, bound = self.fit((value, grown), dtype, most if name == "mul" and count > 1 else side * 4)
            if bound > side and len(self.stages) % 2:
                break
            value, bound = self.fit((value, bound), dtype, most // side)
        if tests:
            value = select(all_of(tests), value, const(0, dtype))
        reducer, init = None, None
        if reduce:
            reducer = rng.choice(logic + ["add"] * 6 * (dtype != "bool") + ["mul"] * (dtype != "bool"))
            exact_product = reducer == "mul" and floats
            value, bound = self.fit((value, bound), dtype, 1 if exact_product else most)
            start = (
                self.operand(spatial, dtype) if rng.random() < 0.3 else (const(rng.randint(0, 1), dtype), 1)
            )
            init, first = self.fit(start, dtype, most)
            bound = 1 << 64 if reducer == "mul" and not floats else bound * count + first
            bound = bound if floats else self.fit((value, 2 * bound), dtype, 0)[1]
        axes = spatial + reduce
        if rng.random() < 0.1:
            rng.shuffle(axes)
        return self.define(axes, spatial, (value, bound), reducer, init)


class At(NamedTuple):
    """The loop at this depth around a block."""

    block: str
    depth: int


Step = tuple[Any, ...]  # a method's name, and its arguments
MOVES = {"split": 14, "tile": 4, "fuse": 5, "reorder": 8, "compute_at": 16, "reverse_compute_at": 14}
MOVES |= {"vectorize": 8, "unroll": 6, "parallel": 4, "rfactor": 4, "loop_partition": 2, "cache_read": 3}
MOVES |= {"cache_write": 4, "compute_inline": 2, "reverse_compute_inline": 2, "decompose_reduction": 3}
MOVES |= {"decompose_padding": 3, "transform_layout": 3, "reindex_cache_read": 1, "reindex_cache_write": 1}
MOVES |= {"pad_einsum": 2, "storage_align": 1, "set_scope": 1, "add_unit_loop": 1, "annotate": 1, "bind": 1}


def take(sch: Schedule, step: Step) -> Any:
    name, *args = step
    return getattr(sch, name)(*(sch.get_loops(a.block)[a.depth] if isinstance(a, At) else a for a in args))


def _index_map(rng: random.Random, rank: int, keep: list[int]) -> str:
    items = [f"i{d}" for d in keep]
    if items:
        last, by = items.pop(rng.randrange(len(items))), rng.choice((2, 3, 4, 8))
        forms = [[last], [f"{last} // {by}", f"{last} % {by}"], [f"{last} * 2 + 1"], [f"40 - {last}"]]
        items += rng.choice([*forms, forms[1], forms[1], [f"{last} + {(items or [0])[0]}"], [f"{last} // 2"]])
    rng.shuffle(items)
    return f"lambda {', '.join(f'i{d}' for d in range(rank))}: ({''.join(f'{item}, ' for item in items)})"


def random_steps(rng: random.Random, func: PrimFunc) -> list[Step]:
    """A step or a few, which are often legal, and sometimes aimed at random."""
    name, blocks = pick(rng, MOVES), list(func.blocks.values())
    wild = rng.random() < 0.1
    dots = [
        (b, of)
        for b in blocks
        for of in INTRINSICS.values()
        if same_form(b.definition.value, of.meaning.value)
    ]
    name = rng.choice(("tensorize", "pad_einsum")) if dots and rng.random() < 0.2 else name

    def choice(options: list[Any], fits: Any) -> Any:
        return rng.choice(options if wild else list(filter(fits, options)) or options)

    def loop(of: Block, fits: Any = lambda l: l.extent > 1) -> At:
        path = func.paths[of.name]
        return At(of.name, choice(list(range(len(path) or 1)), lambda d: path and fits(path[d])))

    block = rng.choice(blocks)
    if name in ("rfactor", "decompose_reduction", "pad_einsum"):
        block = choice(blocks, lambda b: b.definition.reducer)
    elif name in ("compute_at", "compute_inline", "transform_layout", "storage_align"):
        block = choice(blocks, lambda b: b.buffer not in func.params)
    elif name == "decompose_padding":
        block = choice(blocks, lambda b: isinstance(b.definition.value, Select))
    elif name.startswith("reverse"):
        block = choice(blocks, lambda b: any(map(func.writers, b.reads)))
    path, axes, at = func.paths[block.name], block.definition.axes, loop(block)
    factor = rng.choice((1, 2, 2, 2, 3, 3, 4, 4, 5, 8, 16))
    steps: list[Step]
    match name:
        case "split":
            factors = [[None, factor]] * 3 + [[factor, None], [None, 2, factor], [factor, None, 3], [3, 6]]
            steps = [(name, at, rng.choice(factors))]
        case "tile":
            d, order = at.depth, rng.choice(((0, 2, 1, 3), (2, 0, 3, 1), (0, 2, 3, 1), (2, 0, 1, 3)))
            steps = [("split", At(block.name, d + n), [None, rng.choice((2, 3, 4))]) for n in (1, 0)]
            steps.append(("reorder", *(At(block.name, d + n) for n in order)))
        case "tensorize":
            block, intrinsic = rng.choice(dots)
            last = len(func.paths[block.name]) - 1
            lanes, outer, inner = (At(block.name, last + n) for n in (-1, 0, 1))
            steps = [("split", outer, [None, intrinsic.meaning.reduce[0].extent]), ("reorder", outer, lanes)]
            steps += [("vectorize", outer), (name, inner, intrinsic.name)]
        case "fuse":
            count = rng.choice((2, 2, 3))
            first = rng.randrange(max(1, len(path) - count + 1))
            steps = [(name, *(At(block.name, first + n) for n in range(count)))]
        case "reorder":
            depths = rng.sample(range(len(path)), min(len(path), rng.choice((2, 2, 3, 5))))
            steps = [(name, *(At(block.name, d) for d in depths))] if len(depths) > 1 else []
        case "compute_at" | "reverse_compute_at":
            near = func.readers(block.buffer) if name == "compute_at" else []
            near = near or [writer for buffer in block.reads for writer in func.writers(buffer)] or blocks
            host = rng.choice(blocks if wild else near)
            shared = common(*(func.paths[b.name] for b in near)) if name == "compute_at" else ()
            target = loop(host, lambda l: l in shared or not (shared or l.var in host.reduce_loops))
            steps = [(name, block.name, target, rng.random() < 0.3, rng.choice((-1, -1, -1, -1, -2, 0, 1)))]
        case "vectorize":
            steps = [(name, At(block.name, len(path) - 1) if rng.random() < 0.65 else at)]
        case "unroll":
            steps = [(name, loop(block, lambda l: l.kind == "serial" and 1 < l.extent <= 4))]
            copies = math.prod(l.extent for l in path if l.kind == "unroll")
            steps *= bool(path) and copies * path[steps[0][1].depth].extent <= 20  # keep compiling quick
        case "parallel" | "bind":
            at = loop(block, lambda l: l.extent > 1 and l.var not in block.reduce_loops)
            steps = [(name, at, *[rng.choice(("blockIdx.x", "threadIdx.x", "vthread"))] * (name == "bind"))]
        case "rfactor":
            steps = [(name, loop(block, lambda l: l.var in block.reduce_loops), rng.choice((0, -1, -1, 1)))]
        case "loop_partition":
            steps = [(name, at, rng.choice(([factor, None], [None, factor], [1, None, 1], [1, 2])))]
        case "cache_read":
            only = [block.name] * (rng.random() < 0.5)
            steps = [(name, block.name, rng.randrange(len(block.reads) or 1), "local", only)]
        case "cache_write":
            direct = [reader.name for reader in func.readers(block.buffer) if rng.random() < 0.15]
            steps = [(name, block.name, 0, rng.choice(("global", "local")), direct)]
        case "decompose_reduction" | "decompose_padding":
            steps = [(name, block.name, at)]
        case "transform_layout":
            layout = func.storage_of(block.buffer).layout
            rank = len(layout.indices if layout else block.buffer.shape)
            steps = [(name, block.name, ["write", 0], _index_map(rng, rank, list(range(rank))))]
        case "reindex_cache_read" | "reindex_cache_write":
            loads = block.definition.loads
            seen = loads[0].vars if loads and name.endswith("read") else block.definition.spatial
            keep = [d for d, axis in enumerate(axes) if axis in seen or rng.random() < 0.1]
            steps = [(name, block.name, 0, "global", _index_map(rng, len(axes), keep))]
        case "pad_einsum":
            steps = [(name, block.name, [rng.choice((1, 2, 4)) for _ in axes])]
        case "storage_align":
            steps = [(name, block.name, 0, rng.choice((0, -2, -1)), factor, rng.randrange(3))]
        case "set_scope":
            steps = [(name, block.name, 0, rng.choice(("local", "shared", "global")))]
        case "annotate":
            steps = [(name, at, "pragma_auto_unroll_max_step", 16)]
        case "add_unit_loop":
            steps = [(name, rng.choice((at, block.name)))]
        case _:
            steps = [(name, block.name)]
    return steps


def exists(func: PrimFunc, step: Step) -> bool:
    """Whether the loops that the step names are there."""
    return all(0 <= a.depth < len(func.paths.get(a.block, ())) for a in step if isinstance(a, At))
