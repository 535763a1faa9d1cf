"""Instructions, their kinds, and the handles that connect them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.errors import ScheduleError, unknown
from tilewright.ir.index import Var


@dataclass(frozen=True, eq=False)
class BlockRV:
    """A handle on a block, or on a function's body under the name "root"."""

    function: str
    name: str


@dataclass(frozen=True, eq=False)
class LoopRV:
    """A handle on a loop. Without `var` it is a place that is no loop: the root, or `inline`."""

    function: str
    var: Var | None
    inline: bool = False


class ExprRV(int):
    """A sampled integer. Passed on as it is, it stays a variable of the trace; arithmetic gives an int."""


RV = BlockRV | LoopRV | ExprRV
_TYPES: dict[str, tuple[str, type]] = {
    "str": ("text", str),
    "bool": ("True or False", int),
    "Sequence": ("a list", Sequence),
}


class UnknownInstructionError(ScheduleError, ValueError):
    """A name that is no instruction kind."""


class InstructionKind:
    """One primitive's declaration, from which recording, replay, JSON and Python text all follow.

    `inputs` and `attrs` name the function's parameters in JSON order. Inputs may hold handles; a last input
    written `*name` is a sequence that is spread out. A pure instruction leaves the program as it is.
    """

    registry: ClassVar[dict[str, InstructionKind]] = {}
    _ALIASES: ClassVar[dict[str, str]] = {"GetBlock": "GetSBlock"}

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        inputs: tuple[str, ...] = (),
        attrs: tuple[str, ...] = (),
        is_pure: bool = False,
    ) -> None:
        self.name, self.function, self.attrs, self.is_pure = name, function, attrs, is_pure
        self.method: str = function.__name__
        self.inputs = tuple(name.lstrip("*") for name in inputs)
        self.spread = bool(inputs) and inputs[-1].startswith("*")
        signature = inspect.signature(function)
        parameters = list(signature.parameters.values())[1:]
        self.positional = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
        self.variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.samples = "decision" in signature.parameters
        # What only guides a draw need not be recorded: the decision is.
        self.guides = set(self.defaults if self.samples else ()) - {"decision", *self.inputs, *attrs}
        self.returns_list = "list[" in str(signature.return_annotation)
        hints = {p.name: str(p.annotation).removesuffix(" | None").partition("[")[0] for p in parameters}
        self._types = {name: _TYPES[hint] for name, hint in hints.items() if hint in _TYPES}

    def __reduce__(self) -> tuple[Any, ...]:
        return InstructionKind.get, (self.name,)

    def __repr__(self) -> str:
        return f"InstructionKind({self.name!r})"

    @classmethod
    def get(cls, name: str) -> InstructionKind:
        kind = cls.registry.get(cls._ALIASES.get(name, name))
        if kind is None:
            raise UnknownInstructionError(unknown("instruction kind", name, cls.registry))
        return kind

    @classmethod
    def register(
        cls,
        name: str,
        function: Callable[..., Any],
        inputs: tuple[str, ...] = (),
        attrs: tuple[str, ...] = (),
        is_pure: bool = False,
    ) -> InstructionKind:
        """Make `function(sch, ...)` a method of every Schedule, recorded as one instruction."""
        kind = cls(name, function, tuple(inputs), tuple(attrs), is_pure)
        if not kind.method.isidentifier():
            raise ValueError(f"the function of {name} needs a name, which becomes the method's")
        for other in cls.registry.values():
            if name == other.name or kind.method == other.method:
                raise ValueError(f"instruction kind {other.name} (method {other.method}) exists already")
        if missing := set(kind.positional) - {*kind.inputs, *kind.attrs, *kind.guides, "decision"}:
            raise ValueError(f"{name} must list {sorted(missing)} among its inputs or attrs")
        cls.registry[name] = kind
        return kind

    def call(self, sch: Any, arguments: Mapping[str, Any]) -> Any:
        for name, (what, wanted) in self._types.items():
            default = self.defaults.get(name, ...)
            if (value := arguments.get(name, default)) is not default and not isinstance(value, wanted):
                raise ScheduleError(f"{name} must be {what}, not {value!r:.40}")
        if not self.variadic:
            return self.function(sch, **arguments)
        named = dict(arguments)
        return self.function(sch, *named.pop(self.inputs[-1]), **named)


@dataclass(frozen=True, eq=False)
class Instruction:
    kind: InstructionKind
    inputs: tuple[Any, ...] = ()
    attrs: tuple[Any, ...] = ()
    outputs: tuple[RV, ...] = ()

    def arguments(self) -> dict[str, Any]:
        """Inputs and attributes by parameter name."""
        kind, inputs = self.kind, list(self.inputs)
        if kind.spread:
            inputs[len(kind.inputs) - 1 :] = [inputs[len(kind.inputs) - 1 :]]
        return dict(zip(kind.inputs, inputs)) | dict(zip(kind.attrs, self.attrs))

    def as_python(self, name: Callable[[RV], str], decision: object = None) -> str:
        def text(value: object) -> str:
            if isinstance(value, RV):
                return name(value)
            if isinstance(value, list | tuple):
                return f"[{', '.join(map(text, value))}]"
            if isinstance(value, float) and value - value != 0:
                return f"float('{value}')"
            return repr(value).replace("'", '"') if str(value).isidentifier() else repr(value)

        kind, arguments = self.kind, self.arguments()
        for key, default in kind.defaults.items():
            if isinstance(default, bool) and key in arguments:
                arguments[key] = bool(arguments[key])
        parts = list(map(text, arguments.pop(kind.inputs[-1]))) if kind.variadic else []
        parts += [f"{key}={text(value)}" for key, value in arguments.items()]
        if decision is not None:
            parts.append(f"decision={text(decision)}")
        results = ", ".join(map(name, self.outputs)) + "," * (kind.returns_list and len(self.outputs) == 1)
        return f"{results}{' = ' if results else ''}sch.{kind.method}({', '.join(parts)})"

    def __str__(self) -> str:
        return self.as_python(lambda _: "_")

    __repr__ = __str__
