"""The operations of `ir.expr` on scalars and vectors. A half type is held as a float until it is stored."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from tilewright.codegen.llvm import extremes, transcendental
from tilewright.codegen.llvm.builder import Builder, Value, constant, suffix
from tilewright.ir import dtypes

_FLOAT = {"add": "fadd contract", "sub": "fsub contract", "mul": "fmul contract", "div": "fdiv"}
_FLOAT_TESTS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_FLOAT_INTRINSICS = {"abs": "fabs", "round": "roundeven"}


def held_as(dtype: str) -> str:
    if dtypes.is_float(dtype):
        return "double" if dtype == "float64" else "float"
    return "i1" if dtype == "bool" else f"i{dtypes.BITS[dtype]}"


@functools.cache
def stored_as(dtype: str) -> str:
    return {"float16": "i16", "bfloat16": "i16", "bool": "i8"}.get(dtype) or held_as(dtype)


def from_memory(b: Builder, value: Value, dtype: str) -> Value:
    if dtype == "bool":
        return b.compare("icmp ne", value, 0)
    if dtype == "bfloat16":
        return b.convert("bitcast", b.binary("shl", b.convert("zext", value, "i32"), 16), "float")
    if dtype != "float16":
        return value
    if _converts_halves(b):
        return b.convert("fpext", b.convert("bitcast", value, "half"), "float")
    bits = b.convert("zext", value, "i32")
    shifted = b.binary("shl", b.binary("and", bits, 0x7FFF), 13)
    finite = b.convert("bitcast", b.binary("fmul", b.convert("bitcast", shifted, "float"), 2.0**112), "i32")
    size = b.select(b.compare("icmp uge", shifted, 0x7C00 << 13), b.binary("or", shifted, 0x7F800000), finite)
    return b.convert(
        "bitcast", b.binary("or", size, b.binary("shl", b.binary("and", bits, 0x8000), 16)), "float"
    )


def to_memory(b: Builder, value: Value, dtype: str) -> Value:
    if dtype == "bool":
        return b.convert("zext", value, "i8")
    if dtype not in ("float16", "bfloat16"):
        return value
    if dtype == "float16" and _converts_halves(b):
        return b.convert("bitcast", b.convert("fptrunc", value, "half"), "i16")

    def rounded(bits: Value, drop: int) -> Value:
        odd = b.binary("and", b.binary("lshr", bits, drop), 1)
        return b.binary("lshr", b.binary("add", b.binary("add", bits, odd), (1 << drop - 1) - 1), drop)

    bits, nan = b.convert("bitcast", value, "i32"), b.compare("fcmp uno", value, value)
    if dtype == "bfloat16":
        return b.convert("trunc", b.select(nan, constant(0x7FC0, "i32"), rounded(bits, 16)), "i16")
    size = b.binary("and", bits, 0x7FFFFFFF)
    normal = b.intrinsic("umin", rounded(b.binary("sub", size, 112 << 23), 13), 0x7C00)
    tiny = b.binary(
        "sub", b.convert("bitcast", b.binary("fadd", b.intrinsic("fabs", value), 0.5), "i32"), 126 << 23
    )
    half = b.select(
        nan, constant(0x7E00, "i32"), b.select(b.compare("icmp ult", size, 113 << 23), tiny, normal)
    )
    return b.convert(
        "trunc", b.binary("or", half, b.binary("and", b.binary("lshr", bits, 16), 0x8000)), "i16"
    )


def _converts_halves(b: Builder) -> bool:
    """Elsewhere LLVM would call a compiler's support library, which users need not have."""
    return not b.cpu.isa.isdisjoint(("avx2", "neon"))


