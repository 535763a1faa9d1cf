"""How far a right kernel may be from the reference: a bound on rounding error, for each element.

The bound is itself a program, derived from each definition and evaluated as the reference is. It allows any
order of a reduction, fused multiply-adds, a few ULP in transcendental functions, and half types that are not
rounded between stages. Where nothing can be said, as after a comparison that is too close to call, it is
infinite or NaN.
"""

from __future__ import annotations

import functools
import graphlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from tilewright.ir import dtypes
from tilewright.ir.expr import (
    COMPARISONS,
    TRANSCENDENTALS,
    Buffer,
    Cast,
    Const,
    Expr,
    Holds,
    Load,
    Op,
    Select,
    cast,
    op,
    select,
)
from tilewright.ir.program import Definition, PrimFunc
from tilewright.ir.reference.definitions import compute
from tilewright.ir.reference.values import Array, Memory

Product = tuple[Expr, ...]
_ZERO, _ONE, _INFINITY = (Const(value, "float64") for value in (0.0, 1.0, math.inf))
# The spacing of a type's values, relative and near zero. A float64 reference has errors of its own.
_SPACING = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-50}
_TINY = {"float16": 2.0**-24, "bfloat16": 2.0**-124, "float32": 2.0**-124, "float64": 2.0**-1020}
_LARGE = {"float32": 1e36, "float64": 1e300}
_WHOLE_UP_TO = {"float16": 2.0**11, "bfloat16": 2.0**8, "float32": 2.0**24, "float64": 2.0**53}
_TRANSCENDENTAL_ULP = 16
_GENTLE = ("tanh", "erf", "sigmoid", "sin", "cos")  # slope and value are about 1 at most
_MONOTONIC = ("exp", "log", "sqrt", "rsqrt", "floor", "ceil", "round", "trunc")
_KEEPS_WHOLE = ("add", "sub", "mul", "neg", "abs", "min", "max", "and", "or", "not", *COMPARISONS)
# A sum with random signs exceeds this many times its root sum of squares once in 10^10.
_SIGMAS = 7.0


@dataclass(frozen=True)
class _Error:
    """At most `relative × |value| + Σ terms`. Terms stay in factors, so that their sums are contractions."""

    relative: float = 0.0
    terms: tuple[Product, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.relative or self.terms)

    def plus(self, relative: float = 0.0, *terms: Expr) -> _Error:
        return _Error(self.relative + relative, self.terms + tuple((term,) for term in terms))


def _number(value: float) -> Expr:
    return Const(float(value), "float64")


def _wide(e: Expr) -> Expr:
    return cast(e, "float64")


def _fold(name: str, values: Iterable[Expr], empty: Expr = _ZERO) -> Expr:
    found = list(values)
    return functools.reduce(lambda a, b: op(name, a, b), found) if found else empty


def _total(terms: Iterable[Product]) -> Expr:
    return _fold("add", (_fold("mul", term) for term in terms))


def _distance(a: Expr, b: Expr) -> Expr:
    return op("abs", op("sub", _wide(a), _wide(b)))


def _unknown_if(condition: Expr) -> Expr:
    return select(condition, _INFINITY, _ZERO)


def _magnitude(e: Expr, levels: int = 3) -> Product:
    """Factors of `|e|`. They are kept finite, so that an error added to an infinity leaves it as it is."""
    match e:
        case Op("mul", (a, b), dtype) if levels and dtypes.is_float(dtype):
            return _magnitude(a, levels - 1) + _magnitude(b, levels - 1)
        case Select(condition, then, Const(0)) if levels:
            return (select(condition, _fold("mul", _magnitude(then, levels - 1)), _ZERO),)
    return (op("min", op("abs", _wide(e)), _number(1e300)),)


def _unit(dtype: str) -> float:
    """The relative error of one operation."""
    return _SPACING[dtypes.arithmetic(dtype)] / 2 if dtypes.is_float(dtype) else 0.0


def _drift(definition: Definition) -> float:
    """A sum's error as a share of its terms' magnitudes. The worst order is one by one, on equal terms."""
    return _unit(definition.buffer.dtype) * (math.prod(axis.extent for axis in definition.reduce) / 2 + 4)


