"""The matrix instructions of NVIDIA's tensor cores, by their scalar meaning."""

from __future__ import annotations

from tilewright.ir.dtypes import is_float, itemsize
from tilewright.ir.expr import Buffer, Load, cast, const, op
from tilewright.ir.index import Var
from tilewright.ir.program import Definition
from tilewright.schedule.intrinsics import register_intrinsic

ROWS, COLUMNS, DEPTH_BYTES = 16, 8, 32
FIRST_CAPABILITY = 80


def _mma(dtype: str) -> Definition:
    """`C[i, j] += A[i, k] * B[k, j]`."""
    result = "float32" if is_float(dtype) else "int32"
    i, j, k = Var("i", ROWS), Var("j", COLUMNS), Var("k", DEPTH_BYTES // itemsize(dtype))
    left = Load(Buffer("A", (ROWS, k.extent), dtype), (i.index, k.index))
    right = Load(Buffer("B", (k.extent, COLUMNS), dtype), (k.index, j.index))
    product = op("mul", cast(left, result), cast(right, result))
    return Definition(
        Buffer("C", (ROWS, COLUMNS), result), (i, j, k), (i, j), product, "add", const(0, result)
    )


MMA = {
    "mma_m16n8k16_f16": _mma("float16"),
    "mma_m16n8k16_bf16": _mma("bfloat16"),
    "mma_m16n8k32_s8": _mma("int8"),
    "mma_m16n8k32_u8": _mma("uint8"),
}
for _name, _meaning in MMA.items():
    register_intrinsic(_name, _meaning)