def cast(b: Builder, value: Value, source: str, target: str) -> Value:
    held, signed = held_as(target), dtypes.is_signed(source)
    if target == "bool":
        return b.compare("fcmp une" if dtypes.is_float(source) else "icmp ne", value, 0)
    if (source, target) == ("float64", "float16"):  # a sticky bit, so as to round only once
        bits, low = b.convert("bitcast", value, "i64"), (1 << 29) - 1
        sticky = b.binary("or", bits, b.binary("add", b.binary("and", bits, low), low))
        value = b.convert("bitcast", b.binary("and", sticky, ~low), "double")
    if dtypes.is_float(target):
        floats = "fpext" if held == "double" else "fptrunc"
        value = b.convert(
            floats if dtypes.is_float(source) else "sitofp" if signed else "uitofp", value, held
        )
        return from_memory(b, to_memory(b, value, target), target)
    if dtypes.is_float(source):
        return _truncate(b, value, target)
    widens = int(held[1:]) > int(value.scalar[1:])
    return b.convert(("sext" if signed else "zext") if widens else "trunc", value, held)


def _truncate(b: Builder, value: Value, target: str) -> Value:
    held, (low, high) = held_as(target), dtypes.limits(target)
    # LLVM's saturating conversion runs lane by lane on x86, so it is spelt out.
    above, inside = b.compare("fcmp oge", value, float(high + 1)), b.compare("fcmp oge", value, float(low))
    plain = b.convert("fptosi" if dtypes.is_signed(target) else "fptoui", value, held)
    below = b.select(b.compare("fcmp uno", value, value), constant(0, held), low)
    return b.select(above, constant(high, held), b.select(inside, plain, below))


def operate(b: Builder, name: str, dtype: str, *args: Value) -> Value:
    """`dtype` is that of the arguments."""
    return (
        _float(b, name, *args)
        if dtypes.is_float(dtype)
        else _integer(b, name, dtypes.is_signed(dtype), *args)
    )


def _float(b: Builder, name: str, x: Value, *rest: Value) -> Value:
    if name in _FLOAT:
        return b.binary(_FLOAT[name], x, rest[0])
    if name in _FLOAT_TESTS:
        return b.compare(f"fcmp {_FLOAT_TESTS[name]}", x, rest[0])
    if name in ("min", "max"):
        return extremes.extreme(b, name, x, rest[0])
    if name == "neg":
        return b.make(f"fneg {x}", x.scalar, x.lanes, x.depth)
    if name == "sigmoid":
        return b.binary(
            "fdiv", constant(1, x.scalar), b.binary("fadd", _float(b, "exp", _float(b, "neg", x)), 1)
        )
    if name == "pow" and rest[0].known in (1, 2, 3, 4):
        square = b.binary("fmul", x, x)
        return {1: x, 2: square}.get(int(rest[0].known)) or b.binary(
            "fmul", square, x if rest[0].known == 3 else square
        )
    if result := transcendental.emit(b, name, x, *rest):
        return result
    if name == "rsqrt":
        return b.binary("fdiv", constant(1, x.scalar), b.intrinsic("sqrt", x))
    if name == "erf":
        return _by_lane(b, "erf", x)
    return b.intrinsic(_FLOAT_INTRINSICS.get(name, name), x, *rest)


def add_by_multiplier(b: Builder, x: Value, y: Value, subtract: bool) -> Value:
    """`x ± y`, exactly, as a multiply-add by a factor that LLVM cannot see."""
    one = constant(-1 if subtract else 1, x.scalar, max(x.lanes, y.lanes))
    hidden = b.make(f'call {one.type} asm "", "=v,0"({one})', one.scalar, one.lanes, 0)
    return b.intrinsic("fma", y, hidden, x)


def _by_lane(b: Builder, function: str, x: Value) -> Value:
    if x.lanes == 1:
        return b.call(function, x.scalar, 1, x)
    result = x
    for lane in range(x.lanes):
        result = b.with_lane(result, lane, b.call(function, x.scalar, 1, b.lane(x, lane)))
    return result


