"""Tensor expressions: say what each element is, and get a function with a block for each stage."""

from __future__ import annotations

import builtins
import inspect
import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.errors import ProgramError
from tilewright.frontend import value as values
from tilewright.frontend.value import Operand, Position, Value
from tilewright.ir import dtypes, expr, index
from tilewright.ir.expr import Buffer, Expr, Load
from tilewright.ir.index import Index, Var
from tilewright.ir.program import Definition, PrimFunc, nest
from tilewright.ir.verify import checked

MAX_RANK = 32
MAX_ELEMENTS = 1 << 48


class Axis(Position):
    """An axis of a stage or of a reduction."""

    def __init__(self, var: Var, start: int = 0) -> None:
        super().__init__(var.index + start)
        self.var = var


@dataclass(frozen=True, eq=False)
class Tensor:
    """A placeholder, or a stage with its definition and the tensors that it reads.

    In a model, the dimensions of a stage are stored in whatever order suits, unless it is `ordered`.
    """

    buffer: Buffer
    definition: Definition | None = None
    sources: tuple[Tensor, ...] = ()
    ordered: bool = False

    @property
    def name(self) -> str:
        return self.buffer.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.buffer.shape

    @property
    def dtype(self) -> str:
        return self.buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.shape}, {self.dtype!r})"

    __iter__ = None  # or Python would iterate through __getitem__

    def __getitem__(self, key: Operand | Sequence[Operand]) -> Value:
        """An element. A negative number counts from the end. An index from data is checked at run time."""
        parts = [values.operand(part) for part in (key if isinstance(key, tuple | list) else (key,))]
        if len(parts) != self.ndim:
            raise ProgramError(
                f"{self.name} has {self.ndim} dimension(s) but is given {len(parts)} index(es)"
            )
        at, sources = [], [self]
        for part, extent in zip(parts, self.shape):
            if (known := values.as_index(part)) is not None:
                at.append(known + extent if type(part) is int and -extent <= part < 0 else known)
            elif isinstance(part, Value) and part.dtype in dtypes.INTEGERS:
                at.append(index.lookup(part.node, extent))
                sources += part.sources
            else:
                raise ProgramError(
                    f"an index of {self.name} is {values.as_value(part).dtype}, not an integer"
                )
        return Value(Load(self.buffer, tuple(at)), tuple(dict.fromkeys(sources)))


class _Reduction(Value):
    """A reduction's result. It reads a stage of its own, unless it turns out to be a stage's whole body."""

    def __init__(self, reducer: str, body: Value, over: tuple[Var, ...], init: Value | None) -> None:
        self.reducer, self.body, self.over, self.init = reducer, body, over, init
        free = sorted(
            body.node.vars.union(() if init is None else init.node.vars) - set(over), key=lambda v: v.key
        )
        stage = self.stage({"add": "sum", "mul": "prod"}.get(reducer, reducer), tuple(free))
        super().__init__(Load(stage.buffer, tuple(var.index for var in free)), (stage,))

    def stage(self, name: str, spatial: tuple[Var, ...]) -> Tensor:
        parts = (self.body,) if self.init is None else (self.body, self.init)
        init = expr.identity(self.reducer, self.body.dtype) if self.init is None else self.init.node
        sources = [tensor for part in parts for tensor in part.sources]
        return define(name, spatial, self.body.node, sources, self.over, self.reducer, init)


def define(
    name: str,
    spatial: tuple[Var, ...],
    value: Expr,
    sources: Iterable[Tensor],
    over: tuple[Var, ...] = (),
    reducer: str | None = None,
    init: Expr | None = None,
) -> Tensor:
    """A stage, on axes of its own. Of `sources` it keeps those that it reads."""
    stray = (value.vars - set(over)).union(init.vars if init else ()) - set(spatial)
    if stray:
        axis = builtins.min(var.name for var in stray).removeprefix("v_")
        raise ProgramError(f"{name} uses the axis {axis!r}, which is neither one of its own nor reduced over")
    if not set(over).isdisjoint(spatial):
        raise ProgramError(f"{name} reduces over its own axis: make one with tw.reduce_axis")
    names = Names()
    fresh = {var: Var(names.unique(var.name), var.extent) for var in spatial + over}
    moved = {old: new.index for old, new in fresh.items()}
    buffer = Buffer(name, checked_shape([var.extent for var in spatial], name), value.dtype)
    axes = tuple(fresh.values())
    init = init and init.substitute(moved)
    definition = Definition(buffer, axes, axes[: len(spatial)], value.substitute(moved), reducer, init)
    return Tensor(
        buffer, definition, tuple(t for t in dict.fromkeys(sources) if t.buffer in definition.reads)
    )


