"""A job on a cluster: each device draws batches from one budget, while nodes come and go."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import os
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from tilewright.search.budget import Budget
from tilewright.target import Target
from tilewright_pipeline.cluster import locks
from tilewright_pipeline.cluster.actors import Kit, RunnerActor
from tilewright_pipeline.cluster.devices import Device, allowed_cores
from tilewright_pipeline.cluster.fleet import MAX_DEATHS, Fleet, Lost, Raised, scalable_resources
from tilewright_pipeline.cluster.pool import FINAL_S, SLICE_S, Batch, Pool, Search, Seat
from tilewright_pipeline.cluster.session import ClusterError
from tilewright_pipeline.cluster.standing import Standing
from tilewright_pipeline.job.spec import JobSpec
from tilewright_pipeline.progress import Progress
from tilewright_pipeline.store.recorder import Recorder

T = TypeVar("T")
MIN_BATCH, MAX_BATCH = 8, 64
MAX_LANES = 4
AUTOSCALER_WAIT_S = 900.0
MLFLOW_START_S, MLFLOW_EVERY_S, MLFLOW_TURN_S = 30.0, 3.0, 0.3
OVERTIME_S = 120.0


class Tuning:
    """Runs on one event loop, so nothing here needs a lock. `fixed` says that no node can join or leave."""

    def __init__(self, job: JobSpec, kit: Kit, recorder: Recorder, progress: Progress, fixed: bool) -> None:
        self._job, self._recorder, self._progress, self._fixed = job, recorder, progress, fixed
        self._fleet = Fleet(kit, job.targets, job.node_labels, progress.say)
        self._pools: dict[tuple[str, str], Pool] = {}
        self._seated: set[tuple[str, str, str]] = set()
        self._lanes: dict[Seat, list[asyncio.Task[None]]] = {}
        self._bare_since: dict[Pool, float] = {}
        self._chores: list[asyncio.Task[None]] = []
        self._changed = asyncio.Event()
        self._reserve_s = 0.0
        self._wait_s = 0.0
        self.standings = progress.standings
        self.failures: list[str] = []
        self._budget: Budget[Search] = Budget(
            {},
            job.seconds,
            job.trials,
            relative=not job.models,
            clock=lambda: recorder.elapsed_s + self._reserve_s,
            spent=(recorder.elapsed_s, len(recorder.stored)),
        )

    async def run(self) -> None:
        try:
            await self._gather_devices()
            await self._warm_up()
            self._recorder.start_clock()
            self._chore(self._track())
            self._chore(self._watch())
            await self._search()
            await asyncio.gather(*map(self._finish, list(self._pools.values())))
        finally:
            tasks = self._chores + [lane for lanes in self._lanes.values() for lane in lanes]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._fleet.close()

    def _chore(self, work: Coroutine[Any, Any, None]) -> None:
        self._chores.append(asyncio.create_task(work))

    async def _gather_devices(self) -> None:
        """Go on once every target has a device. Where more nodes may come, wait for them."""
        scalable = {} if self._fixed else scalable_resources()
        await self._fleet.refresh(wait=True)
        needs = {t: "CPU" if Target.parse(t).is_cpu else "GPU" for t in self._job.targets}
        comes = all(scalable.get(needs[target]) for target in self._fleet.missing())
        self._wait_s = AUTOSCALER_WAIT_S if scalable and comes else 0.0
        if self._job.wait_s is not None and not self._fixed:
            self._wait_s = self._job.wait_s
        end, said = time.monotonic() + self._wait_s, False
        try:
            while missing := self._fleet.missing():
                what = "; ".join(f"no node offers {target} ({why})" for target, why in missing.items())
                if time.monotonic() >= end:
                    raise ClusterError(what + (f", after {self._wait_s:g} s of waiting" if said else ""))
                if not said:
                    self._progress.say(f"Waiting up to {self._wait_s:g} s for a node: {what}.")
                    said = True
                    if scalable:
                        self._chore(self._fleet.demand({needs[target] for target in missing}))
                await asyncio.sleep(1)
                await self._fleet.refresh(wait=True)
        finally:
            for chore in self._chores:
                chore.cancel()
        self._seat_devices()

    def _seat_devices(self) -> None:
        for pool in self._pools.values():
            pool.seats = [seat for seat in pool.seats if not seat.runner.closed]
        for node in self._fleet.nodes.values():
            for device in node.machine.devices:
                if (place := (node.id, device.name, device.resolved)) not in self._seated:
                    self._seated.add(place)
                    seat = Seat(node, device, self._fleet.post(node.id, RunnerActor, node.machine, device))
                    self._pool(device).seats.append(seat)
                    self._progress.say(f"Timing {device.target} on {seat.label} ({device.hardware}).")

    def _pool(self, device: Device) -> Pool:
        if (key := (device.resolved, device.hardware)) in self._pools:
            return self._pools[key]
        pool = self._pools[key] = Pool(device, self._fleet, self._recorder, lambda: self._budget.seconds_left)
        for workload in self._job.workloads:
            task = self._recorder.add_task(workload.func, workload.name, device.target, *key)
            self.standings.append(standing := Standing(workload, task))
            if not self._job.search.get("baseline", True):
                standing.inherited = [], []
            standing.restore(self._recorder)
            pool.searches[search := Search(standing)] = None
            spent_s = standing.trials * self._recorder.elapsed_s / max(1, len(self._recorder.stored))
            self._budget.add(search, workload.weight, standing.trials, spent_s, standing.latency_s)
        return pool

    async def _warm_up(self) -> None:
        """Start every process and MLflow's runs at once, so that none of that disturbs the first timings."""
        starts: list[Awaitable[object]] = [asyncio.to_thread(self._recorder.sync, MLFLOW_START_S)]
        for pool in self._pools.values():
            first = max(pool.searches, key=lambda search: search.standing.workload.weight)
            starts.append(pool.open(first))
            for seat in pool.seats:
                starts.append(seat.runner.call("prepare", first.standing.workload.script))
                starts.append(pool.builder(seat).call("prepare", pool.target))
        await asyncio.gather(*starts, return_exceptions=True)  # what fails here fails again, and is handled

    async def _track(self) -> None:
        """Give MLflow its turns while nothing is timed on this machine."""

        def turn() -> None:
            with locks.holding(locks.of_cores(allowed_cores()), alone=False):
                self._recorder.tracker.sync(MLFLOW_TURN_S)

        while True:
            await asyncio.sleep(MLFLOW_EVERY_S)
            await asyncio.to_thread(turn)

    async def _watch(self) -> None:
        while not self._fixed:
            await asyncio.sleep(1)
            await self._fleet.refresh(wait=False)
            self._seat_devices()

    async def _search(self) -> None:
        """Keep lanes going on every device until the budget is spent."""
        overtime = math.inf
        while not self._budget.done and time.monotonic() < overtime:
            self._reserve_s = self._closing_s()
            for pool in self._pools.values():
                self._staff(pool)
            for task in self._chores + [lane for lanes in self._lanes.values() for lane in lanes]:
                if task.done() and not task.cancelled():
                    task.result()
            self._progress.update(self._recorder.elapsed_s)
            if not self._budget.seconds_left:
                overtime = min(overtime, time.monotonic() + OVERTIME_S)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), 0.5)
            self._changed.clear()
        for lanes in self._lanes.values():
            for lane in lanes:
                if lane.done():
                    lane.result()
                lane.cancel()

    def _closing_s(self) -> float:
        """The time kept back for the finals and the models."""
        each = FINAL_S + 0.15 + 0.2 * bool(self._job.models)
        most = max(len(pool.searches) * each / max(1, len(pool.seats)) for pool in self._pools.values())
        return min(most + 1.0 * len(self._job.models), 0.25 * (self._job.seconds or 0.0))

    def _staff(self, pool: Pool) -> None:
        """A device has one batch under way, and more where other cores can make them while it times."""
        builders = sum(bool(node.machine.spare) for node in self._fleet.nodes.values())
        devices = sum(len(other.seats) for other in self._pools.values())
        pool.overlaps = builders > 0
        for seat in pool.seats:
            lanes = self._lanes.setdefault(seat, [])
            if len(lanes) < min(MAX_LANES, 1 + math.ceil(builders / devices)):
                lanes.append(asyncio.create_task(self._lane(pool, seat)))
                self._changed.set()
        if pool.seats:
            self._bare_since.pop(pool, None)
            return
        bare_s = time.monotonic() - self._bare_since.setdefault(pool, time.monotonic())
        if bare_s >= self._wait_s or not self._budget.seconds_left:
            while pool.orphans:
                self._close(pool.orphans.popleft())
            for search in pool.searches:
                self._give_up(search, f"no {pool.hardware} is left in the cluster")

    async def _lane(self, pool: Pool, seat: Seat) -> None:
        while not seat.runner.closed:
            if not (batch := pool.orphans.popleft() if pool.orphans else self._draw(pool)):
                await asyncio.sleep(0.1)
                continue
            search = batch.grant.task
            try:
                await pool.run(batch, seat)
                search.mishaps = 0
            except Raised as error:
                self._give_up(search, str(error))
            except Lost as error:
                search.mishaps += not seat.runner.closed
                if search.mishaps <= MAX_DEATHS * len(pool.seats):
                    self._progress.say(f"Lost an actor ({error}); its batch goes on with another.")
                    pool.orphans.append(batch)
                    await asyncio.sleep(min(2.0, 0.2 * search.mishaps))  # long enough to see a node leave
                    continue
                self._give_up(search, f"its actors keep dying ({error})")
            self._close(batch)
            if not batch.trials:
                await asyncio.sleep(0.02)

    def _draw(self, pool: Pool) -> Batch | None:
        """Batches grow with what the search has learnt, up to what is timed in about a slice."""
        if not (grant := self._budget.grant(MAX_BATCH, pool.searches)):
            return None
        search = grant.task
        most = min(max(MIN_BATCH, search.standing.trials // 2), max(2, int(SLICE_S / search.trial_s)))
        batch = Batch(self._budget.trim(grant, most), self._budget.progress)
        search.batches.add(batch)
        return batch

    def _close(self, batch: Batch) -> None:
        search, made = batch.grant.task, len(batch.trials)
        self._budget.report(batch.grant, made, batch.seconds, search.standing.latency_s)
        if made:
            search.trial_s = (search.trial_s + 3 * batch.seconds / made) / 4
        search.batches.discard(batch)
        hopeful = any(other.unbuilt or other.untimed or other.trials for other in search.batches)
        if batch.exhausted and not hopeful and not search.standing.note:
            self._end(search, batch.exhausted)
        if self._budget.done:
            self._changed.set()

    def _end(self, search: Search, why: str) -> None:
        self._budget.retire(search)
        search.standing.note = why
        self._progress.say(f"{self._progress.title(search.standing)} ends early: {why}")

    def _give_up(self, search: Search, why: str) -> None:
        if not search.standing.note:
            self._end(search, why)
            search.standing.abandoned = True
            self.failures.append(f"{self._progress.title(search.standing)}: {why}")

    async def _finish(self, pool: Pool) -> None:
        """The finals, shared among the pool's devices, and then whole models."""
        due = [search.standing for search in pool.searches if search.standing.leaders]

        async def finals(turn: int) -> None:
            while due:
                await self._on_a_seat(pool, turn, functools.partial(pool.final, due.pop(0)))

        await asyncio.gather(*map(finals, range(len(pool.seats))))
        for model in self._job.models:
            if model.path and not os.path.exists(model.path):
                self._progress.say(f"{model.path} is gone, so the whole model is not timed.")
            elif timing := await self._on_a_seat(pool, 0, functools.partial(pool.time_model, model)):
                self._progress.models.append(timing)

    async def _on_a_seat(self, pool: Pool, turn: int, work: Callable[[Seat], Awaitable[T]]) -> T | None:
        for attempt in range(MAX_DEATHS + 1):
            if not pool.seats:
                break
            try:
                return await work(pool.seats[(turn + attempt) % len(pool.seats)])
            except ClusterError as error:
                if not isinstance(error, Lost) or attempt == MAX_DEATHS:
                    self.failures.append(f"the closing timings failed: {error}")
                    break
                await asyncio.sleep(0.5)
        return None