def _integer(b: Builder, name: str, signed: bool, x: Value, *rest: Value) -> Value:
    sign = "s" if signed else "u"
    if not rest:
        if name == "not":
            return b.binary("xor", x, -1)
        negated = b.binary("sub", constant(0, x.scalar), x)
        return negated if name == "neg" else b.intrinsic("smax", x, negated) if signed else x
    y = rest[0]
    if name in ("add", "sub", "mul", "and", "or", "xor"):
        return b.binary(name, x, y)
    if name in ("min", "max"):
        return b.intrinsic(sign + name, x, y)
    if name in _FLOAT_TESTS:
        return b.compare(f"icmp {name if name in ('eq', 'ne') else sign + name}", x, y)
    if name in ("shl", "shr"):
        count = b.binary("and", y, int(x.scalar[1:]) - 1)
        return b.binary("shl" if name == "shl" else "ashr" if signed else "lshr", x, count)
    return _divide(b, name, signed, x, y)


def _divide(b: Builder, name: str, signed: bool, x: Value, y: Value) -> Value:
    """Never traps: a divisor of 0 gives 0, and the least integer divided by -1 wraps."""
    if y.known is not None and y.known > 0:
        quotient, divisor = b.binary("sdiv" if signed else "udiv", x, y), y
    else:
        zero, one = b.compare("icmp eq", y, 0), constant(1, y.scalar)
        x = b.select(zero, constant(0, x.scalar), x)
        divisor = b.select(zero, one, y)
        if signed:
            flips = b.compare("icmp eq", y, -1)
            x, divisor = b.select(flips, _integer(b, "neg", True, x), x), b.select(flips, one, divisor)
        quotient = b.binary("sdiv" if signed else "udiv", x, divisor)
    remainder = b.binary("sub", x, b.binary("mul", quotient, divisor))
    if signed and name.startswith("floor"):
        differ = b.compare("icmp slt", b.binary("xor", remainder, divisor), 0)
        adjust = b.binary("and", differ, b.compare("icmp ne", remainder, 0))
        quotient = b.select(adjust, b.binary("sub", quotient, 1), quotient)
        remainder = b.select(adjust, b.binary("add", remainder, divisor), remainder)
    return quotient if name.endswith("div") else remainder


def across_each(b: Builder, reducer: str, dtype: str, rows: Sequence[Value]) -> Value:
    """Lane n is `rows[n]` reduced across its lanes. Neighbours merge, so rows share every shuffle."""
    group, count = rows[0].lanes, max(2, len(rows))
    while (group := group // 2) > 0:
        width = min(rows[0].lanes, b.cpu.lanes(count) * group)
        pairs = itertools.zip_longest(rows[::2], rows[1::2])
        sides = [[b.shuffle(x, y or x, range(n, 2 * width, 2)) for n in (0, 1)] for x, y in pairs]
        rows = [operate(b, reducer, dtype, *both) for both in sides]
    return rows[0]


def across_lanes(b: Builder, reducer: str, dtype: str, value: Value) -> Value:
    if value.lanes > 1 and not dtypes.is_float(dtype):
        name = ("s" if dtypes.is_signed(dtype) else "u") * (reducer in ("min", "max")) + reducer
        return b.call(
            f"llvm.vector.reduce.{name}.{suffix(value.scalar, value.lanes)}", value.scalar, 1, value
        )
    if "hvx" in b.cpu.isa and (lanes := value.lanes) > 1:  # which has no shorter vectors, but rotates
        for gap in (1 << n for n in range(lanes.bit_length() - 1)):
            rotated = b.shuffle(value, None, [(n + gap) % lanes for n in range(lanes)])
            value = operate(b, reducer, dtype, value, rotated)
        return b.lane(value, 0)
    while value.lanes > 1:
        half = value.lanes // 2
        if half == 1:
            parts = [b.lane(value, n) for n in (0, 1)]
        else:
            parts = [b.shuffle(value, None, range(start, start + half)) for start in (0, half)]
        value = operate(b, reducer, dtype, *parts)
    return value
