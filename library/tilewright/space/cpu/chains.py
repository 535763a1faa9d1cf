"""Chains of blocks that can be run a slab at a time, so that what passes between them stays in cache."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from tilewright.ir import dtypes
from tilewright.ir.expr import Buffer
from tilewright.ir.index import ZERO, Var
from tilewright.ir.program import Call, Definition, PrimFunc
from tilewright.schedule import regions
from tilewright.space import stages
from tilewright.space.cpu.estimates import FAR_BYTES, NEAR_BYTES, STREAM_START
from tilewright.space.cpu.maps import NONE
from tilewright.space.cpu.nest import ceil_div
from tilewright.space.priors import Table
from tilewright.target.cpu import Cpu

MAX_RECOMPUTED = 1.6
MAX_LENGTH = 48
LAUNCH_COST = 4000
SLAB_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024, 4096)


class Slabs(NamedTuple):
    """Rows of (axis of the last block, how many leading axes go one step at a time, steps of the axis in a
    slab), and the blocks that each brings along."""

    table: Table
    members: dict[tuple[int, ...], list[str]]


def slabs(func: PrimFunc, last: str, cpu: Cpu) -> Slabs | None:
    """The ways to cut block `last` and what leads to it into slabs. None if there is no chain to fuse."""
    called = {arg for leaf, _ in func.leaves if isinstance(leaf, Call) for arg in leaf.args}
    chain, inside = [func.blocks[last]], {last}
    for block in reversed(func.blocks.values()):
        readers = {reader.name for reader in func.readers(block.buffer)}
        movable = block.buffer not in func.params and block.buffer not in called and len(chain) < MAX_LENGTH
        if (
            readers
            and readers <= inside
            and movable
            and stages.untouched(func, block.name)
            and not stages.is_constant(func, block)
        ):
            chain.append(block)
            inside.add(block.name)
    # A single reduction places its own feeders and epilogue, where its tiling wants them.
    reductions = [block for block in chain if block.definition.reducer]
    single = len(reductions) == 1 and chain[0] in (reductions[0], stages.epilogue(func, reductions[0]))
    if len(chain) == 1 or single:
        return None
    return _slabs(
        tuple(block.name for block in chain), tuple(_Same(block.definition) for block in chain), cpu
    )


class _Same:
    """A definition as a cache key: inlining makes an equal one anew for each candidate."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.key = definition.buffer, definition.axes, definition.value

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.key == other.key


@functools.lru_cache(maxsize=256)
def _slabs(names: tuple[str, ...], chain: tuple[_Same, ...], cpu: Cpu) -> Slabs:
    definitions = [same.definition for same in chain]
    lanes, shape = cpu.vector_bytes // 4, definitions[0].buffer.shape
    effort = [stages.work(d) / lanes / (3 if stages.is_contraction(d) else 1) for d in definitions]
    spills = sum(d.buffer.nbytes for d in definitions) > cpu.l2 * cpu.threads / 2
    apart = [
        e + LAUNCH_COST + d.buffer.nbytes * 2 / (FAR_BYTES * (1 if spills else 3))
        for e, d in zip(effort, definitions)
    ]
    costs: dict[tuple[int, ...], float] = {(NONE, 0, 0): sum(apart) / cpu.threads}
    members: dict[tuple[int, ...], list[str]] = {(NONE, 0, 0): []}
    light, made = not any(map(stages.is_contraction, definitions)), {d.buffer for d in definitions}
    cuts = [
        (axis, lead)
        for axis in range(len(shape))
        for lead in range(axis + 1)
        if lead == axis or shape[lead] > 1
    ]
    for axis, lead in cuts:
        extent = shape[axis]
        for size in _sizes(extent, lanes if axis == len(shape) - 1 else 1):
            count = math.prod(shape[:lead]) * ceil_div(extent, size)
            needed = _needed(definitions, (*[1] * lead, *shape[lead:axis], size, *shape[axis + 1 :]), count)
            if len(needed) == 1:
                continue
            held = sum(
                math.prod(box) * dtypes.itemsize(definitions[n].buffer.dtype) for n, box in needed.items()
            )
            speed = math.inf if held < cpu.l1 * 0.7 else NEAR_BYTES if held < cpu.l2 * 0.6 else FAR_BYTES
            total = count * held * 2 / speed + sum(apart[n] for n in range(len(chain)) if n not in needed)
            if light:  # this slab's inputs, and the next one's, pass through the cache too
                boxes = {b: box for n in needed for b, box in _reads(definitions[n], needed[n]).items()}
                passing = sum(
                    2 * math.prod(box) * dtypes.itemsize(b.dtype) for b, box in boxes.items() if b not in made
                )
                total += count * passing * max(0, math.log2((held + passing) / cpu.l1)) / NEAR_BYTES
            for n, box in needed.items():
                definition = definitions[n]
                width = next((e for e, full in zip(box[::-1], definition.buffer.shape[::-1]) if full > 1), 1)
                waste = 1 if definition.reducer and width < lanes else ceil_div(width, lanes) * lanes / width
                total += (
                    effort[n]
                    * min(waste, 4 if n else lanes)
                    * count
                    * math.prod(box)
                    / definition.buffer.size
                    + count * 25
                )
                if stages.is_contraction(definition):  # each slab fetches its operands again
                    total += count * sum(map(math.prod, _reads(definition, box).values())) * 4 / FAR_BYTES
            runs = count * math.prod(shape[lead:axis]) * (lead < axis)  # of consecutive bytes, in the result
            total += 4 * runs * STREAM_START / FAR_BYTES
            costs[axis, lead, size] = total * ceil_div(count, cpu.threads) / count
            members[axis, lead, size] = [names[n] for n in needed if n]
    return Slabs(Table(costs), members)


def _sizes(extent: int, unit: int) -> set[int]:
    """Slab sizes that are multiples of `unit`, and leave no short slab at the end."""
    units = ceil_div(extent, unit)
    return {min(extent, unit * ceil_div(units, ceil_div(units, size))) for size in SLAB_SIZES if extent > 1}


def _reads(definition: Definition, box: tuple[int, ...]) -> dict[Buffer, tuple[int, ...]]:
    """The extents of each buffer that one box of a definition reads."""
    inner = {axis: Var("inner", extent) for axis, extent in zip(definition.spatial, box)}
    outer = {
        a: Var("outer", ceil_div(a.extent, v.extent)).index * v.extent if v.extent < a.extent else ZERO
        for a, v in inner.items()
    }
    values = {axis: outer[axis] + var.index for axis, var in inner.items()}
    running = frozenset((*inner.values(), *definition.reduce))
    found: dict[Buffer, tuple[int, ...]] = {}
    for buffer in definition.reads:
        at = [[e.substitute(values) for e in load.at] for load in definition.loads if load.buffer is buffer]
        found[buffer] = tuple(extent for _, extent in regions.box(at, running, buffer.shape))
    return found


def _needed(definitions: list[Definition], slab: tuple[int, ...], count: int) -> dict[int, tuple[int, ...]]:
    """The box that each block must compute for one slab, for those that need not repeat much work."""
    needed, reads = {0: slab}, [_reads(definitions[0], slab)]
    for n, definition in enumerate(definitions[1:], 1):
        buffer = definition.buffer
        if all(m in needed for m, reader in enumerate(definitions) if buffer in reader.reads):
            box = tuple(map(max, zip(*(found[buffer] for found in reads if buffer in found))))
            if count * math.prod(box) <= MAX_RECOMPUTED * buffer.size:
                needed[n] = box
                reads.append(_reads(definition, box))
    return needed
