"""CUDA C and OpenCL C, as the spellings in which they differ. Neither needs a header."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    """Texts with `{fields}` are templates. `helpers` are defined ahead of the kernels that name them."""

    api: str
    types: Mapping[str, str]
    kernel: str
    pointer: str
    restrict: str
    axes: Mapping[str, str]
    barrier: str
    float_suffix: str
    from_bits: str
    vector: str
    load: str
    store: str
    lane: str
    helpers: Mapping[str, str]


def _types(*signed: str) -> dict[str, str]:
    types = {"float32": "float", "float64": "double"} | {f"int{8 << n}": t for n, t in enumerate(signed)}
    for n, name in enumerate(signed):
        types[f"uint{8 << n}"] = (
            "unsigned " + name.removeprefix("signed ") if "signed char" in signed else f"u{name}"
        )
    return types | {"bool": types["uint8"], "float16": types["uint16"], "bfloat16": types["uint16"]}


def _common(
    inline: str, types: Mapping[str, str], space: str, to_bits: str, from_bits: str
) -> dict[str, str]:
    half, word, wide = types["uint16"], types["uint32"], types["int64"]
    return {
        "tw_from_bfloat16": f"""{inline} float tw_from_bfloat16({half} h) {{
  return {from_bits}(({word})h << 16);
}}""",
        "tw_to_bfloat16": f"""{inline} {half} tw_to_bfloat16(float x) {{
  const {word} bits = {to_bits}(x);
  return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}}""",
        "tw_checked": f"""{inline} {wide} tw_checked({wide} index, {wide} extent, {space}int* status) {{
  if (index >= 0 && index < extent) return index;
  *status = 1;
  return 0;
}}""",
    }


_DEVICE = "__device__ __forceinline__"
_CUDA_TYPES = _types("signed char", "short", "int", "long long")
_OPENCL_TYPES = _types("char", "short", "int", "long")
MMA_TYPES = {"float16": "f16", "bfloat16": "bf16", "int8": "s8", "uint8": "u8"}


def _ptx(signature: str, statement: str) -> str:
    return f"{_DEVICE} {signature} {{\n  {statement}\n}}"


def _ldmatrix(count: int, transposed: bool) -> tuple[str, str]:
    name = f"tw_ldmatrix{count}" + "_trans" * transposed
    registers = ", ".join(f"%{n}" for n in range(count))
    outputs = ", ".join(f'"=r"(to[{n}])' for n in range(count))
    text = (
        f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 {{{registers}}}, [%{count}];"
    )
    address = '"r"((unsigned)__cvta_generic_to_shared(row))'
    return name, _ptx(
        f"void {name}(unsigned* to, const void* row)",
        f'asm volatile("{text}"\n    : {outputs} : {address} : "memory");',
    )


def _mma(kind: str) -> tuple[str, str]:
    depth, total, scalar, letter = (
        (32, "s32", "int", "r") if kind.endswith("8") else (16, "f32", "float", "f")
    )
    text = f"mma.sync.aligned.m16n8k{depth}.row.col.{total}.{kind}.{kind}.{total}"
    sums = ", ".join(f"{scalar}& c{n}" for n in range(4))
    return f"tw_mma_{kind}", _ptx(
        f"void tw_mma_{kind}({sums}, const unsigned* a, const unsigned* b)",
        f'asm("{text} {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"\n    : '
        + ", ".join(f'"+{letter}"(c{n})' for n in range(4))
        + ' : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));',
    )


def _copy(size: int) -> tuple[str, str]:
    return f"tw_copy{size}", _ptx(
        f"void tw_copy{size}(void* to, const void* from)",
        f'asm volatile("cp.async.{"cg" if size == 16 else "ca"}.shared.global [%0], [%1], {size};"\n'
        '    :: "r"((unsigned)__cvta_generic_to_shared(to)),'
        ' "l"(__cvta_generic_to_global(from)) : "memory");',
    )


# Each wraps one PTX instruction.
PTX: dict[str, str] = {
    "tw_from_float16": _ptx(
        "float tw_from_float16(unsigned short h)",
        'float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x;',
    ),
    "tw_to_float16": _ptx(
        "unsigned short tw_to_float16(float x)",
        'unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h;',
    ),
    "tw_commit": _ptx("void tw_commit()", 'asm volatile("cp.async.commit_group;" ::: "memory");'),
    "tw_wait": "template <int N> "
    + _ptx("void tw_wait()", 'asm volatile("cp.async.wait_group %0;" :: "n"(N) : "memory");'),
    **dict(_copy(size) for size in (4, 8, 16)),
    **dict(_ldmatrix(count, transposed) for count in (2, 4) for transposed in (False, True)),
    **dict(map(_mma, MMA_TYPES.values())),
}

CUDA = Dialect(
    api="cuda",
    types=_CUDA_TYPES,
    kernel='extern "C" __global__ void __launch_bounds__({threads})',
    pointer="{type}*",
    restrict=" __restrict__",
    axes={f"{level}.{axis}": f"{level}.{axis}" for level in ("blockIdx", "threadIdx") for axis in "xyz"},
    barrier="__syncthreads();",
    float_suffix="f",
    from_bits="__uint_as_float",
    vector="tw_vector<{type}, {lanes}>",
    load="*(const {vector}*)({address})",
    store="*({vector}*)({address}) = {vector}{{{{{values}}}}};",
    lane="{name}.s[{lane}]",
    helpers={
        "tw_vector": "template <class T, int N> struct alignas(sizeof(T) * N) tw_vector { T s[N]; };",
        "tw_shared": "extern __shared__ __align__(16) unsigned char tw_shared[];",
        **_common(_DEVICE, _CUDA_TYPES, "", "__float_as_uint", "__uint_as_float"),
        **PTX,
    },
)

OPENCL = Dialect(
    api="opencl",
    types=_OPENCL_TYPES,
    kernel="__kernel __attribute__((reqd_work_group_size({x}, {y}, {z}))) void",
    pointer="__global {type}*",
    restrict=" restrict",
    axes={
        f"{level}.{axis}": f"get_{name}_id({d})"
        for level, name in (("blockIdx", "group"), ("threadIdx", "local"))
        for d, axis in enumerate("xyz")
    },
    barrier="barrier(CLK_LOCAL_MEM_FENCE{fence});",
    float_suffix="",
    from_bits="as_float",
    vector="{type}{lanes}",
    load="vload{lanes}(0, {address})",
    store="vstore{lanes}(({vector})({values}), 0, {address});",
    lane="{name}.s{lane:x}",
    helpers={
        "double": "#pragma OPENCL EXTENSION cl_khr_fp64 : enable",
        "tw_sampler": "__constant sampler_t tw_sampler =\n"
        "  CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;",
        "tw_from_float16": "float tw_from_float16(ushort h) { return vload_half(0, (const half*)&h); }",
        "tw_to_float16": "ushort tw_to_float16(float x) "
        "{ ushort h; vstore_half_rte(x, 0, (half*)&h); return h; }",
        **_common("static", _OPENCL_TYPES, "__global ", "as_uint", "as_float"),
    },
)
