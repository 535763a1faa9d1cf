"""What the GPU tests share."""

import numpy as np

import tilewright as tw
from support import needs
from tilewright.ir import dtypes, expr
from tilewright.ir.index import Var
from tilewright.ir.program import Definition, nest
from tilewright.runtime.oracle import make_cases
from tilewright.space import Context, PostOrderApply, Postproc, ScheduleRule
from tilewright.target.gpu import attached

# Rules for a small GPU, whatever device runs the result.
OPENCL = "opencl:type=gpu,units=2,threads=256,shared=32768"
ADRENO = OPENCL.replace("opencl", "adreno")


def needs_opencl():
    try:
        attached("adreno")
    except tw.TargetError as error:
        needs(False, str(error))


def assert_right(program, target):
    """Build a function or a schedule, and hold it to the tuner's own error bounds. Returns the kernel."""
    kernel = tw.build(program, target)
    func = tw.parse(program.func.script()) if isinstance(program, tw.Schedule) else program
    return assert_computes(kernel, func)


def assert_computes(kernel, func):
    for case in make_cases(func, 0):
        outputs = kernel(*case.inputs)
        for output, expected in zip(outputs if isinstance(outputs, tuple) else [outputs], case.outputs):
            assert not (fault := expected.fault(output)), fault
    return kernel


def sampled(func, target, seed=0, **decisions):
    """A candidate of the target's space, or None if a postproc rejects it. `s0_depth` pins "s0.depth"."""
    context = Context(func, tw.Target.parse(target).resolved())
    pinned = {name.replace("_", ".", 1): value for name, value in decisions.items()}
    sch = PostOrderApply(ScheduleRule.create(target)).sample(func, target, seed, pinned, greedy=bool(pinned))
    for postproc in Postproc.create(target):
        postproc.initialize(context)
        if not postproc.apply(sch):
            return None
    return sch


def normal(func, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(p.shape).astype(p.dtype) for p in func.inputs]


def blocked_conv(channels=8, size=6, filters=8, dtype="float32"):
    """A padded 3 x 3 convolution of NCHW4c by OIHW4o, with a ReLU."""
    x = tw.placeholder((1, channels // 4, size, size, 4), dtype, name="x")
    w = tw.placeholder((filters // 4, channels, 3, 3, 4), dtype, name="w")

    def padded(n, c, i, j, v):
        inside = (i >= 1) & (i <= size) & (j >= 1) & (j <= size)
        return tw.if_then_else(inside, x[n, c, i - 1, j - 1, v], 0)

    pad = tw.compute((1, channels // 4, size + 2, size + 2, 4), padded, name="pad")
    c, r, s = tw.reduce_axis(channels), tw.reduce_axis(3), tw.reduce_axis(3)

    def product(n, o, i, j, v):
        pixel, weight = pad[n, c // 4, i + r, j + s, c % 4], w[o, c, r, s, v]
        return tw.sum(pixel.astype("float32") * weight.astype("float32"), axis=[c, r, s])

    conv = tw.compute((1, filters // 4, size, size, 4), product, name="conv")
    return tw.prim_func(
        [x, w, tw.compute(conv.shape, lambda *i: tw.maximum(conv[i], 0).astype(dtype), name="y")]
    )


def blocked_pool(size=8):
    x = tw.placeholder((1, 2, size, size, 4), name="x")
    r, s = tw.reduce_axis(2), tw.reduce_axis(2)
    shape = (1, 2, size // 2, size // 2, 4)
    return tw.prim_func(
        [x, tw.compute(shape, lambda n, c, i, j, v: tw.max(x[n, c, 2 * i + r, 2 * j + s, v], [r, s]))]
    )


def every_operation(dtype):
    """A function with a row for each operation and cast on `dtype`, and inputs at the edges."""
    low, high = dtypes.limits(dtype)
    kind = "f" if dtypes.is_float(dtype) else "b" if dtype == "bool" else "i"
    edges = [0, 1, low, high] + (
        [2.5, -3.5, 300.0, np.nan] if kind == "f" else [3, 7, 67, -1 if low else 2, low // 3]
    )
    values = np.array(edges).astype(dtypes.numpy_dtype(dtype)) if kind != "i" else np.array(edges, dtype)
    inputs = [np.ascontiguousarray(grid.ravel()) for grid in np.meshgrid(values, values)]
    a, b = (expr.Buffer(name, inputs[0].shape, dtype) for name in "ab")
    i = Var("i", a.size)
    x, y = expr.Load(a, (i.index,)), expr.Load(b, (i.index,))
    rows = [expr.op(name, *(x, y)[:arity]) for name, (arity, kinds) in expr.OPS.items() if kind in kinds]
    rows = [expr.cast(row, dtype) for row in rows]
    rows += [
        expr.cast(expr.cast(x, other), dtype) for other in ("int8", "uint32", "bfloat16", "float16", "bool")
    ]
    row, value = Var("row", len(rows)), rows[-1]
    for n, other in reversed(list(enumerate(rows))):
        value = expr.select(expr.holds(n - row.index), other, value)
    out = expr.Buffer("out", (len(rows), a.size), dtype)
    return tw.PrimFunc((a, b, out), (nest("out", Definition(out, (row, i), (row, i), value)),)), inputs


def assert_operations(dtype, target):
    func, inputs = every_operation(dtype)
    with np.errstate(all="ignore"):
        got, wanted = tw.build(func, target)(*inputs), tw.reference(func, *inputs)
    if "float" in dtype:
        tolerance = 1e-2 if dtype.endswith("16") else 1e-5
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol=tolerance, atol=1e-30)
    else:
        np.testing.assert_array_equal(got, wanted)
