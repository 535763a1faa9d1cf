"""Dot-product instructions, for loops tensorized with them: a few narrow products summed in each lane."""

from __future__ import annotations

from tilewright.codegen.llvm import memory
from tilewright.codegen.llvm.builder import Value, constant
from tilewright.codegen.llvm.memory import Mask
from tilewright.codegen.llvm.values import Values
from tilewright.ir import dtypes
from tilewright.ir.expr import Load
from tilewright.lower.flat import For, Store
from tilewright.schedule.reductions import factors
from tilewright.target.cpu import Cpu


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
    return None


def emit(v: Values, loop: For) -> bool:
    """Do the whole of `loop` with one instruction. False, with nothing emitted, if it does not fit one."""
    match loop.body:
        case (Store(buffer, at, value, guards, "add") as store,) if v.lane and buffer in v.registers:
            loads = factors(value)
        case _:
            return False
    b, k, depth = v.b, loop.var, loop.var.extent
    if not loads or len(loads) != 2 or any(load.at[0].coefficient(k) != 1 for load in loads):
        return False
    loads.sort(key=lambda load: load.dtype != "uint8")
    name = instruction(b.cpu, loads[0].dtype, loads[1].dtype, v.lanes)
    masks = set()
    for step in reversed(range(depth)):
        v.known[k] = step
        masks.add(tuple(map(v.fixed, guards)))
    places, slot = [v.resolve(load.at[0]) for load in loads], (buffer, v.resolve(at).offset)
    del v.known[k]
    fits = all(place.stride in (0, depth) for place in places) and store.idle_lanes and slot in b.slots
    if not name or not fits or len(masks) > 1 or None in (tests := masks.pop()):
        return False
    v.mask = Mask((1 << v.lane.extent) - 1)
    for bits in tests:
        v.mask = Mask(v.mask.bits & (bits or 0))
    if v.mask.bits:
        words = [
            _words(v, load, v.pointer(load.buffer, place), bool(place.stride))
            for load, place in zip(loads, places)
        ]
        element = "bfloat" if loads[0].dtype == "bfloat16" else f"i{dtypes.BITS[loads[0].dtype]}"
        old = b.slots[slot]
        operands = [b.convert("bitcast", word, element, v.lanes * depth) for word in words]
        b.slots[slot] = b.call(name, old.scalar, v.lanes, old, *operands)
    return True


def _words(v: Values, load: Load, pointer: Value, varies: bool) -> Value:
    """Each lane's operands, as one 32-bit word."""
    b, lanes = v.b, v.lanes if varies else 1
    wide, key = (
        "i32" if lanes == 1 else f"<{lanes} x i32>",
        ("words", pointer.ref, v.mask, b.versions.get(load.buffer)),
    )
    if v.mask.is_full(lanes) or lanes == 1:
        text = f"load {wide}, {pointer}, align 1"
    else:
        args = [pointer, memory.as_value(b, v.mask, lanes), constant(0, "i32", lanes)]
        text = b.call_text(f"llvm.masked.load.v{lanes}i32.p0", wide, args)
    return b.splat(b.make(text, "i32", lanes, b.read_depth(load.buffer, pointer.depth), key), v.lanes)
