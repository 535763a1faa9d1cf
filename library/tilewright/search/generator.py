"""The generator: proposes candidates for one function on one target, and learns from their trials.

The whole tuning loop is:

    candidates = generator.ask(n)
    built = generator.screen(builder.build(script, candidates))     # drops binaries seen before
    trials = [b.trial(<the runner's measurement>) if b.binary else b.trial() for b in built]
    generator.tell(trials)

until the budget ends or `generator.exhausted`; then `generator.finalists(k)` are timed again, interleaved.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import random
import time
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Self

from tilewright.errors import ScheduleError
from tilewright.ir.key import workload_key
from tilewright.ir.program import PrimFunc
from tilewright.schedule import Schedule, Trace
from tilewright.schedule.trace import frozen
from tilewright.search.cost_model import Proposal
from tilewright.search.parts import Parts, SearchParts
from tilewright.search.strategy import Member, Search
from tilewright.search.trial import (
    RULE_ERROR,
    Built,
    Candidate,
    Decisions,
    Trial,
    TuneError,
    decisions_key,
    describe,
)
from tilewright.space import Context, Postproc, SpaceError
from tilewright.space.default import default_schedule
from tilewright.space.parts import name_of
from tilewright.space.post_order import Walk
from tilewright.target import Target

__all__ = ["Generator", "SearchParts"]

DEFAULT = "default"
_FINALISTS = 8
_POPULATION = 24
_MAX_BARREN = 250
_MAX_CHARTED = 256
_MAX_SAME_BINARIES = 48
_MAX_NEIGHBOURS = 8
_NOISE = 0.02


class _Discarded(Exception):
    """A proposal that a rule pruned or a postproc refused."""


class Generator:
    """`func` may be script text. `history` holds stored trials of this computation on this target: they are
    learnt from and never proposed again. `neighbours` holds traces (JSON text) or named decisions that did
    well on nearby shapes, best first: they are proposed right after the default schedule.

    Whatever a user's part raises during the search becomes a candidate with an `error`.
    """

    exhausted: str | None = None
    """Why the last `ask` had nothing more to give. New results may give the strategy something new."""

    def __init__(
        self,
        func: PrimFunc | str,
        target: Target | str,
        parts: SearchParts | Parts | None = None,
        seed: int = 0,
        history: Iterable[Trial] = (),
        neighbours: Iterable[str | Decisions] = (),
    ) -> None:
        from tilewright import parse

        self.func: PrimFunc = parse(func) if isinstance(func, str) else func
        self.target = Target.parse(target).resolved()
        self.discarded: Counter[str] = Counter()
        """How many proposals each rule pruned and each postproc refused."""
        self._parts = own = parts if isinstance(parts, Parts) else (parts or SearchParts()).load(self.target)
        self._rng = random.Random(seed)
        context = Context(self.func, self.target, self._rng)
        for part in (own.space, *own.postprocs, *own.mutators, own.cost_model, own.strategy):
            part.initialize(context)
        self._search = Search(self._rng, own.mutators, own.cost_model, self._bind)
        self._ids = itertools.count()
        self._seen: set[int] = set()
        self._stored: set[int] = set()
        self._pending: dict[int, Member] = {}
        self._members: dict[int, Member] = {}
        self._faults: list[Candidate] = []
        self._taken: dict[tuple[object, ...], bool] | None = {}  # each option seen, by what led to it
        self._same_binaries = 0
        self._record = math.inf
        self._remember(history)
        warm = [
            Proposal(_decisions(near), "warm", True) for near in itertools.islice(neighbours, _MAX_NEIGHBOURS)
        ]
        first = [Proposal({}, DEFAULT)] * own.baseline
        self._proposals: Iterator[object] = iter([*first, *warm, Proposal({}, "greedy", True)])

    def ask(self, count: int, seconds: float | None = None, progress: float | None = None) -> list[Candidate]:
        """Up to `count` new candidates; fewer if exhausted or after `seconds`. Asks may overlap.

        `progress` is the share of the budget spent, which lets the strategy end with a local descent.
        """
        end, search = time.monotonic() + (math.inf if seconds is None else seconds), self._search
        search.progress = search.progress if progress is None else min(1.0, progress)
        found, self._faults = self._faults[:count], self._faults[count:]
        while len(found) < count and not self.exhausted and time.monotonic() < end:
            try:
                proposal = self._next_proposal()
            except Exception as error:
                candidate = self._fault("the strategy, a mutator or the cost model", error)
                self._proposals = iter([Proposal({}, "random")] * 4)
            else:
                candidate = self._candidate(proposal) if proposal else None
            if candidate is not None:
                found.append(candidate)
                search.barren = 0
            elif search.barren >= (8 if self._taken and all(self._taken.values()) else _MAX_BARREN):
                self.exhausted = self.discards() or "every schedule in the space has been tried"
        return found

    def screen(self, built: Iterable[Built]) -> list[Built]:
        """`built` without the binaries seen before. Those are no trials. Only `digest` is read."""
        kept = []
        for item in built:
            if item.digest is None or self._first_sight(item.digest):
                kept.append(item)
                self._same_binaries = 0
            else:
                self._pending.pop(item.candidate.id, None)
                self._same_binaries += 1
        if self._same_binaries >= _MAX_SAME_BINARIES:
            self.exhausted = f"the last {self._same_binaries} schedules all compiled to code already tried"
        return kept

    def tell(self, trials: Iterable[Trial]) -> None:
        """Learn from trials, in any order. One that was told before counts as a second timing."""
        told, search = [], self._search
        for trial in trials:
            if (member := self._pending.pop(trial.id, None)) is not None:
                search.trials, search.stalled = search.trials + 1, search.stalled + 1
                if trial.ok and self._same_binaries < _MAX_SAME_BINARIES:
                    self.exhausted, search.barren = None, 0
            if member := member or self._members.get(trial.id):
                told.append((member, trial))
        self._learn(told)

    @property
    def best_s(self) -> float | None:
        """The best latency so far, stored trials included."""
        return next((member.latency_s for member in self._members.values()), None)

    def finalists(self, count: int) -> list[Candidate]:
        """The best candidates of this search, best first, and then the default schedule if it ran."""
        own = [member.candidate for member in self._members.values() if member.candidate.id >= 0]
        return own[:count] + [candidate for candidate in own[count:] if candidate.origin == DEFAULT]

    def doubtful(self, count: int) -> list[Candidate]:
        """Those of the best `count` that were timed only once. A second timing keeps luck out."""
        return [c for c in self.finalists(count)[:count] if len(self._members[c.id].timings) == 1]

    def discards(self) -> str:
        """Which rules and postprocs discarded proposals, in words. Empty if none did."""
        counts = ", ".join(f"{name} discarded {count}" for name, count in self.discarded.most_common())
        return counts and f"no other valid schedule was found: {counts}"

    def close(self) -> None:
        """Tell the cost model that the search is over."""
        self._parts.cost_model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # From proposals to candidates

    def _next_proposal(self) -> Proposal | None:
        if (item := next(self._proposals, None)) is None:
            self._proposals = iter(self._parts.strategy.propose(self._search))
            if (item := next(self._proposals, None)) is None:
                self.exhausted = f"strategy {name_of(self._parts.strategy)} has nothing more to propose"
                return None
        if not isinstance(item, Proposal | Mapping):
            raise SpaceError(f"a strategy must propose dicts of decisions, not {item!r:.60}")
        return item if isinstance(item, Proposal) else Proposal(_decisions(item))

    def _candidate(self, proposal: Proposal) -> Candidate | None:
        search = self._search
        if proposal.decisions and not search.is_new(proposal.decisions):
            search.barren += 0.05
            return None
        search.barren += 1
        walk = self._walk(proposal)
        try:
            sch = vars(proposal).get("schedule") or self._make(proposal, walk)
        except _Discarded:
            self._note(proposal, walk.sch.trace)
            self.discarded[walk.part] += 1
            return None
        except Exception as error:
            self._note(proposal, walk.sch.trace)
            return self._fault(walk.part, error, walk.sch.trace)
        decisions = self._note(proposal, sch.trace)
        if decisions_key(decisions) in self._stored or not self._first_sight(workload_key(sch.func)):
            return None
        if not self._first_sight(text := _text(sch.trace)):
            return None
        candidate = Candidate(next(self._ids), text, decisions, proposal.origin)
        made = Proposal(decisions, proposal.origin)
        made.schedule = sch
        self._pending[candidate.id] = Member(candidate, made)
        return candidate

    def _walk(self, proposal: Proposal) -> Walk:
        return Walk(
            Schedule(self.func, self._rng.getrandbits(31), _decisions(proposal.decisions), proposal.greedy)
        )

    def _make(self, proposal: Proposal, walk: Walk) -> Schedule:
        postprocs = self._parts.postprocs
        if proposal.origin == DEFAULT:
            walk.part = "the default schedule"
            walk.sch = default_schedule(self.func, self.target)
            applied = {type(postproc) for postproc in Postproc.create(self.target)}
            postprocs = [postproc for postproc in postprocs if type(postproc) not in applied]
        elif branches := self._parts.space.expand(walk.sch, walk):
            walk.sch = branches[0]
        else:
            raise _Discarded
        if all(step.kind.name != "EnterPostproc" for step in walk.sch.trace.instructions):
            walk.sch.enter_postproc()
        for postproc in postprocs:
            walk.part = f"postproc {name_of(postproc)}"
            if not postproc.apply(walk.sch):
                raise _Discarded
        return walk.sch

    def _bind(self, proposal: Proposal) -> Proposal:
        proposal.make = self._try_make
        return proposal

    def _try_make(self, proposal: Proposal) -> Schedule | None:
        with contextlib.suppress(Exception):
            return self._make(proposal, self._walk(proposal))
        return None

    def _in_space(self, origin: str) -> bool:
        return origin != DEFAULT or self._parts.default_space

    def _note(self, proposal: Proposal, trace: Trace) -> Decisions:
        """Mark as tried the decisions made, and the ones pinned if they left nothing to chance."""
        search, decisions = self._search, trace.named_decisions()
        if self._in_space(proposal.origin):
            if search.is_new(decisions):
                search.recent.append(trace)
                self._chart(trace)
            search.tried.add(decisions_key(decisions))
            if proposal.greedy or decisions.keys() <= proposal.decisions.keys():
                search.tried.add(decisions_key(proposal.decisions))
        return decisions

    def _chart(self, trace: Trace) -> None:
        """While the space is small and lists its options, note which are left, so that its end is known."""
        path: tuple[object, ...] = ()
        for name, choice in trace.choices.items():
            if self._taken is None or not choice.options or len(self._taken) > _MAX_CHARTED:
                self._taken = None
                return
            for option in itertools.compress(choice.options, choice.weights):
                self._taken.setdefault((*path, name, frozen(option)), False)
            self._taken[path := (*path, name, choice.value)] = True

    def _fault(self, part: str, error: Exception, trace: Trace | None = None) -> Candidate | None:
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{part} raised {describe(error)} (in {place.name}, line {place.lineno})"
        text = _text(trace := trace or Trace())
        if not self._first_sight(text + message):
            return None
        return Candidate(next(self._ids), text, trace.named_decisions(), "error", message)

    def _first_sight(self, text: str) -> bool:
        count = len(self._seen)
        self._seen.add(hash(text))
        return len(self._seen) > count

    # Learning

    def _remember(self, history: Iterable[Trial]) -> None:
        told = []
        for number, trial in enumerate(history):
            for text in (
                trial.trace + (trial.error or "") * (trial.status == RULE_ERROR),
                trial.digest or "",
            ):
                self._first_sight(text)
            try:
                decisions = _decisions(trial.trace)
            except TuneError:  # stored by a version with other instructions
                continue
            if decisions:
                self._stored.add(decisions_key(decisions))
            candidate = Candidate(-1 - number, trial.trace, decisions, trial.origin)
            told.append((Member(candidate, self._bind(Proposal(decisions, "stored"))), trial))
        self._search.tried |= self._stored
        self._search.trials = len(told)
        self._learn(told)

    def _learn(self, told: list[tuple[Member, Trial]]) -> None:
        search, members = self._search, self._members
        for member, trial in told:
            if trial.ok:
                member.timings.append(max(trial.latency_s or 0.0, 1e-12))
                members[member.candidate.id] = member
            else:
                member.timings.clear()
                members.pop(member.candidate.id, None)
        ranked = sorted(members.values(), key=lambda member: member.score)
        search.best = [member for member in ranked if self._in_space(member.candidate.origin)][:_POPULATION]
        kept = {*search.best, *[member for member in ranked if member.candidate.id >= 0][:_FINALISTS]}
        self._members = {m.candidate.id: m for m in ranked if m in kept or m.candidate.origin == DEFAULT}
        if ranked and ranked[0].score < self._record * (1 - _NOISE):
            self._record, search.stalled = ranked[0].score, 0
        lessons = [member for member, _ in told if self._in_space(member.candidate.origin)]
        try:
            if lessons:
                latencies = [member.latency_s if member.timings else math.inf for member in lessons]
                search.cost_model.update([member.proposal for member in lessons], latencies)
        except Exception as error:
            self._faults += filter(None, [self._fault(f"cost model {name_of(search.cost_model)}", error)])


def _text(trace: Trace) -> str:
    return json.dumps(trace.to_json(), separators=(",", ":"))


def _decisions(source: str | Decisions) -> Decisions:
    """Named decisions, with tuples for lists, of themselves or of a trace's JSON text."""
    if not isinstance(source, str):
        return {name: frozen(value) for name, value in source.items()}
    try:
        return Trace.from_json(json.loads(source)).named_decisions()
    except (ScheduleError, ValueError, RecursionError) as error:
        raise TuneError(f"{source[:60]!r} is not the JSON of a trace: {error}") from None
