"""Space generators: from a program to its schedules, all the forks at once or one branch at a time."""

from __future__ import annotations

import copy
import random
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tilewright.errors import ProgramError
from tilewright.ir.module import IRModule, as_module
from tilewright.ir.program import Block, PrimFunc
from tilewright.schedule import BlockRV, Schedule
from tilewright.space.parts import Context, Part, ScheduleRule, SpaceError, checked, name_of
from tilewright.target import Target


@dataclass
class Walk:
    """One pass through a space. `part` and `sch` are the last rule called and its schedule."""

    sch: Schedule
    every_fork: bool = False
    part: str = ""

    def forks(self, name: str, branches: Sequence[Schedule]) -> list[Schedule]:
        """The branches to follow. Each notes its position as the decision `name`."""
        if len(branches) < 2:
            return list(branches)
        positions = range(len(branches))
        taken = positions if self.every_fork else [branches[0].copy().choose(name, positions)]
        followed = [branches[position].copy() for position in taken]
        for sch, position in zip(followed, taken):
            sch.choose(name, positions, decision=position)
        return followed


class SpaceGenerator(Part):
    """A set of schedules, told apart by their named decisions. A fork is one more decision."""

    def expand(self, sch: Schedule, walk: Walk) -> list[Schedule]:
        raise NotImplementedError

    def generate(
        self, program: PrimFunc | IRModule, target: str | Target = "llvm", seed: int = 0
    ) -> list[Schedule]:
        """A schedule for every fork, with one draw of the other decisions. Postprocs are not applied."""
        self.initialize(Context(program, Target.parse(target).resolved(), random.Random(seed)))
        sch = Schedule(program, seed)
        return self.expand(sch, Walk(sch, every_fork=True))

    def sample(
        self,
        program: PrimFunc | IRModule,
        target: str | Target = "llvm",
        seed: int | None = 0,
        decisions: Mapping[str, Any] | None = None,
        greedy: bool = False,
    ) -> Schedule | None:
        """One schedule, with `decisions` pinned, or None if a rule pruned its branch."""
        context, target = getattr(self, "context", None), Target.parse(target).resolved()
        if context is None or context.func is not program or context.target != target:
            self.initialize(Context(program, target, random.Random(seed)))
        sch = Schedule(program, seed, decisions, greedy)
        return next(iter(self.expand(sch, Walk(sch))), None)


class PostOrderApply(SpaceGenerator):
    """Applies each rule in turn to the blocks that the program began with, consumers first."""

    def __init__(self, rules: Iterable[ScheduleRule]) -> None:
        self.rules = [checked(rule, ScheduleRule) for rule in rules]
        if not self.rules:
            raise SpaceError(
                "the list of schedule rules is empty; ScheduleRule.create(kind) gives the default"
            )

    def initialize(self, context: Context) -> None:
        for name, func in as_module(context.func).functions.items():
            counts = Counter(leaf.name for leaf, _ in func.leaves if isinstance(leaf, Block))
            for block in (block for block, count in counts.items() if count > 1):
                raise ProgramError(f"function {name!r} has two blocks called {block!r}; names must be unique")
        super().initialize(context)
        for rule in self.rules:
            rule.initialize(context)

    def clone(self) -> Self:
        twin = copy.copy(self)
        twin.rules = [rule.clone() for rule in self.rules]
        return twin

    def expand(self, sch: Schedule, walk: Walk) -> list[Schedule]:
        working, functions = sch.function, sch.mod.functions
        branches = [sch]
        for r, rule in enumerate(self.rules):
            for f, (function, func) in enumerate(functions.items()):
                for b, name in enumerate(["root"] if rule.whole_function else reversed(func.blocks)):
                    branches = [
                        result
                        for branch in branches
                        for result in walk.forks(
                            f"fork.{r}.{f}.{b}", _visit(rule, branch, function, name, walk)
                        )
                    ]
        for branch in branches:
            branch.work_on(working)
        return branches


def _visit(rule: ScheduleRule, sch: Schedule, function: str, name: str, walk: Walk) -> Sequence[Schedule]:
    sch.work_on(function)
    if not sch.has_block(name):
        return [sch]
    walk.sch, walk.part = sch, f"rule {name_of(rule)}"
    result: object = rule.apply(sch, sch.get_block(name))
    results: list[Any] = [] if result is None else list(result) if isinstance(result, Iterable) else [result]
    if not all(isinstance(item, Schedule) for item in results):
        raise SpaceError(f"rule {name_of(rule)} must return a list of schedules, not {result!r:.60}")
    return results


class _FunctionRule(ScheduleRule):
    whole_function = True

    def __init__(self, function: Callable[[Schedule], Any]) -> None:
        self.function = function
        self.name = getattr(function, "__name__", type(function).__name__)

    def apply(self, sch: Schedule, block: BlockRV) -> Any:
        result = self.function(sch)
        return [sch] if result is None else result


class ScheduleFn(PostOrderApply):
    """A plain `function(sch)` as a space. It changes `sch` and returns nothing, or returns schedules."""

    def __init__(self, function: Callable[[Schedule], Any]) -> None:
        super().__init__([_FunctionRule(function)])


class SpaceUnion(SpaceGenerator):
    """The schedules of several generators or plain functions. Which one is the decision "space"."""

    def __init__(self, spaces: Iterable[Any]) -> None:
        members = [as_space(space) for space in spaces]
        self.spaces: list[SpaceGenerator] = [
            space
            for member in members
            for space in (member.spaces if isinstance(member, SpaceUnion) else [member])
        ]
        if not self.spaces:
            raise SpaceError("a union needs at least one space")

    def initialize(self, context: Context) -> None:
        super().initialize(context)
        for space in self.spaces:
            space.initialize(context)

    def clone(self) -> Self:
        twin = copy.copy(self)
        twin.spaces = [space.clone() for space in self.spaces]
        return twin

    def expand(self, sch: Schedule, walk: Walk) -> list[Schedule]:
        branches = walk.forks("space", [sch] * len(self.spaces))
        members = [self.spaces[branch.trace.named_decisions().get("space", 0)] for branch in branches]
        return [result for space, branch in zip(members, branches) for result in space.expand(branch, walk)]


def as_space(space: Any) -> SpaceGenerator:
    """A generator as it is, a plain function as a `ScheduleFn`, and a list of either as their union."""
    if isinstance(space, list | tuple):
        return SpaceUnion(space)
    if callable(space) and not isinstance(space, type | SpaceGenerator):
        return ScheduleFn(space)
    return checked(space, SpaceGenerator)
