"""Computations for other CPUs, and checking them under qemu-user."""

import shutil

import tilewright as tw
from support import needs
from tilewright.codegen import compile_program
from tilewright.codegen.llvm.machine import assembly
from tilewright.frontend.spec import from_spec
from tilewright.runtime import emulation
from tilewright.runtime.oracle import make_cases
from tilewright.space import PostOrderApply, ScheduleRule

V66, V68 = "hexagon:cpu=hexagonv66", "hexagon:cpu=hexagonv68"
ARM, N1 = "llvm:triple=aarch64-linux-gnu", "llvm:triple=aarch64-linux-gnu,cpu=neoverse-n1"


def mapped(shape, body, *dtypes):
    inputs = [tw.placeholder(shape, dtype, f"in{n}") for n, dtype in enumerate(dtypes)]
    return tw.prim_func([*inputs, tw.compute(shape, lambda *at: body(*(x[at] for x in inputs)), name="out")])


def gather(dtype):
    table, at = tw.placeholder((50,), dtype, "table"), tw.placeholder((77,), "int32", "at")
    return tw.prim_func([table, at, tw.compute((77,), lambda i: table[at[i]], name="out")])


SPECS = {
    "matmul": "matmul:m=13,n=37,k=11",
    "matmul_i8": "matmul:m=7,n=45,k=22,dtype=int8",
    "matmul_u8": "matmul:m=5,n=33,k=16,dtype=uint8,out_dtype=int32",
    "matmul_u8i8": "matmul:m=5,n=70,k=12,dtype=uint8,b_dtype=int8",
    "matmul_i16": "matmul:m=5,n=35,k=9,dtype=int16",
    "matmul_f16": "matmul:m=3,n=9,k=5,dtype=float16",
    "matmul_f64": "matmul:m=3,n=5,k=4,dtype=float64",
    "dense": "dense:m=3,n=19,k=41,activation=relu",
    "conv": "conv2d:h=5,ci=3,co=18,kernel=3,padding=1",
    "conv_i8": "conv2d:h=5,ci=8,co=20,kernel=3,padding=1,stride=2,dtype=int8",
    "conv_nchw_i8": "conv2d:h=4,w=35,ci=2,co=2,kernel=3,padding=1,layout=NCHW,dtype=int8",
    "pool_u8": "max_pool2d:h=6,c=40,kernel=3,stride=2,padding=1,dtype=uint8",
    "softmax": "softmax:m=3,n=37",
    "layer_norm_bf16": "layer_norm:m=3,n=21,dtype=bfloat16",
    "sum_i16": "reduce:shape=3x101,axis=1,dtype=int16",
    "max": "reduce:shape=3x101,axis=1,op=max",
    "transpose": "transpose:shape=35x19",
    "transpose_i32": "transpose:shape=35x41,dtype=int32",
    "transpose_i8": "transpose:shape=3x150,dtype=int8",
    "planes_i16": "transpose:shape=70x3,dtype=int16",
    "add_i8": "add:shape=301,activation=relu,dtype=int8",
}
PROGRAMS = {name: lambda spec=spec: from_spec(spec) for name, spec in SPECS.items()} | {
    "gather": lambda: gather("float32"),
    "gather_i8": lambda: gather("int8"),
    "divide": lambda: mapped((45,), lambda x, y: x // y + x % 7, "int32", "int32"),
    "divide_i64": lambda: mapped((9,), lambda x, y: x // y, "int64", "int64"),
    "compare": lambda: mapped((70,), lambda x, y: x < y, "int32", "int32"),
    "select": lambda: mapped((70,), tw.if_then_else, "bool", "int16", "int16"),
    "library": lambda: mapped((9,), lambda x: tw.sin(x) + tw.floor(x) + tw.sqrt(x * x), "float32"),
}


def need_emulators():
    needs(all(map(shutil.which, ("ld.lld", "qemu-hexagon", "qemu-aarch64"))), "lld and qemu-user")


def sampled(func, target, seed):
    sch = PostOrderApply(ScheduleRule.create(target)).sample(func, target, seed)
    return compile_program(sch.mod, tw.Target.parse(target))


def assert_right(binary, func):
    """Within the rounding that the runner allows, on the runner's inputs."""
    need_emulators()
    case = make_cases(func, 0)[0]
    for output, expected in zip(emulation.run(binary, case.inputs), case.outputs, strict=True):
        assert not (fault := expected.fault(output)), fault


def listing(binary):
    return assembly(binary.source, tw.Target.parse(binary.target).cpu)
