"""Identical devices and the actors that serve them: one batch's way from proposal to rows."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import ray

from tilewright.search.budget import Grant
from tilewright.search.trial import Built, Candidate, Trial
from tilewright_pipeline.cluster.actors import GeneratorActor
from tilewright_pipeline.cluster.devices import Device
from tilewright_pipeline.cluster.fleet import Fleet, Lost, Node, Post
from tilewright_pipeline.cluster.models import ModelTiming
from tilewright_pipeline.cluster.standing import DEFAULT, Standing
from tilewright_pipeline.job.spec import Model
from tilewright_pipeline.store.recorder import Recorder

SLICE_S = 1.5  # of timing, after which rows go to the store and other jobs get the device
FINAL_S = 0.2


@dataclass(eq=False)
class Seat:
    """A device and its runner."""

    node: Node
    device: Device
    runner: Post

    @property
    def label(self) -> str:
        return f"{self.node.label}/{self.device.name}"


@dataclass(eq=False)
class Search:
    """Where a task's generator is. It is open while `epoch` is its post's."""

    standing: Standing
    post: Post | None = None
    epoch: int = -1
    life: int = 0
    opening: asyncio.Lock = field(default_factory=asyncio.Lock)
    batches: set[Batch] = field(default_factory=set)
    mishaps: int = 0
    trial_s: float = 0.05

    @property
    def is_open(self) -> bool:
        return self.post is not None and self.post.epoch == self.epoch


@dataclass(eq=False)
class Batch:
    """A grant's candidates. Each stays in one of the lists until it is a row, so a lost batch can go on."""

    grant: Grant[Search]
    progress: float
    life: int = -1
    asked: int = 0
    unbuilt: list[Candidate] = field(default_factory=list)
    untimed: list[Built] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    exhausted: str | None = None
    seconds: float = 0.0


