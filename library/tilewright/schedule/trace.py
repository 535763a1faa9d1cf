"""Traces: the steps that made a schedule, with their decisions. The JSON form is MetaSchedule's."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tilewright.errors import ScheduleError, unknown
from tilewright.schedule.index_map import IndexMap, from_tvm
from tilewright.schedule.instruction import RV, BlockRV, ExprRV, Instruction, InstructionKind, LoopRV

if TYPE_CHECKING:
    from tilewright.schedule.state import State

S = TypeVar("S", bound="State")
MAX_INSTRUCTIONS = 100_000
MAX_VALUES = 500_000
MAX_NESTING = 8
_NUMPY = np.ndarray, np.number, np.bool_


@dataclass(frozen=True)
class Choice:
    """A named decision, with what else was on offer where that is known."""

    value: Any
    options: tuple[Any, ...] = ()
    weights: tuple[float, ...] = ()


def distance(a: object, b: object) -> float:
    """How unlike two values of a decision are. Any two numbers are nearer than two different words."""
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return sum(map(distance, a, b))
    if isinstance(a, int | float) and isinstance(b, int | float):
        return abs(a - b) / (abs(a) + abs(b) + 1)
    return 0.0 if a == b else 1e3


def frozen(value: Any) -> Any:
    """`value` with its lists as tuples, and NumPy's numbers as Python's."""
    if isinstance(value, (list, tuple)):
        return tuple(map(frozen, value))
    return frozen(value.tolist()) if isinstance(value, _NUMPY) else value


def _mapped(value: Any, leaf: Callable[[Any], Any]) -> Any:
    return [_mapped(item, leaf) for item in value] if isinstance(value, (list, tuple)) else leaf(value)


def handles(value: Any) -> Iterator[RV]:
    if isinstance(value, RV):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from handles(item)


class Trace:
    """`decisions` maps each sampling instruction to what it drew."""

    def __init__(
        self,
        instructions: Iterable[Instruction] = (),
        decisions: Mapping[Instruction, Any] | None = None,
        offers: Mapping[Instruction, Choice] | None = None,
    ) -> None:
        self.instructions = list(instructions)
        self.decisions = dict(decisions or {})
        self.offers = dict(offers or {})

    @property
    def insts(self) -> list[Instruction]:
        return self.instructions

    def copy(self) -> Trace:
        return Trace(self.instructions, self.decisions, self.offers)

    def append(self, instruction: Instruction, decision: Any = None) -> None:
        self.instructions.append(instruction)
        if decision is not None:
            self.decisions[instruction] = frozen(decision)

    def pop(self) -> Instruction | None:
        if not self.instructions:
            return None
        self.decisions.pop(self.instructions[-1], None)
        self.offers.pop(self.instructions[-1], None)
        return self.instructions.pop()

    def get_decision(self, instruction: Instruction) -> Any:
        return _mapped(self.decisions.get(instruction), lambda value: value)

    def samplers(self) -> dict[str, Instruction]:
        """Sampling instructions by the name of their decision: their own, or their kind and ordinal."""
        found = [step for step in self.instructions if step.kind.samples]
        return {
            str(step.attrs[0]) if step.kind.name == "Choose" else f"{step.kind.name}#{n}": step
            for n, step in enumerate(found)
        }

    def named_decisions(self) -> dict[str, Any]:
        decisions = self.decisions
        return {name: decisions[step] for name, step in self.samplers().items() if step in decisions}

    @property
    def choices(self) -> dict[str, Choice]:
        return {
            name: replace(self.offers.get(step, Choice(None)), value=self.decisions[step])
            for name, step in self.samplers().items()
            if step in self.decisions
        }

    def with_choice(self, name: str, value: Any) -> Trace:
        if name not in (samplers := self.samplers()):
            raise ScheduleError(unknown("decision", name, samplers))
        return self.with_decision(samplers[name], value)

    def with_decision(self, instruction: Instruction, decision: Any, remove_postproc: bool = False) -> Trace:
        if not instruction.kind.samples or instruction not in self.instructions:
            raise ScheduleError(f"`{instruction}` is not a sampling instruction of this trace")
        trace = self._only(self._steps(remove_postproc))
        trace.decisions[instruction] = frozen(decision)
        return trace

    def simplified(self, remove_postproc: bool = False) -> Trace:
        """Without the pure instructions whose results nothing uses."""
        used: set[int] = set()
        kept = []
        for step in reversed(self._steps(remove_postproc)):
            if not step.kind.is_pure or any(id(output) in used for output in step.outputs):
                kept.append(step)
                used.update(map(id, handles(step.inputs)))
        return self._only(kept[::-1])

    def renamed(self, names: Mapping[str, str]) -> Trace:
        """The same steps, for a function whose blocks are called differently."""
        trace = Trace()
        for step in self.instructions:
            decision = self.decisions.get(step)
            if step.kind.name == "GetSBlock":
                step = replace(step, attrs=(names.get(step.attrs[0], step.attrs[0]), *step.attrs[1:]))
            trace.append(step, decision)
        return trace

    def _steps(self, remove_postproc: bool) -> list[Instruction]:
        markers = [n for n, step in enumerate(self.instructions) if step.kind.name == "EnterPostproc"]
        return self.instructions[: markers[0]] if remove_postproc and markers else self.instructions

    def _only(self, steps: list[Instruction]) -> Trace:
        return Trace(steps, {s: self.decisions[s] for s in steps if s in self.decisions}, self.offers)

    def apply(
        self, sch: S, remove_postproc: bool = False, decision_provider: Callable[..., Any] | None = None
    ) -> S:
        """Replay on `sch`, and return it. If a step is refused, `sch` is left as it was before the first.

        `decision_provider(instruction, inputs, attrs, decision)` gives the decision to use, or None to draw.
        """
        if not hasattr(sch, "transaction"):
            raise TypeError(f"a trace applies to a tw.Schedule(func), not to a {type(sch).__name__}")
        values: dict[int, RV] = {}
        with sch.transaction():
            for step in self._steps(remove_postproc):
                arguments = {
                    key: _mapped(value, lambda v: values.get(id(v), v))
                    for key, value in step.arguments().items()
                }
                decision = self.decisions.get(step)
                if step.kind.samples:
                    if decision_provider:
                        inputs = [arguments[name] for name in step.kind.inputs]
                        decision = frozen(decision_provider(step, inputs, step.attrs, decision))
                    arguments["decision"] = decision
                sch.run(step.kind, arguments, replaying=True)
                done = sch.trace.instructions[-1]
                if len(done.outputs) != len(step.outputs):
                    raise ScheduleError(
                        f"the trace expects {len(step.outputs)} results of `{step}` but this program gives "
                        f"{len(done.outputs)}; it was made for another computation"
                    )
                if decision is not None and (repaired := sch.trace.decisions.get(done)) != decision:
                    message = f"the decision {decision} of `{step}` does not fit; using {repaired}"
                    warnings.warn(message, stacklevel=2)
                values.update(zip(map(id, step.outputs), done.outputs))
        return sch

    apply_to_schedule = apply

    def _names(self) -> Callable[[RV], str]:
        outputs = [rv for step in self.instructions for rv in step.outputs]
        prefix = {BlockRV: "b", LoopRV: "l", ExprRV: "v"}
        names = {id(rv): f"{prefix[type(rv)]}{n}" for n, rv in enumerate(outputs)}
        return lambda rv: names.get(id(rv), "_")

    def as_python(self, remove_postproc: bool = False) -> str:
        """Statements that repeat these steps on a Schedule called `sch`."""
        name = self._names()
        return "\n".join(s.as_python(name, self.decisions.get(s)) for s in self._steps(remove_postproc))

    def __str__(self) -> str:
        lines = self.as_python().split("\n") if self.instructions else ["pass"]
        return "\n    ".join(["def apply_trace(sch):", *lines])

    __repr__ = __str__

    def to_json(self, remove_postproc: bool = False) -> list[Any]:
        """`[instructions, decisions]`, ready for `json.dumps`."""
        name, steps = self._names(), self._steps(remove_postproc)

        def input_json(value: Any) -> Any:
            if isinstance(value, RV):
                return name(value)
            if isinstance(value, str | IndexMap):
                return f'"{value}"'
            return "None" if value is None else value

        def attr_json(value: Any) -> Any:
            return int(value) if isinstance(value, bool | ExprRV) else value

        rows = [
            [
                s.kind.name,
                _mapped(s.inputs, input_json),
                _mapped(s.attrs, attr_json),
                _mapped(s.outputs, name),
            ]
            for s in steps
        ]
        return [rows, [[n, self.get_decision(s)] for n, s in enumerate(steps) if s in self.decisions]]

    as_json = to_json

    @staticmethod
    def from_json(data: Any) -> Trace:
        """Read what `json.loads` gave for our own or MetaSchedule's trace."""
        _check_size(data)
        match data:
            case str() | bytes():
                raise ScheduleError("a trace is read from what json.loads gives, not from text")
            case [[*rows], [*decisions]] if len(rows) <= MAX_INSTRUCTIONS:
                pass
            case _:
                raise ScheduleError(
                    f"a trace is [instructions, decisions], with at most {MAX_INSTRUCTIONS} instructions"
                )
        known: dict[str, RV] = {}
        trace = Trace(_read_instruction(n, row, known) for n, row in enumerate(rows))
        for entry in decisions:
            match entry:
                case [int(n), value] if 0 <= n < len(rows) and trace.instructions[n].kind.samples:
                    trace.decisions[trace.instructions[n]] = frozen(value)
                case _:
                    raise ScheduleError(f"{entry!r:.80} is not [index of a sampling instruction, decision]")
        return trace

    @staticmethod
    def apply_json_to_schedule(data: Any, sch: State) -> None:
        Trace.from_json(data).apply(sch)


