"""From one flat nest to the program of one thread. Bound loops become thread numbers, and guards."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from tilewright.errors import BuildError
from tilewright.ir.expr import Buffer, Const, Load, identity
from tilewright.ir.index import ZERO, Index, Var, const
from tilewright.lower import flat
from tilewright.lower.flat import Allocate, For, Statement, Store, Switch, stores
from tilewright.lower.gpu import all_reduce, copies, fragments
from tilewright.lower.gpu.barriers import with_barriers
from tilewright.lower.gpu.ownership import Memory
from tilewright.lower.gpu.statements import (
    BLOCKS,
    THREADS,
    Barrier,
    Kernel,
    Pipeline,
    Prefetch,
    Repeat,
    Step,
    When,
    whole_vectors,
)
from tilewright.schedule.edit import live

Around = tuple[For, ...]


@dataclass(frozen=True)
class Facts:
    """What was settled on the scheduled program, by flat buffer. `stages` is for the loops to pipeline."""

    memory: Mapping[Buffer, Memory]
    uncontested: Collection[Buffer]
    partials: Mapping[Buffer, all_reduce.AllReduce]
    fragments: Mapping[Buffer, Const]
    stages: Mapping[Var, int]
    shuffles: bool


def kernel(nest: tuple[Statement, ...], facts: Facts) -> Kernel:
    made = _Threads(nest, facts)
    body = made.steps(made.separated(nest), ())
    written = {store.buffer for store in stores(nest)}.difference(facts.uncontested)
    body = with_barriers(body, lambda b: b in made.shared or (b in written and b not in made.private))
    return Kernel(made.axes, body, made.shared, made.private)


def _declared(body: Iterable[Statement]) -> list[Buffer]:
    return [s.buffer for s in flat.walk(body) if isinstance(s, Allocate)]


class _Threads:
    def __init__(self, nest: tuple[Statement, ...], facts: Facts) -> None:
        self.facts = facts
        loops = [s for s in flat.walk(nest) if isinstance(s, For)]
        self.axes = {
            axis: Var(axis, max((loop.var.extent for loop in loops if loop.thread == axis), default=1))
            for axis in (*BLOCKS, *THREADS)
        }
        sizes = {buffer: buffer.size for buffer in _declared(nest)}
        self.private = {b: n for b, n in sizes.items() if facts.memory.get(b, "private") == "private"}
        self.shared = {b: n for b, n in sizes.items() if b not in self.private}

    def copied(self, buffers: Iterable[Buffer], count: int) -> dict[Buffer, int]:
        """Make room for `count` copies of each buffer, and give the distance between them."""
        distances = {}
        for buffer in buffers:
            sizes = self.private if buffer in self.private else self.shared
            distances[buffer] = (
                sizes[buffer] if sizes is self.private else whole_vectors(sizes[buffer], buffer)
            )
            sizes[buffer] = distances[buffer] * count
        return distances

    def separated(self, body: Iterable[Statement]) -> tuple[Statement, ...]:
        """Each thread and virtual thread gets its own copy of the tiles declared under it."""
        result: list[Statement] = []
        for s in body:
            if isinstance(s, Allocate) and s.buffer in self.facts.fragments:
                each = Var("register", s.buffer.size)
                result += [
                    s,
                    For(each, "unroll", (Store(s.buffer, each.index, self.facts.fragments[s.buffer]),)),
                ]
                continue
            if isinstance(s, Allocate | For):
                s = replace(s, body=self.separated(s.body))
            if not isinstance(s, For) or not s.thread or s.thread in BLOCKS:
                result.append(s)
                continue
            own = [b for b in _declared(s.body) if self.facts.memory.get(b) != "shared"]
            differ = copies.varying(s, [*own, *self.facts.partials])
            virtual = s.thread not in THREADS
            apart = [b for b in own if (b in differ if virtual else b in self.shared)]
            offsets = {b: s.var.index * step for b, step in self.copied(apart, s.var.extent).items()}
            inside = copies.shifted(s.body, offsets)
            result += copies.interleaved(s.var, inside) if virtual else [replace(s, body=inside)]
        return tuple(result)

    def steps(self, body: Iterable[Statement], around: Around) -> tuple[Step, ...]:
        result: list[Step] = []
        for s in body:
            if isinstance(s, Store):
                result += self.store(s, around)
            elif isinstance(s, For):
                result += self.loop(s, around)
            elif isinstance(s, Switch):
                cases = [(live((s.on - c.low, c.high - s.on)), self.steps(c.body, around)) for c in s.cases]
                result += [When(guards, steps) for guards, steps in cases if steps]
            else:
                result += self.steps(s.body, around)
        return tuple(result)

    def loop(self, loop: For, around: Around) -> Iterable[Step]:
        if loop.thread or loop.var.extent == 1:
            return self.steps(loop.body, (*around, loop) if loop.thread else around)
        chain: list[Statement] = [loop]
        while (
            isinstance(last := chain[-1], For) and last.kind in ("unroll", "parallel") and len(last.body) == 1
        ):
            chain += last.body
        loops = [s for s in chain if isinstance(s, For)]
        if isinstance(last, Store) and loops[-1].kind == "parallel" and loop.var in last.at.vars:
            return fragments.multiply(self.placed(last, around), [s.var for s in loops], self.private)
        if (stages := min(self.facts.stages.get(loop.var, 1), loop.var.extent)) > 1 and (
            made := self.pipeline(loop, stages, around)
        ):
            return [made]
        body = self.steps(loop.body, around)
        if loop.kind == "vectorized" and len(body) == 1 and isinstance(body[0], Store):
            return [Repeat(loop.var, "vector", body)]
        return [Repeat(loop.var, "serial" if loop.kind == "serial" else "unroll", body)]

    def placed(self, store: Store, around: Around) -> Store:
        """The innermost loop on each axis is the thread's number. Work that none spreads is thread 0's."""
        innermost = {str(loop.thread): loop.var for loop in around}
        for loop in around:
            if innermost[str(loop.thread)] is not loop.var and copies.mentions(store, loop.var):
                raise BuildError(
                    f"{store.buffer.name} is spread over {loop.thread} inside {loop.var}, which is bound "
                    f"to it too, so it must be the same for all its steps: use shared scope, after binding"
                )
        guards: list[Index] = []
        for axis, number in self.axes.items():
            var = innermost.get(axis)
            if axis in THREADS and store.buffer not in self.private and var not in store.at.vars:
                guards.append(-number.index)
            elif var:
                guards.append(var.extent - 1 - number.index)
        store = copies.substituted(store, {var: self.axes[axis].index for axis, var in innermost.items()})
        return replace(store, guards=live((*guards, *store.guards)))

    def store(self, store: Store, around: Around) -> list[Step]:
        partials = self.facts.partials
        partial = next((load for load in store.value.loads if load.buffer in partials), None)
        if partial is None or store.buffer not in self.facts.memory:  # or it only moves into registers
            return [self.placed(store, around)]
        how, value = partials[partial.buffer], Buffer("total", (1,), partial.dtype)
        self.private[value] = 1
        total = store.value.rewrite(lambda e: Load(value, (ZERO,)) if e == partial else e)
        return [
            Store(value, ZERO, identity(how.reducer, value.dtype)),
            self.placed(Store(value, ZERO, partial, store.guards), around),
            *all_reduce.combine(value, how, self.axes, self.facts.shuffles, self.shared),
            self.placed(replace(store, value=total), around),
        ]

    def pipeline(self, loop: For, stages: int, around: Around) -> Pipeline | None:
        """The loop's shared tiles are fetched `stages - 1` steps ahead, with one barrier a step."""
        tiles = {s.buffer for s in loop.body if isinstance(s, Allocate)}.intersection(self.shared)

        def fetches(s: Statement) -> bool:
            inside = list(stores([s]))
            plain = all(t.buffer in tiles and not t.reducer for t in inside)
            return plain and loop.writes.isdisjoint(load.buffer for t in inside for load in t.value.loads)

        early = [s for s in loop.body if fetches(s)]
        late = [s for s in loop.body if s not in early]
        ahead = [store.buffer for store in stores(early)]
        if not ahead or sum(store.buffer in ahead for store in stores(loop.body)) > len(set(ahead)):
            return None
        distances, last = self.copied(ahead, stages), loop.var.extent - 1

        def in_slot(body: Iterable[Statement], step: Index) -> tuple[Step, ...]:
            slots = {buffer: step % stages * distance for buffer, distance in distances.items()}
            return self.steps(copies.shifted(body, slots), around)

        def prefetch(step: Index) -> Prefetch:
            moved = copies.map_stores(early, lambda store: copies.substituted(store, {loop.var: step}))
            return Prefetch((When(live([last - step]), in_slot(moved, step)),))

        now = loop.var.index
        steady = Repeat(
            loop.var, "serial", (Barrier(stages - 2), prefetch(now + stages - 1), *in_slot(late, now))
        )
        return Pipeline(frozenset(ahead), (*(prefetch(const(n)) for n in range(stages - 1)), steady))
