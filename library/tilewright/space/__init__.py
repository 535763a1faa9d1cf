"""The search space: rules that make schedules, postprocs that vet them, and mutators that vary them."""

from tilewright.space.parts import Context, Mutator, Postproc, ScheduleRule

__all__ = ["Context", "Mutator", "Postproc", "ScheduleRule"]
