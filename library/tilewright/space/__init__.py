"""The search space: rules that make schedules, postprocs that vet them, and mutators that vary them."""

from typing import TYPE_CHECKING, Any

from tilewright.space.parts import Context, Mutator, Part, Postproc, ScheduleRule, SpaceError
from tilewright.space.post_order import PostOrderApply, ScheduleFn, SpaceGenerator, SpaceUnion

if TYPE_CHECKING:
    from tilewright.space.gpu.layout import LayoutTransform

__all__ = [
    "Context",
    "LayoutTransform",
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


def __getattr__(name: str) -> Any:
    """The GPU rules are imported only for those who use them."""
    if name != "LayoutTransform":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tilewright.space.gpu.layout import LayoutTransform

    return LayoutTransform