def _check_size(data: Any) -> None:
    level, count = [data], 0
    for _ in range(MAX_NESTING):
        lists = [item for item in level if isinstance(item, list | tuple)]
        if (count := count + sum(map(len, lists))) > MAX_VALUES:
            raise ScheduleError(f"a trace may hold at most {MAX_VALUES} values")
        level = [value for item in lists for value in item]
        if any(isinstance(value, dict) for value in level):
            raise ScheduleError("a trace holds only lists, numbers and text")
    if level:
        raise ScheduleError(f"a trace may nest at most {MAX_NESTING} deep")


def _read_instruction(n: int, row: Any, known: dict[str, RV]) -> Instruction:
    def read_input(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if len(value) > 1 and value[0] == value[-1] == '"':
            return value[1:-1]
        if value == "None":
            return None
        if value.startswith("{"):
            return from_tvm(value)
        if value not in known:
            raise ScheduleError(f"instruction {n} uses {value!r:.40}, which no earlier instruction defines")
        return known[value]

    match row:
        case [str(name), [*inputs], [*attrs], [*outputs]] if all(isinstance(o, str) for o in outputs):
            kind = InstructionKind.get(name)
        case _:
            raise ScheduleError(f"instruction {n} is not [kind, inputs, attrs, outputs]: {row!r:.80}")
    if getattr(kind.function, "refused", False):
        kind.function(None)
    if name == "TransformLayout" and len(attrs) == 4:  # TVM gives the buffer as a position and a side
        attrs = [["write" if attrs[1] else "read", attrs[0]], None, attrs[3]]
    wanted = len(kind.inputs)
    fits = len(attrs) <= len(kind.attrs) and all(attr in kind.defaults for attr in kind.attrs[len(attrs) :])
    if not fits or (len(inputs) < wanted - 1 if kind.spread else len(inputs) != wanted):
        raise ScheduleError(f"instruction {n}: {name} takes inputs {kind.inputs} and attrs {kind.attrs}")
    values = frozen(_mapped(inputs, read_input))
    for output in outputs:
        blank: dict[str, RV] = {"b": BlockRV("", ""), "l": LoopRV("", None)}
        known[output] = blank.get(output[:1]) or ExprRV()
    return Instruction(kind, values, frozen(attrs), tuple(known[output] for output in outputs))
