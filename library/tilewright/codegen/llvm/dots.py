"""Dot-product instructions, for loops tensorized with them: a few narrow products summed in each lane."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilewright.codegen.llvm import memory
from tilewright.codegen.llvm.builder import Value, constant, vector_type
from tilewright.codegen.llvm.memory import Mask
from tilewright.codegen.llvm.values import Values
from tilewright.ir import dtypes
from tilewright.ir.expr import Buffer, Cast, Const, Expr, Load, Op, cast, op
from tilewright.ir.index import ZERO
from tilewright.lower.flat import Allocate, For, Statement, Store, Switch, stores, walk
from tilewright.target.cpu import Cpu

_OFFSET = Const(128, "uint8")
_OFFSETS = 0x80808080
_VRMPY = {("int8", "int8"): "b", ("uint8", "uint8"): "ub", ("uint8", "int8"): "bus"}


def instruction(cpu: Cpu, first: str, second: str, lanes: int) -> str | None:
    """The LLVM intrinsic for operands of these types, in this order."""
    bits, isa = lanes * 32, cpu.isa
    vnni = ("vnni" in isa and 128 <= bits <= 512) or ("avxvnni" in isa and 128 <= bits <= 256)
    match first, second:
        case "uint8", "int8" if vnni:
            return f"llvm.x86.avx512.vpdpbusd.{bits}"
        case "int16", "int16" if vnni:
            return f"llvm.x86.avx512.vpdpwssd.{bits}"
        case "bfloat16", "bfloat16" if "bf16" in isa and 128 <= bits <= 512:
            return f"llvm.x86.avx512bf16.dpbf16ps.{bits}"
        case ("int8", "int8") | ("uint8", "uint8") if "dotprod" in isa and lanes == 4:
            return f"llvm.aarch64.neon.{'s' if first == 'int8' else 'u'}dot.v4i32.v16i8"
        case types if types in _VRMPY and "hvx" in isa and lanes == 32:
            return f"llvm.hexagon.V6.vrmpy{_VRMPY[types]}v.acc.128B"
    return None


def available(cpu: Cpu, first: str, second: str) -> bool:
    orders = [(first, second), (second, first), *[("uint8", "int8")] * (first == second == "int8")]
    return any(instruction(cpu, *order, cpu.vector_bytes // 4) for order in orders)


def _operands(loop: For) -> tuple[Store, list[Expr]] | None:
    """The store and its two narrow factors, the unsigned one first."""
    match loop.body:
        case (Store(value=Op("mul", (Cast(first), Cast(second))), reducer="add") as store,):
            return store, sorted((first, second), key=lambda e: e.dtype != "uint8")
    return None


def with_unsigned_operands(body: tuple[Statement, ...], cpu: Cpu) -> tuple[Statement, ...]:
    """x86 multiplies unsigned bytes by signed ones, so Σ a·b becomes Σ (a + 128)·b − Σ 128·b.

    The second sum is the same for every row of a register tile, so only the first row works it out.
    """
    if not instruction(cpu, "uint8", "int8", 4):
        return body
    if not any(isinstance(s, For) and s.intrinsic for s in walk(body)):
        return body

    def visit(statement: Statement) -> tuple[Statement, ...]:
        if isinstance(statement, Allocate) and (changed := _offset(statement)):
            return (changed,)
        return _mapped(statement, visit)

    return tuple(new for statement in body for new in visit(statement))


def _mapped(
    statement: Statement, visit: Callable[[Statement], tuple[Statement, ...]]
) -> tuple[Statement, ...]:
    def each(body: tuple[Statement, ...]) -> tuple[Statement, ...]:
        return tuple(new for inner in body for new in visit(inner))

    if isinstance(statement, Switch):
        return (Switch(statement.on, tuple(replace(case, body=each(case.body)) for case in statement.cases)),)
    return (
        replace(statement, body=each(statement.body)) if isinstance(statement, For | Allocate) else statement,
    )


def _offset(tile: Allocate) -> Allocate | None:
    loops = [s for s in walk(tile.body) if isinstance(s, For)]
    found = [
        (l, pair) for l in loops if l.intrinsic and (pair := _operands(l)) and pair[0].buffer is tile.buffer
    ]
    updates = [store for store in stores(tile.body) if store.buffer is tile.buffer and store.reducer]
    if (
        len(found) != 1
        or len(updates) != 1
        or not all(isinstance(e, Load) and e.dtype == "int8" for e in found[0][1][1])
    ):
        return None
    [(dot, (update, factors))] = found
    lanes = {loop.var for loop in loops if loop.kind == "vectorized"}
    a, b = sorted(factors, key=lambda e: bool(e.vars & lanes))
    rows = dict.fromkeys(update.at.vars - b.vars - lanes, ZERO)
    # The first row must be there whenever another is, and all rows must count the same terms.
    inside = {loop.var for loop in loops}
    for guard in (g for g in update.guards if not g.vars.isdisjoint(rows)):
        falls = all((guard.coefficient(row) or 1) < 0 for row in guard.vars & rows.keys())
        if not falls or guard.vars & (inside - update.at.vars):
            return None
    if not update.at.vars <= inside:
        return None
    excess = Buffer("excess", tile.buffer.shape, "int32")
    at, first_row = update.at.substitute(rows), tuple(-row.index for row in rows)

    def product(x: Expr) -> Expr:
        return op("mul", cast(x, "int32"), cast(b, "int32"))

    def visit(s: Statement) -> tuple[Statement, ...]:
        if s is dot:
            shifted = replace(update, value=product(op("xor", cast(a, "uint8"), _OFFSET)))
            extra = replace(
                update, buffer=excess, at=at, value=product(_OFFSET), guards=update.guards + first_row
            )
            return replace(dot, body=(shifted,)), replace(dot, body=(extra,))
        if isinstance(s, Store) and s.buffer is tile.buffer:
            return s, replace(s, buffer=excess, at=at, value=Const(0, "int32"), guards=s.guards + first_row)
        if isinstance(s, Store) and s.value == Load(tile.buffer, (update.at,)):
            return (replace(s, value=op("sub", s.value, Load(excess, (at,)))),)
        return _mapped(s, visit)

    return Allocate(excess, "register", _mapped(tile, visit))


def emit(v: Values, loop: For) -> bool:
    """Do the whole of `loop` with one instruction. False, with nothing emitted, if it does not fit one."""
    if not v.lane or not (found := _operands(loop)) or found[0].buffer not in v.registers:
        return False
    b, k, depth, (store, factors) = v.b, loop.var, loop.var.extent, found
    name = instruction(b.cpu, factors[0].dtype, factors[1].dtype, v.lanes)
    loads = [load for factor in factors for load in factor.loads[:1]]
    forms = [_OFFSET, *loads, *(op("xor", cast(load, "uint8"), _OFFSET) for load in loads)]
    plain = all(factor in forms for factor in factors)
    name = (
        name
        if depth * dtypes.itemsize(factors[0].dtype)
        == 4
        == dtypes.itemsize(dtypes.arithmetic(store.buffer.dtype))
        else None
    )
    if not name or not plain or any(load.at[0].coefficient(k) != 1 or load.operands for load in loads):
        return False
    masks = set()
    for step in reversed(range(depth)):
        v.known[k] = step
        masks.add(tuple(map(v.fixed, store.guards)))
    places, slot = {load: v.resolve(load.at[0]) for load in loads}, (store.buffer, v.resolve(store.at).offset)
    del v.known[k]
    fits = all(place.stride in (0, depth) for place in places.values()) and store.idle_lanes
    if not fits or len(masks) > 1 or None in (tests := masks.pop()):
        return False
    v.mask = Mask((1 << v.lane.extent) - 1)
    for bits in tests:
        v.mask = Mask(v.mask.bits & (bits or 0))
    if not v.mask.bits or slot not in b.slots:
        return True
    operands = []
    for factor in factors:
        word = constant(_OFFSETS, "i32", v.lanes)
        for load in factor.loads:
            at, mask = places[load], v.needed(load.buffer, places[load], v.lanes * depth)
            word = _words(v, load.buffer, v.pointer(load.buffer, at), bool(at.stride), mask)
            word = word if factor == load else b.binary("xor", word, _OFFSETS)
        element = "bfloat" if factor.dtype == "bfloat16" else f"i{dtypes.BITS[factor.dtype]}"
        operands.append(word if "hvx" in b.cpu.isa else b.convert("bitcast", word, element, v.lanes * depth))
    b.slots[slot] = b.call(name, b.slots[slot].scalar, v.lanes, b.slots[slot], *operands)
    return True


def _words(v: Values, buffer: Buffer, pointer: Value, varies: bool, mask: Mask) -> Value:
    """Each lane's operands, as one 32-bit word."""
    b, lanes = v.b, v.lanes if varies else 1
    wide = vector_type("i32", lanes)
    if varies and (parts := memory.load_parts(b, buffer, pointer, constant(0, "i32", lanes), mask)):
        return parts
    if mask.is_full(lanes) or lanes == 1:
        text = f"load {wide}, {pointer}, align 1"
    else:
        args = [pointer, memory.as_value(b, mask, lanes), constant(0, "i32", lanes)]
        text = b.call_text(f"llvm.masked.load.v{lanes}i32.p0", wide, args)
    key = text, b.versions.get(buffer)
    return b.splat(b.make(text, "i32", lanes, b.read_depth(buffer, pointer.depth), key), v.lanes)
