"""The parts of a search space that users extend: schedule rules, postprocs and mutators."""

from __future__ import annotations

import copy
import importlib
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self, TypeVar

from tilewright.errors import TargetError, TilewrightError, unknown
from tilewright.ir.module import IRModule
from tilewright.ir.program import PrimFunc
from tilewright.target import Target

if TYPE_CHECKING:
    from tilewright.schedule import BlockRV, Schedule, Trace

# For each target kind, the module whose `rules()` and `postprocs()` give its default lists.
SPACES = {
    "llvm": "tilewright.space.cpu",
    "hexagon": "tilewright.space.hexagon",
    "cuda": "tilewright.space.gpu",
    "cuda-tensorcore": "tilewright.space.gpu.tensor_cores",
    "opencl": "tilewright.space.gpu",
    "adreno": "tilewright.space.gpu.adreno",
}


class SpaceError(TilewrightError, ValueError):
    """A rule, a postproc or another part of a search that is not what it should be."""


@dataclass(frozen=True)
class Context:
    """What is being tuned. `target` is resolved: every option is filled in."""

    func: PrimFunc | IRModule
    target: Target
    rng: random.Random = field(default_factory=random.Random)


class Part:
    """Something that a search calls. A subclass needs no call of `super().__init__`."""

    context: Context

    def initialize(self, context: Context) -> None:
        """Called before any use for a new function or target. By default, keeps `self.context`."""
        object.__setattr__(self, "context", context)  # a frozen dataclass may be a part too

    def clone(self) -> Self:
        """A copy that can be initialised for another task. Shallow: it shares lists and the like."""
        return copy.copy(self)


class ScheduleRule(Part):
    """Schedules one block. With `whole_function`, it is called once for each function, with the root."""

    whole_function = False

    def apply(self, sch: Schedule, block: BlockRV) -> Sequence[Schedule]:
        """`[sch]` to go on, several schedules to fork the space, or none to prune this branch."""
        raise NotImplementedError(f"{type(self).__name__} must define apply(sch, block)")

    @staticmethod
    def create(kind: str | Target) -> list[ScheduleRule]:
        return list(_space(kind).rules())


class Postproc(Part):
    """Finishes or vets a schedule after all the rules."""

    def apply(self, sch: Schedule) -> bool:
        """False discards the candidate."""
        raise NotImplementedError(f"{type(self).__name__} must define apply(sch)")

    @staticmethod
    def create(kind: str | Target) -> list[Postproc]:
        return list(_space(kind).postprocs())


class Mutator(Part):
    """Changes named decisions. The rules are then run again with the result's decisions pinned.

    `weight` is how often it is picked, relative to the other mutators.
    """

    weight = 1.0

    def apply(self, trace: Trace) -> Trace | None:
        """A changed trace, as from `trace.with_choice`, or None if there is nothing to change."""
        raise NotImplementedError(f"{type(self).__name__} must define apply(trace)")

    @staticmethod
    def create(kind: str | Target) -> list[Mutator]:
        from tilewright.space.mutators import mutators

        _kind(kind)
        return mutators()


P = TypeVar("P", bound=Part)


def name_of(part: object) -> str:
    """What errors and counts call a part: its `name` if it has one, or else its class's."""
    return str(getattr(part, "name", type(part).__name__))


def checked(part: object, kind: type[P]) -> P:
    """`part`, or if it is a class, an instance made with no arguments."""
    if isinstance(part, type) and issubclass(part, kind):
        try:
            return part()
        except TypeError as error:
            raise SpaceError(
                f"{kind.__name__} {part.__name__} cannot be made with no arguments: {error}"
            ) from error
    if not isinstance(part, kind):
        raise SpaceError(f"expected a {kind.__name__}, not {part!r:.80}")
    return part


def _kind(target: str | Target) -> str:
    kind = str(target).partition(":")[0].strip().lower()
    if kind not in SPACES:
        raise TargetError(unknown("target kind", kind, SPACES))
    return kind


def _space(target: str | Target) -> Any:
    return importlib.import_module(SPACES[_kind(target)])
