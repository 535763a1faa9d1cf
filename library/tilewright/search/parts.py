"""A user's own parts of a search, given as objects, classes or import paths."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tilewright.search.cost_model import CostModel
from tilewright.search.strategy import Evolution, SearchStrategy
from tilewright.search.trial import describe
from tilewright.space import Mutator, Part, PostOrderApply, Postproc, ScheduleRule, SpaceError, SpaceGenerator
from tilewright.space.parts import checked
from tilewright.space.post_order import as_space
from tilewright.target import Target

P = TypeVar("P", bound=Part)


@dataclass(frozen=True)
class SearchParts:
    """None means the target's default, and so does the text "default", inside a list too.

    Each part is an object, a class that takes no arguments, or the import path of either.
    Without `baseline`, the default schedule is not tried, so that only these parts' schedules can win.
    """

    rules: Sequence[Any] | None = None
    postprocs: Sequence[Any] | None = None
    mutators: Sequence[Any] | None = None
    space: Any = None
    cost_model: Any = None
    strategy: Any = None
    baseline: bool = True

    def load(self, target: Target, clone: bool = False) -> Parts:
        """The objects, not yet initialised. With `clone`, those given are left untouched."""
        if self.rules is not None and self.space is not None:
            raise SpaceError("give rules or a space, not both: PostOrderApply(rules) is a space")

        def own(given: Any) -> Any:
            found = _imported(given) if isinstance(given, str) else given
            return found.clone() if isinstance(found, Part) and (clone or found is not given) else found

        def many(given: Any, kind: type[P], default: Callable[[Target], list[P]]) -> list[P]:
            listed = isinstance(given, Iterable) and not isinstance(given, str)
            return [
                part
                for item in (given if listed else [given])
                for part in (default(target) if _is_default(item) else [checked(own(item), kind)])
            ]

        def space(given: Any) -> SpaceGenerator:
            if _is_default(given):
                return PostOrderApply(many(self.rules, ScheduleRule, ScheduleRule.create))
            return as_space(list(map(space, given)) if isinstance(given, list | tuple) else own(given))

        return Parts(
            space(self.space),
            many(self.postprocs, Postproc, Postproc.create),
            many(self.mutators, Mutator, Mutator.create),
            CostModel() if _is_default(self.cost_model) else checked(own(self.cost_model), CostModel),
            Evolution() if _is_default(self.strategy) else checked(own(self.strategy), SearchStrategy),
            _is_default(self.rules) and _is_default(self.space),
            self.baseline,
        )


@dataclass(frozen=True)
class Parts:
    space: SpaceGenerator
    postprocs: list[Postproc]
    mutators: list[Mutator]
    cost_model: CostModel
    strategy: SearchStrategy
    default_space: bool
    baseline: bool


def _is_default(given: object) -> bool:
    return given is None or (isinstance(given, str) and given == "default")


def _imported(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:
        raise SpaceError(
            f"cannot import {path!r}, written as 'package.module:Name': {describe(error)}"
        ) from error