class Pool:
    def __init__(self, device: Device, fleet: Fleet, recorder: Recorder, left: Callable[[], float]) -> None:
        self.target, self.hardware = device.resolved, device.hardware
        self._fleet, self._recorder, self._left = fleet, recorder, left
        self.overlaps = False
        self.seats: list[Seat] = []
        self.searches: dict[Search, None] = {}
        self.orphans: deque[Batch] = deque()
        self._generators: list[Post] = []

    def builder(self, seat: Seat) -> Post:
        """The least busy of the builders that have cores of their own, and that of the device's node."""
        nodes = [node for node in self._fleet.nodes.values() if node.machine.spare] + [seat.node]
        return min(
            nodes, key=lambda n: (n.builder.load + 0.5) / len(n.machine.spare or n.machine.cores)
        ).builder

    def _generator(self) -> Post:
        """As many actors as devices, on cores of their own where there are any."""
        self._generators = [post for post in self._generators if not post.closed]
        if len(self._generators) < len(self.seats):
            nodes = [node for node in self._fleet.nodes.values() if node.machine.spare]
            taken = [post.node_id for post in self._generators]
            node = min(nodes or [seat.node for seat in self.seats], key=lambda node: taken.count(node.id))
            self._generators.append(self._fleet.post(node.id, GeneratorActor, node.machine))
        if not self._generators:
            raise Lost("no node is left")
        return min(self._generators, key=lambda post: sum(s.post is post for s in self.searches))

    async def open(self, search: Search) -> Post:
        async with search.opening:
            if search.post is None or search.post.closed:
                search.post, search.epoch = self._generator(), -1
            post, standing = search.post, search.standing
            if not search.is_open:
                known = await standing.knowledge(self._recorder)
                epoch, key = post.epoch, standing.task.key
                if closed := await post.call(
                    "open", key, standing.workload.script, self.target, standing.trials, *known
                ):
                    next(other for other in self.searches if other.standing.task.key == closed).epoch = -1
                search.epoch, search.life = epoch, search.life + 1
            return post

    async def _consult(self, batch: Batch, method: str, argument: object, otherwise: Any) -> Any:
        """Call the generator that proposed the batch. Its successor learns from the rows instead."""
        search = batch.grant.task
        if search.post and search.is_open and batch.life == search.life:
            with contextlib.suppress(Lost):
                return await search.post.call(method, search.standing.task.key, argument)
        return otherwise

    async def run(self, batch: Batch, seat: Seat) -> None:
        """Take a batch from wherever it has got to. After `Lost` it can be run again, on any seat."""
        started = time.monotonic()
        try:
            await self._make(batch, seat)
            await self._measure(batch, seat)
            outcomes = [Trial("", t.status, t.latency_s, t.spread, t.error, t.id) for t in batch.trials]
            batch.exhausted = await self._consult(batch, "tell", outcomes, None)
        finally:
            batch.seconds += time.monotonic() - started

    async def _make(self, batch: Batch, seat: Seat) -> None:
        """A batch that is alone is proposed in parts, so that one is built while the next is proposed."""
        search, builds = batch.grant.task, []
        standing = search.standing
        try:
            if batch.unbuilt:
                builds.append(asyncio.create_task(self._build(batch, list(batch.unbuilt), seat)))
            elif not batch.asked:
                post = await self.open(search)
                batch.life = search.life
                while (wanted := batch.grant.trials - batch.asked) and not batch.exhausted and self._left():
                    count = wanted if self.overlaps else min(wanted, max(4, batch.asked * 2))
                    request = standing.task.key, count, self._left(), batch.progress
                    asked, batch.exhausted = await post.call("ask", *request)
                    batch.asked += count
                    batch.unbuilt += (new := [candidate for candidate in asked if standing.is_new(candidate)])
                    builds.append(asyncio.create_task(self._build(batch, new, seat)))
        except asyncio.CancelledError:
            for build in builds:
                build.cancel()
            raise
        finally:
            outcomes = await asyncio.gather(*builds, return_exceptions=True)
        for outcome in outcomes:
            if outcome is not None:
                raise outcome

    async def _build(self, batch: Batch, candidates: list[Candidate], seat: Seat) -> None:
        standing = batch.grant.task.standing
        left = self._left() if standing.trials else math.inf
        built = await self._built(standing, candidates, seat, left)
        digests = [Built(Candidate(b.candidate.id, ""), None, b.status, None, b.digest) for b in built]
        kept = await self._consult(batch, "screen", digests, {b.candidate.id for b in built})
        done = set(map(id, candidates))
        batch.unbuilt = [candidate for candidate in batch.unbuilt if id(candidate) not in done]
        for b in built:
            if b.candidate.id in kept and b.binary:
                batch.untimed.append(b)
            elif b.candidate.id in kept:
                self._record(batch, b.candidate, b.trial(), None)

    async def _built(
        self, standing: Standing, candidates: list[Candidate], seat: Seat, seconds: float
    ) -> list[Built]:
        """Only what the builder needs goes there, and only what it adds comes back."""
        orders = [(candidate.id, candidate.trace, candidate.error) for candidate in candidates]
        results = await self.builder(seat).call(
            "build", self.target, standing.workload.script, orders, seconds
        )
        by_id = {candidate.id: candidate for candidate in candidates}
        return [Built(by_id[number], *outcome) for number, *outcome in results]

    async def _measure(self, batch: Batch, seat: Seat) -> None:
        standing = batch.grant.task.standing
        while batch.untimed and (self._left() or not standing.leaders):
            binaries, seconds = [b.binary for b in batch.untimed], min(SLICE_S, self._left())
            results = await seat.runner.call(
                "measure", standing.workload.script, binaries, standing.latency_s, seconds
            )
            timed, batch.untimed = batch.untimed, batch.untimed[len(results) :]
            for b, m in zip(timed, results):
                self._record(
                    batch, b.candidate, b.trial(m.status, m.latency_s, m.spread, m.error), seat.label
                )

    def _record(self, batch: Batch, candidate: Candidate, trial: Trial, device: str | None) -> None:
        standing = batch.grant.task.standing
        trial_id = self._recorder.add_trial(
            standing.task, trial.trace or None, trial.status, device=device, **_columns(candidate, trial)
        )
        standing.count(candidate, trial, trial_id)
        batch.trials.append(trial)

    async def final(self, standing: Standing, seat: Seat) -> None:
        """Time the leaders and the default again, in turns, and rank them on that."""
        script, entries = standing.workload.script, standing.finalists
        candidates = [replace(entry.candidate, id=place) for place, entry in enumerate(entries)]
        built = await self._built(standing, candidates, seat, math.inf)
        if not (built := [b for b in built if b.binary]):
            return
        results = await seat.runner.call("retime", script, [b.binary for b in built], FINAL_S)
        standing.leaders, standing.default = [], None
        for b, m in zip(built, results):
            entry, trial = entries[b.candidate.id], b.trial(m.status, m.latency_s, m.spread, m.error)
            columns = _columns(b.candidate, trial) | {"device": seat.label}
            self._recorder.add_final(standing.task, entry.trial_id, trial.trace, trial.status, **columns)
            if m.latency_s is None:
                standing.error = m.error
            else:
                standing.rank(replace(entry, latency_s=m.latency_s))

    async def time_model(self, model: Model, seat: Seat) -> ModelTiming:
        module, standings = await asyncio.to_thread(lambda: model.module), [s.standing for s in self.searches]
        best = {
            s.task.workload: (s.workload.script, s.leaders[0].candidate.trace) for s in standings if s.leaders
        }
        constants = ray.put(dict(module.constants))
        binaries = await self.builder(seat).call("build_model", module.script(), constants, self.target, best)
        default_s, tuned_s = await seat.runner.call("time_model", binaries, constants)
        where = model.name, seat.device.target, self.hardware
        self._recorder.add_model(*where, tuned_s, default_s, model.path, model.shapes)
        return ModelTiming(*where, tuned_s, default_s)


def _columns(candidate: Candidate, trial: Trial) -> dict[str, Any]:
    outcome = {"latency_s": trial.latency_s, "spread": trial.spread, "error": trial.error}
    source = {"origin": candidate.origin, "is_default": candidate.origin == DEFAULT}
    return outcome | source | {"decisions": candidate.decisions}
