"""A block's own loops as the CPU rules see them: how far each moves every address."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.codegen.llvm.values import MAX_SHUFFLED_STRIDE
from tilewright.ir.expr import Buffer, Holds, IndexValue
from tilewright.ir.index import Div, Index, Min, Mod, Var, atom_index, flatten, linear
from tilewright.ir.program import Block, PrimFunc
from tilewright.lower.loops import lanes_for
from tilewright.schedule import BlockRV, LoopRV, Schedule
from tilewright.space import stages
from tilewright.target.cpu import Cpu

TASKS_PER_THREAD = 8


class Axis(NamedTuple):
    """A loop. `strides` is elements a step, or None if irregular, for each load and then the store."""

    extent: int
    reduces: bool
    strides: tuple[int | None, ...]


@dataclass
class Nest:
    """`loops` and `axes` are the block's own loops of more than one step, outermost first."""

    sch: Schedule
    cpu: Cpu
    handle: BlockRV

    def __post_init__(self) -> None:
        path, own = self.sch.func.paths[self.handle.name], stages.own_loops(self.sch.func, self.handle.name)
        self.hosts = path[: len(path) - len(own)]
        handles = self.sch.get_loops(self.handle)
        self.host_handles, handles = handles[: len(self.hosts)], handles[len(self.hosts) :]
        self.units = [rv for rv, loop in zip(handles, own) if loop.extent == 1]
        self.loops = [rv for rv, loop in zip(handles, own) if loop.extent > 1]
        self.lanes = lanes_for([self.block], self.cpu)
        self.merged: list[list[Var]] = []
        self.measure()

    @property
    def block(self) -> Block:
        return self.sch.func.blocks[self.handle.name]

    def measure(self) -> None:
        block, func = self.block, self.sch.func
        self.addresses = [address(func, load.buffer, load.at) for load in block.loads]
        self.addresses.append(address(func, block.buffer, block.at))
        self.axes = tuple(
            Axis(v.extent, v in block.reduce_loops, tuple(e.coefficient(v) for e in self.addresses))
            for v in map(var_of, self.loops)
        )

    def tests(self) -> list[Index]:
        """Indices that matter for more than their address."""
        block = self.block
        found = [e.indices[0] for e in block.definition.value.walk() if isinstance(e, Holds | IndexValue)]
        found += [
            a.a - a.b for l in block.definition.loads for e in l.at for a in e.atoms() if isinstance(a, Min)
        ]
        return [*block.guards, *(e.substitute(block.bound) for e in found)]

    def split_periods(self) -> None:
        """Split each loop that is divided by a constant, by that constant: groups, phases, packed tiles."""
        for n, loop in reversed(list(enumerate(self.loops))):
            var, periods = var_of(loop), []
            for atom in (atom for e in (*self.addresses, *self.tests()) for atom in e.atoms()):
                if isinstance(atom, Div | Mod) and (step := atom.of.coefficient(var)):
                    phase = var in self.block.reduce_loops and atom.of.vars & self.block.spatial_loops
                    periods += [atom.by // math.gcd(atom.by, step)] * (not phase)
            if 1 < (period := min(periods, default=1)) < var.extent:
                self.loops[n : n + 1] = self.sch.split(loop, [None, period])
                self.measure()

    def contiguous_runs(self, reduces: bool) -> list[list[int]]:
        """Runs of loops, of one role, that every address sees as one longer loop."""
        tested = frozenset[Var]().union(*(e.vars for e in self.tests()))
        runs: list[list[int]] = []
        for n, axis in enumerate(self.axes):
            if axis.reduces != reduces or None in axis.strides or var_of(self.loops[n]) in tested:
                continue
            outer = tuple((stride or 0) * axis.extent for stride in axis.strides)
            if runs and runs[-1][-1] == n - 1 and self.axes[n - 1].strides == outer:
                runs[-1].append(n)
            else:
                runs.append([n])
        return [run for run in runs if len(run) > 1]

    def merge(self, runs: list[list[int]]) -> None:
        if runs and self.units:
            self.sch.reorder(*self.units, *self.loops)
        for run in sorted(runs, reverse=True):
            loops = self.loops[run[0] : run[-1] + 1]
            self.merged.append([var_of(loop) for loop in loops])
            self.loops[run[0] : run[-1] + 1] = [self.sch.fuse(*loops)]
        if runs:
            self.measure()

    def split(self, loop: LoopRV, size: int) -> tuple[list[LoopRV], list[LoopRV]]:
        """The loop over tiles of `size` and the loop within one. Either is absent if it has one step."""
        if size == 1 or size >= extent_of(loop):
            return ([loop], []) if size == 1 else ([], [loop])
        outer, inner = self.sch.split(loop, [None, size])
        return [outer], [inner]

    def arrange(self, *loops: LoopRV) -> None:
        order = [*self.units, *loops]
        if [rv.var for rv in order] != [
            loop.var for loop in self.sch.func.paths[self.handle.name][len(self.hosts) :]
        ]:
            self.sch.reorder(*order)


def var_of(loop: LoopRV) -> Var:
    assert loop.var is not None
    return loop.var


def extent_of(loop: LoopRV) -> int:
    return var_of(loop).extent


def address(func: PrimFunc, buffer: Buffer, at: tuple[Index, ...]) -> Index:
    """An element's address away from the borders, where no clamp holds it back."""
    layout, at = func.storage_of(buffer).layout, tuple(map(_unclamped, at))
    return flatten(layout(at), [e.hi + 1 for e in layout.indices]) if layout else flatten(at, buffer.shape)


def _unclamped(index: Index) -> Index:
    if not any(isinstance(atom, Min) for atom, _ in index.terms):
        return index
    sides = [max(a.a, a.b, key=lambda e: e.hi - e.lo) if isinstance(a, Min) else None for a, _ in index.terms]
    parts = [(_unclamped(e) if e else atom_index(atom), c) for e, (atom, c) in zip(sides, index.terms)]
    return linear(parts, index.const)


def access_cost(stride: int | None, lanes: int) -> float:
    """What one vector's worth of a load costs, in vector instructions."""
    if stride in (0, 1):
        return 1 if stride else 0.5
    return 1.5 * abs(stride) if stride and abs(stride) <= MAX_SHUFFLED_STRIDE else 2.5 * lanes


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def even_sizes(extent: int, most: int) -> list[int]:
    """Tile sizes up to `most`, each the smallest that gives its number of tiles."""
    return sorted({ceil_div(extent, ceil_div(extent, size)) for size in range(1, min(extent, most) + 1)})


def share(sch: Schedule, cpu: Cpu, loops: Sequence[LoopRV], whole: bool = False) -> None:
    """Run leading loops on the threads: just enough of them to balance, or with `whole`, all."""
    taken: list[LoopRV] = []
    tasks, enough = 1, TASKS_PER_THREAD * cpu.threads
    for loop in loops:
        if not whole and (tasks >= 4 * enough or (tasks >= enough and tasks % cpu.threads == 0)):
            break
        if not whole and tasks > 1 and extent_of(loop) > 16 * enough:  # keep the division out of the hot loop
            loop = sch.split(loop, [enough, None])[0]
        taken.append(loop)
        tasks *= extent_of(loop)
        if len(sch.get(loop).body) > 1:
            break
    if tasks > 1:
        sch.parallel(sch.fuse(*taken) if len(taken) > 1 else taken[0])