def hides_a_term(definition: Definition) -> bool:
    """Whether this is a sum so long that a missing term may be within its rounding error."""
    count = math.prod(axis.extent for axis in definition.reduce)
    return definition.reducer == "add" and count * _drift(definition) > 0.1


class Tolerance:
    """Bounds for `func`, whose buffers hold `values` in the precise reference.

    `random_signs` are the inputs whose signs were drawn independently. With `whole`, it looks for sums of
    whole numbers, which are exact in any order.
    """

    def __init__(
        self, func: PrimFunc, values: dict[Buffer, Array], random_signs: set[Buffer], whole: bool
    ) -> None:
        self._memory = Memory(True, dict(values))
        self._random_signs, self._whole = random_signs, whole
        self._bounds: dict[Buffer, tuple[float, Buffer | None]] = {}
        self._errors: dict[Expr, _Error] = {}
        writers: dict[Buffer, dict[Definition, None]] = {}
        for block in func.blocks.values():
            writers.setdefault(block.buffer, {})[block.definition] = None
        sources = {buffer: [b for d in found for b in d.reads] for buffer, found in writers.items()}
        for buffer in graphlib.TopologicalSorter(sources).static_order():
            if buffer in writers:
                self._bound_buffer(buffer, writers[buffer])

    def of(self, buffer: Buffer) -> Array | None:
        """The bound for each element, or None if all must be exact."""
        relative, absolute = self._bounds[buffer]
        if not relative and absolute is None:
            return None
        bound = np.minimum(np.abs(self._memory.arrays[buffer], dtype=np.float64), 1e300) * relative
        bound += _TINY.get(buffer.dtype, 0.0)
        return np.asarray(bound if absolute is None else bound + self._memory.arrays[absolute])

    def _bound_buffer(self, buffer: Buffer, definitions: Iterable[Definition]) -> None:
        found = [self._bound_definition(definition) for definition in definitions]
        relative, arrays = max(r for r, _ in found), [array for _, array in found if array is not None]
        absolute = functools.reduce(np.maximum, arrays) if arrays else None
        if dtypes.arithmetic(buffer.dtype) != buffer.dtype and (relative or arrays):
            relative += _SPACING[buffer.dtype]
            absolute = np.full(buffer.shape, _TINY[buffer.dtype]) + (0 if absolute is None else absolute)
        if buffer.dtype == "float32" and (relative or arrays):
            sizes = np.abs(self._memory.arrays[buffer])
            if (overflows := (sizes > np.finfo(np.float32).max) & (sizes < math.inf)).any():
                absolute = np.where(overflows, math.inf, 0.0 if absolute is None else absolute)
        holder = None
        if absolute is not None:
            holder = Buffer(f"{buffer.name}_error", buffer.shape, "float64")
            self._memory.arrays[holder] = np.asarray(absolute, order="C")
        self._bounds[buffer] = relative, holder

    def _bound_definition(self, d: Definition) -> tuple[float, Array | None]:
        result = self._memory.arrays[d.buffer]
        error, unit = self._error(d.value), _unit(d.buffer.dtype)
        start = d.init if d.init is not None and not isinstance(d.init, Const) else None
        first = self._evaluate(d, self._radius(start)) if start and self._error(start) else None
        exact = self._whole and self._is_whole_arithmetic(d)
        if d.reducer is None:
            if exact and np.abs(result).max() <= _WHOLE_UP_TO[d.buffer.dtype]:
                return 0.0, None
            return error.relative, self._evaluate(d, _total(error.terms)) if error.terms else None
        if not error and first is None and (not unit or d.reducer in ("min", "max")):
            return 0.0, None
        radius, extra = self._radius(d.value), 0.0 if first is None else first
        if d.reducer in ("min", "max"):
            reach = op("add" if d.reducer == "max" else "sub", _wide(d.value), radius)
            beyond = self._evaluate(d, reach, d.reducer) - result
            return 0.0, np.maximum(beyond if d.reducer == "max" else -beyond, extra)
        if d.reducer == "add":
            return self._bound_sum(d, error, extra, exact)
        if not unit:
            return 0.0, np.where(self._evaluate(d, radius, "max") + extra == 0, 0.0, math.inf)
        size = op("abs", _wide(d.value))
        growth = self._evaluate(d, select(op("eq", radius, _ZERO), _ZERO, op("div", radius, size)), "add")
        growth += unit * (math.prod(axis.extent for axis in d.reduce) + 1)
        if start is not None and first is not None:
            growth += first / self._evaluate(d, op("abs", _wide(start)))
        overflows = np.abs(result) > _LARGE[dtypes.arithmetic(d.buffer.dtype)]
        return unit, np.where(overflows, math.inf, np.abs(result) * np.expm1(growth))

    def _bound_sum(
        self, d: Definition, error: _Error, extra: Array | float, exact: bool
    ) -> tuple[float, Array | None]:
        sizes, dtype = _magnitude(d.value), d.buffer.dtype
        mass = self._evaluate(d, _fold("mul", sizes), "add")
        if d.init is not None and d.init != Const(0.0, d.init.dtype):
            mass, sizes = mass + self._evaluate(d, op("abs", _wide(d.init))), (*sizes, _wide(d.init))
        fits = self._whole and mass.max() <= _WHOLE_UP_TO.get(dtypes.arithmetic(dtype), 0.0)
        if fits and exact:
            return (0.0 if mass.max() <= _WHOLE_UP_TO[dtype] else _unit(dtype)), None
        if fits and all(map(self._is_whole, sizes)):
            # Adding a number that is nearly whole costs no more than its distance from being whole.
            inherited = sum(self._evaluate(d, _fold("mul", term), "add") for term in error.terms)
            return 0.0, 3 * (inherited + extra) + mass * (3 * error.relative + 4 * _unit(dtype))
        if self._has_random_signs(d):
            shares = [(_number(error.relative), *_magnitude(d.value))] * (error.relative > _drift(d))
            squares = [_fold("mul", (op("mul", f, f) for f in term)) for term in (*error.terms, *shares)]
            inherited = sum(_SIGMAS * np.sqrt(self._evaluate(d, square, "add")) for square in squares)
            return 0.0, inherited + extra + mass * (_drift(d) + error.relative * (not shares))
        inherited = sum(self._evaluate(d, _fold("mul", term), "add") for term in error.terms)
        return 0.0, inherited + extra + mass * (_drift(d) + error.relative)

    def _has_random_signs(self, d: Definition) -> bool:
        """Whether each of many terms has its own random sign, so that inherited errors mostly cancel."""
        count = math.prod(axis.extent for axis in d.reduce)
        if count <= _SIGMAS**2 or not (isinstance(d.value, Op) and d.value.name == "mul"):
            return False
        a, b = (side.value if isinstance(side, Cast) else side for side in d.value.args)
        return any(
            isinstance(weight, Load)
            and weight.buffer in self._random_signs
            and {axis for axis in d.reduce if axis.extent > 1} <= {index.var for index in weight.at}
            and all(load.buffer is not weight.buffer for load in other.loads)
            for weight, other in ((a, b), (b, a))
        )

    def _evaluate(self, d: Definition, value: Expr, reducer: str | None = None) -> Array:
        """`value` over the definition's spatial axes, reduced over its others by `reducer`."""
        buffer, axes = replace(d.buffer, dtype="float64"), d.axes if reducer else d.spatial
        return compute(Definition(buffer, axes, d.spatial, value, reducer), self._memory)

    def _is_whole(self, e: Expr) -> bool:
        axes = tuple(sorted(e.vars, key=lambda var: var.key))
        fraction = _distance(e, op("round", _wide(e)))
        return not compute(Definition(Buffer("", (), "float64"), axes, (), fraction, "max"), self._memory)

    def _is_whole_arithmetic(self, d: Definition) -> bool:
        """Whether the definition only adds, multiplies and chooses among small, exact, whole numbers."""

        def fine(e: Expr) -> bool:
            match e:
                case Op(name):
                    return name in _KEEPS_WHOLE
                case Const(value):
                    return abs(value) <= 256 and value == int(value)
                case Cast(value, dtype):
                    return not self._error(value) and (dtype in _LARGE or isinstance(value, Load | Holds))
                case Load(buffer) if dtypes.is_float(buffer.dtype):
                    array = self._memory.arrays[buffer]
                    return not self._error(e) and np.array_equal(array, np.rint(array))
            return not isinstance(e, Load) or not self._error(e)

        roots = [d.value] if d.init is None else [d.value, d.init]
        return dtypes.is_float(d.buffer.dtype) and all(fine(e) for root in roots for e in root.walk())

    def _terms(self, e: Expr) -> tuple[Product, ...]:
        error = self._error(e)
        return error.terms + (((_number(error.relative), *_magnitude(e)),) if error.relative else ())

    def _radius(self, e: Expr) -> Expr:
        return _total(self._terms(e))

    def _ends(self, e: Expr, underflow: bool = False) -> tuple[Expr, Expr]:
        """The least and greatest values. Underflow counts only under a function with a pole at zero."""
        radius = self._radius(e)
        if underflow and self._error(e):
            radius = op("add", radius, _number(_TINY[dtypes.arithmetic(e.dtype)]))
        return op("sub", _wide(e), radius), op("add", _wide(e), radius)

    def _doubt(self, values: Iterable[Expr]) -> tuple[Expr, ...]:
        """A term that is infinite wherever one of `values` is not exact."""
        radii = [self._radius(value) for value in values if self._error(value)]
        return (_unknown_if(op("ne", _fold("add", radii), _ZERO)),) if radii else ()

    def _error(self, e: Expr) -> _Error:
        if (error := self._errors.get(e)) is None:
            for operand in e.operands:
                self._error(operand)
            error = self._derive(e)
            if len(error.terms) > 4:
                error = _Error(error.relative, ((_total(error.terms),),))
            self._errors[e] = error
        return error

    def _derive(self, e: Expr) -> _Error:
        match e:
            case Load(buffer, at):
                relative, absolute = self._bounds.get(buffer, (0.0, None))
                stored = () if absolute is None else (Load(absolute, at),)
                return _Error().plus(relative, *stored, *self._doubt(e.operands))
            case Cast(value, dtype):
                return self._derive_cast(value, dtype)
            case Select():
                return self._derive_select(e)
            case Op(name, args, dtype):
                return self._derive_op(e, name, args).plus(*_own_error(e, name, dtype))
        return _Error().plus(0.0, *self._doubt(e.operands))

    def _derive_cast(self, value: Expr, dtype: str) -> _Error:
        error = self._error(value)
        if dtypes.is_float(dtype):
            if dtypes.BITS[dtype] > dtypes.BITS[value.dtype]:
                return error
            if not error and dtype in _LARGE and not dtypes.is_float(value.dtype):
                return error
            if not error:  # nothing where the value fits, as a mask's 0 and 1 do
                return error.plus(0.0, op("mul", _number(3), _distance(cast(value, dtype), value)))
            return error.plus(_SPACING[dtype], *[_number(_TINY[dtype])] * (dtype == "float16"))
        if not error:
            return error
        if dtype == "bool":
            return _Error().plus(0.0, _too_close(op("abs", _wide(value)), self._radius(value)))
        low, high = self._ends(value)
        if dtypes.is_float(value.dtype):
            return _Error().plus(0.0, _distance(cast(high, dtype), cast(low, dtype)))
        least, most = map(_number, dtypes.limits(dtype))
        wraps = op("and", op("lt", low, high), op("or", op("lt", low, least), op("lt", most, high)))
        return _Error().plus(0.0, self._radius(value), _unknown_if(wraps))

    def _derive_select(self, e: Select) -> _Error:
        sides = self._error(e.then), self._error(e.otherwise)
        terms = [select(e.condition, _fold("mul", term), _ZERO) for term in sides[0].terms]
        terms += [select(e.condition, _ZERO, _fold("mul", term)) for term in sides[1].terms]
        if self._error(e.condition):
            # Where the condition guards an index, the other side may not be evaluated.
            guards = any(node.indices and not isinstance(node, Load) for node in e.condition.walk())
            guards |= any(load.operands for load in e.then.loads + e.otherwise.loads)
            gap = _fold("add", (_distance(e.then, e.otherwise), *map(self._radius, e.operands[1:])))
            terms.append(
                select(op("eq", self._radius(e.condition), _ZERO), _ZERO, _INFINITY if guards else gap)
            )
        return _Error().plus(max(side.relative for side in sides), *terms)

    def _derive_op(self, e: Expr, name: str, args: tuple[Expr, ...]) -> _Error:
        """What an operation inherits from its arguments."""
        a, b = args[0], args[-1]
        first, second = self._error(a), self._error(b)
        if not (first or second) or name in ("neg", "abs"):
            return first
        if name in ("add", "sub"):
            return _Error(0.0, self._terms(a) + self._terms(b))
        if name == "mul":
            relative = (1 + first.relative) * (1 + second.relative) - 1
            grow = (_number(1 + relative),) * (relative > 1e-4)
            terms = [(*term, *_magnitude(b), *grow) for term in first.terms]
            terms += [(*term, *_magnitude(a), *grow) for term in second.terms]
            if first.terms and second.terms:
                terms.append((_total(first.terms), _total(second.terms)))
            return _Error(max(relative, first.relative + second.relative), tuple(terms))
        if name == "div" and dtypes.is_float(e.dtype):
            low, high = self._ends(b, underflow=True)
            least = _fold("max", (low, op("neg", high), _ZERO))
            terms = [
                *first.terms,
                *((*_magnitude(a), op("div", r, op("abs", _wide(b)))) for r in self._radii(b)),
            ]
            return _Error(first.relative, tuple((*term, op("div", _ONE, least)) for term in terms))
        if name in ("min", "max"):
            reach = op(name, *(self._ends(side)[name == "max"] for side in args))
            return _Error().plus(0.0, _distance(reach, e))
        if name in COMPARISONS:
            return _Error().plus(
                0.0, _too_close(_distance(a, b), op("add", self._radius(a), self._radius(b)))
            )
        if name in _GENTLE:
            return _Error().plus(0.0, op("mul", _number(1.2), self._radius(a)))
        if name in _MONOTONIC:
            ends = self._ends(a, underflow=name in ("log", "rsqrt"))
            return _Error().plus(0.0, _distance(*(op(name, end) for end in ends)))
        if name == "pow":
            corners = [op(name, x, y) for x in self._ends(a, underflow=True) for y in self._ends(b)]
            return _Error().plus(0.0, _fold("max", (_distance(corner, e) for corner in corners)))
        if e.dtype == "bool":
            return _Error().plus(0.0, _fold("max", map(self._radius, args)))
        return _Error().plus(0.0, *self._doubt(args))

    def _radii(self, e: Expr) -> list[Expr]:
        return [self._radius(e)] if self._error(e) else []


def _too_close(gap: Expr, radius: Expr) -> Expr:
    """1 where an error of `radius` could close `gap`, or either is NaN."""
    return select(op("or", op("lt", radius, gap), op("eq", radius, _ZERO)), _ZERO, _ONE)


def _own_error(e: Expr, name: str, dtype: str) -> tuple[float, *Product]:
    """What an operation adds on exact arguments: a relative error, and terms."""
    unit = _unit(dtype)
    if not unit or name not in (*TRANSCENDENTALS, "add", "sub", "mul", "div", "sqrt", "rsqrt"):
        return (0.0,)
    if name not in TRANSCENDENTALS:
        return (unit * {"div": 3, "rsqrt": 8}.get(name, 1),)
    relative = 2 * _TRANSCENDENTAL_ULP * unit
    if name not in ("exp", "pow"):
        return relative, _number(8 * unit)
    size = op("abs", _wide(e))
    overflow = _unknown_if(op("lt", _number(_LARGE[dtypes.arithmetic(dtype)]), size))
    if name == "exp":
        return relative, overflow
    exponent = op("abs", op("log", op("max", size, _number(1e-300))))
    return relative, overflow, _fold("mul", (_number(4 * unit), size, exponent))