class Names:
    """Hands out names that differ from each other."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.counts = dict.fromkeys(taken, 0)

    def unique(self, stem: str) -> str:
        name = stem
        while name in self.counts:
            self.counts[stem] += 1
            name = f"{stem}_{self.counts[stem]}"
        self.counts[name] = 0
        return name


def checked_shape(shape: Any, what: str) -> tuple[int, ...]:
    try:
        given = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        extents = tuple(map(operator.index, given))
    except TypeError:
        raise ProgramError(f"the shape of {what} must be whole numbers, not {shape!r}") from None
    if len(extents) > MAX_RANK:
        raise ProgramError(f"{what} has {len(extents)} dimensions; the limit is {MAX_RANK}")
    if any(extent < 1 for extent in extents) or any(isinstance(extent, bool) for extent in given):
        raise ProgramError(f"the shape of {what} is {given}: every extent must be a number of at least 1")
    if math.prod(extents) > MAX_ELEMENTS:
        raise ProgramError(f"the shape of {what} is {extents}: the limit is 2**48 elements")
    return extents


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise ProgramError(f"a name must be text that is not empty, not {name!r}")
    return name


def identifier(name: str) -> str:
    """`name` with only ASCII letters, digits and underscores."""
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_") or "x"


def placeholder(
    shape: int | Sequence[int], dtype: object = "float32", name: str = "input", constant: bool = False
) -> Tensor:
    """An input. A `constant` one is the same on every call, so a kernel may lay it out once."""
    return Tensor(Buffer(_checked_name(name), checked_shape(shape, name), dtypes.checked(dtype), constant))


def reduce_axis(extent: int | tuple[int, int], name: str = "k") -> Axis:
    """An axis to reduce over: `range(extent)`, or `range(start, stop)` for a pair."""
    pair = extent if isinstance(extent, tuple | list) else (0, extent)
    try:
        start, stop = map(operator.index, pair)
    except (TypeError, ValueError):
        raise ProgramError(f"the axis {name} needs an extent or (start, stop), not {extent!r}") from None
    (length,) = checked_shape(stop - start, f"the axis {name}")
    return Axis(Var(f"v_{identifier(_checked_name(name))}", length), start)


def compute(shape: int | Sequence[int], body: Callable[..., Operand], name: str = "compute") -> Tensor:
    """A stage whose element at `(i, j, ...)` is `body(i, j, ...)`."""
    extents = checked_shape(shape, _checked_name(name))
    if not callable(body):
        raise ProgramError(f"the body of {name} must be a function of its indices, not {type(body).__name__}")
    signature = inspect.signature(body)
    try:
        signature.bind(*extents)
    except TypeError:
        raise ProgramError(
            f"{name} has {len(extents)} dimension(s), but its body takes {signature}"
        ) from None
    labels = [p.name for p in signature.parameters.values() if p.kind is not p.VAR_POSITIONAL]
    labels += [f"i{d}" for d in range(len(labels), len(extents))]
    spatial = tuple(Var(f"v_{identifier(label)}", extent) for label, extent in zip(labels, extents))
    result = values.as_value(body(*map(Axis, spatial)))
    if isinstance(result, _Reduction):
        return result.stage(name, spatial)
    return define(name, spatial, result.node, result.sources)


def reduce(reducer: str, body: Operand, axis: Axis | Sequence[Axis], init: Operand | None = None) -> Value:
    """`body` combined over `axis` by one of `expr.REDUCERS`, starting from `init`."""
    axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    over = tuple(a.var for a in axes if isinstance(a, Axis))
    if len(set(over)) != len(axes):
        raise ProgramError("`axis` must be an axis from tw.reduce_axis, or a list of different ones")
    term = values.as_value(body)
    if term.dtype == "bool":
        term = term.astype("int32") if reducer in ("add", "mul") else term
        reducer = {"min": "and", "max": "or"}.get(reducer, reducer)
    wide = dtypes.arithmetic(term.dtype) if reducer in ("add", "mul") else term.dtype
    start = None
    if init is not None:
        init = values.operand(init)
        start = init.astype(wide) if isinstance(init, Value) else values.const(init, wide)
    if not over:
        return term if start is None else values.apply(reducer, start, term).astype(term.dtype)
    result = _Reduction(reducer, term.astype(wide), over, start)
    return result if wide == term.dtype else result.astype(term.dtype)


def sum(body: Operand, axis: Axis | Sequence[Axis], init: Operand | None = None) -> Value:
    """The sum over one axis or several. Half types add up in float32."""
    return reduce("add", body, axis, init)


def prod(body: Operand, axis: Axis | Sequence[Axis], init: Operand | None = None) -> Value:
    """The product over one axis or several."""
    return reduce("mul", body, axis, init)


def max(body: Operand, axis: Axis | Sequence[Axis], init: Operand | None = None) -> Value:
    """The greatest value over one axis or several. For two values, use `maximum`."""
    return reduce("max", body, axis, init)


def min(body: Operand, axis: Axis | Sequence[Axis], init: Operand | None = None) -> Value:
    """The least value over one axis or several. For two values, use `minimum`."""
    return reduce("min", body, axis, init)


def upstream(roots: Iterable[Tensor]) -> list[Tensor]:
    """`roots` and all that they read, each after its sources."""
    order: dict[Tensor, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        tensor, ready = stack.pop()
        if ready:
            order[tensor] = None
        elif tensor not in order:
            stack += [(tensor, True), *((source, False) for source in reversed(tensor.sources))]
    return list(order)


def redirect(definition: Definition, load: Callable[[Buffer, tuple[Index, ...]], Expr]) -> Definition:
    """`definition` with each load replaced by `load(buffer, at)`."""

    def visit(node: Expr) -> Expr:
        return load(node.buffer, node.at) if isinstance(node, Load) else node

    init = definition.init and definition.init.rewrite(visit)
    return replace(definition, value=definition.value.rewrite(visit), init=init)


def prim_func(tensors: Sequence[Tensor], name: str = "main") -> PrimFunc:
    """The function whose parameters are `tensors`, in order: placeholders are read and stages are written."""
    params = list(tensors) if isinstance(tensors, tuple | list) else [None]
    if not all(isinstance(t, Tensor) for t in params):
        raise ProgramError("prim_func takes a list of tensors, from tw.placeholder and tw.compute")
    if twice := [t.name for n, t in enumerate(tensors) if t in params[:n]]:
        raise ProgramError(f"{twice[0]} is listed twice among the parameters")
    order = upstream(tensors)
    if missing := [t.name for t in order if t.definition is None and t not in params]:
        raise ProgramError(f"the placeholder {missing[0]} is read but is not among the parameters")
    if all(t.definition is None for t in order):
        raise ProgramError("the function computes nothing: list a result of tw.compute among its parameters")
    definitions = [checked(t.definition) for t in order if t.definition is not None]
    return function(_checked_name(name), [t.buffer for t in tensors], definitions)


def function(name: str, params: Sequence[Buffer], definitions: Sequence[Definition]) -> PrimFunc:
    """The unscheduled function of `definitions`, with a name of its own for each buffer and block."""
    names = Names(["root"])
    buffers = dict.fromkeys([*params, *(definition.buffer for definition in definitions)])
    renamed = {buffer: replace(buffer, name=names.unique(buffer.name)) for buffer in buffers}
    body = []
    for definition in definitions:
        buffer = renamed[definition.buffer]
        moved = redirect(definition, lambda source, at: Load(renamed[source], at))
        body.append(nest(buffer.name, replace(moved, buffer=buffer)))
    return PrimFunc(tuple(renamed[buffer] for buffer in params), tuple(body), name)
