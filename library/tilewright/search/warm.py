"""Warm starts: what a user has from earlier searches, as traces and decisions to try first."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tilewright.ir.key import family_key
from tilewright.ir.program import PrimFunc
from tilewright.schedule import Trace
from tilewright.search.result import TuneResult
from tilewright.search.trial import Decisions, Trial, TuneError

Hint = TuneResult | Trial | Trace | Decisions | str


def listed(hints: Hint | Iterable[Hint] | None) -> list[Hint]:
    if isinstance(hints, Iterable) and not isinstance(hints, Mapping | str):
        return list(hints)
    return [] if hints is None else [hints]


def neighbours(hints: Sequence[Hint], func: PrimFunc) -> Iterator[str | Decisions]:
    """Each hint's best first, then each one's second best, and so on."""

    def ranked(hint: Hint) -> list[str | Decisions]:
        if isinstance(hint, TuneResult):
            tasks = [task for task in hint.tasks.values() if task.trace]
            alike = [task for task in tasks if len(tasks) == 1 or family_key(task.func) == family_key(func)]
            if not alike:
                return []
            near = min(alike, key=lambda task: abs(math.log(_size(task.func) / _size(func))))
            fast = sorted(
                (trial for trial in near.trials if trial.ok), key=lambda trial: trial.latency_s or 0
            )
            return [json.dumps((near.trace or Trace()).to_json()), *(trial.trace for trial in fast[:5])]
        if isinstance(hint, Trace | Trial):
            return [hint.named_decisions() if isinstance(hint, Trace) else hint.trace]
        if isinstance(hint, Mapping | str):
            return [hint]
        raise TuneError(f"warm_start takes results, trials, traces or dicts of decisions, not {hint!r:.60}")

    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*map(ranked, hints))))


def _size(func: PrimFunc) -> int:
    return 1 + sum(param.size for param in func.params)
