"""The search space: rules that make schedules, postprocs that vet them, and mutators that vary them."""

from tilewright.space.parts import Context, Mutator, Part, Postproc, ScheduleRule, SpaceError
from tilewright.space.post_order import PostOrderApply, ScheduleFn, SpaceGenerator, SpaceUnion

__all__ = [
    "Context",
    "Mutator",
    "Part",
    "PostOrderApply",
    "Postproc",
    "ScheduleFn",
    "ScheduleRule",
    "SpaceError",
    "SpaceGenerator",
    "SpaceUnion",
]
