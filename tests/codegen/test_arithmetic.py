"""Every operation and cast on every type, against NumPy, at the edges."""

import numpy as np
import pytest

import tilewright as tw
from codegen.kernels import each_target, each_width, elementwise, run
from tilewright.ir import dtypes
from tilewright.ir.expr import OPS, TRANSCENDENTALS, cast, const, op
from tilewright.ir.reference.operations import FUNCTIONS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
ULPS = {"exp": 2, "log": 2, "erf": 7, "tanh": 6, "sigmoid": 4, "sin": 3, "cos": 3}


def edges(dtype):
    if dtypes.is_float(dtype):
        values = [0, 0.5, 1, 1.5, 2.5, 3, 0.1, 127.5, 128, 255.9, 256, 32768, 65504, 65520, 2.0**31, 2.0**32]
        values += [2.0**63, 2.0**64, 1 + 2**-11 + 2**-40, 6e-8, 1e-40, 5e-324, 3e38, 1e308, np.inf]
        return np.array([*values, *(-v for v in values), np.nan], "float64").astype(dtypes.numpy_dtype(dtype))
    low, high = map(int, dtypes.limits(dtype))
    values = [
        0,
        1,
        2,
        3,
        7,
        8,
        31,
        32,
        64,
        65,
        257,
        2049,
        2**24 + 1,
        -1,
        -2,
        -7,
        low,
        low + 1,
        high - 1,
        high,
    ]
    return np.array([v for v in values if low <= v <= high], dtype)


def takes(name, dtype):
    return ("f" if dtypes.is_float(dtype) else "b" if dtype == "bool" else "i") in OPS[name][1]


def assert_like_numpy(sch, target, arrays):
    found, expected = run(sch, target, *arrays), tw.reference(sch.func, *arrays)
    for name, ours, right in zip(sch.func.blocks, found, expected, strict=True):
        if not dtypes.is_float(dtype := ours.dtype.name):
            np.testing.assert_array_equal(ours, right, name)
            continue
        ours, right, kind = ours.astype("float64"), right.astype("float64"), name.split("_")[0]
        ulp, least = {"float16": (1e-3, 6e-8), "bfloat16": (8e-3, 1e-38), "float32": (1.2e-7, 1e-38)}.get(
            dtype, (2.3e-16, 1e-307)
        )
        loose = kind in TRANSCENDENTALS
        np.testing.assert_allclose(ours, right, 8 * ulp * loose, least * loose, err_msg=name)
        if kind not in ("min", "max"):  # either zero will do for those
            zero = (right == 0) & (ours == 0)
            np.testing.assert_array_equal(np.signbit(ours[zero]), np.signbit(right[zero]), name)


@each_target
@each_width
@pytest.mark.parametrize("dtype", dtypes.BITS)
def test_operations_and_casts(dtype, vector, target):
    def make(x, y):
        values = {f"{name}_": op(name, *(x, y)[: OPS[name][0]]) for name in OPS if takes(name, dtype)}
        return values | {f"to_{other}": cast(x, other) for other in dtypes.BITS}

    arrays = [np.ascontiguousarray(grid).ravel() for grid in np.meshgrid(edges(dtype), edges(dtype))]
    assert_like_numpy(elementwise(make, arrays, vector), target, arrays)


@each_width
@pytest.mark.parametrize("dtype", ["float32", "int8", "uint32", "int64"])
def test_a_constant_operand(dtype, vector):
    numbers = {"float32": [0, 2, 3, -1, np.nan], "uint32": [0, 3, 2**31]}.get(dtype, [0, 3, 8, -1, -3])
    names = [name for name in "div mod floordiv floormod shr min max pow".split() if takes(name, dtype)]  # noqa: SIM905

    def make(x):
        pairs = [pair for k in numbers for pair in ((x, const(k, dtype)), (const(k, dtype), x))]
        return {f"{name}_{n}": op(name, *pair) for name in names for n, pair in enumerate(pairs)}

    assert_like_numpy(elementwise(make, [edges(dtype)], vector), "llvm", [edges(dtype)])


@each_target
@each_width
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_and_every_tie_between_two(dtype, vector, target):
    halves = np.arange(1 << 16, dtype="uint16").view(dtypes.numpy_dtype(dtype))
    wide = halves.astype("float32")
    ties = (wide.astype("float64") / 2 + np.roll(wide, 1) / 2).astype("float32")
    near = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    arrays = [np.tile(halves, 4), near]
    sch = elementwise(lambda x, y: {"up": cast(x, "float32"), "down": cast(y, dtype)}, arrays, vector)
    assert_like_numpy(sch, target, arrays)


def ulps(name, x, found):
    """The error in units of the last place of the true result."""
    right = FUNCTIONS[name](x.astype("float64"))
    rounded = right.astype("float32")
    same = (found == rounded) | (np.isnan(found) & np.isnan(right))
    unit = np.maximum(
        2.0 ** (np.frexp(right)[1] - 24.0),
        2.0 ** (-126 if name == "sigmoid" else -149) * (abs(right) < 2.0**-126),
    )
    return np.where(same, 0, np.nan_to_num(abs(found - right) / unit, nan=np.inf))


@each_target
@each_width
def test_float32_transcendentals_keep_their_bounds(vector, target):
    spread = np.arange(0, 1 << 32, 50_021, dtype="uint32").view("float32")
    zeros = (np.arange(1 << 17) * np.pi / 2).astype("float32")
    x = np.concatenate([spread, np.linspace(-10, 10, 100_001, dtype="float32"), zeros, edges("float32")])
    sch = elementwise(lambda x: {name: op(name, x) for name in ULPS}, [x], vector)
    for (name, bound), found in zip(ULPS.items(), run(sch, target, x)):
        assert ulps(name, x, found).max() <= bound, name


@each_target
def test_pow_and_float64_transcendentals_keep_their_bounds(target):
    rng = np.random.default_rng(0)
    x, y = np.exp(rng.uniform(-80, 80, 50_000)), rng.uniform(-1, 1, 50_000)
    near = rng.uniform(0.5, 2, 50_000)
    arrays = [np.float32([*x, *near]), np.float32([*y, *(100 * y)])]
    [found] = run(elementwise(lambda x, y: {"pow": op("pow", x, y)}, arrays, True), target, *arrays)
    np.testing.assert_array_max_ulp(found, np.power(*np.float64(arrays)).astype("float32"), 2)
    arrays = [np.concatenate([750 * y, y]), np.concatenate([x**9, near])]
    sch = elementwise(lambda x, y: {"exp": op("exp", x), "log": op("log", y)}, arrays, True)
    for found, right in zip(run(sch, target, *arrays), (np.exp(arrays[0]), np.log(arrays[1]))):
        np.testing.assert_array_max_ulp(found, right, 2)


@each_target
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("reducer", ["min", "max"])
@pytest.mark.parametrize("depth", [21, 301])
def test_a_nan_in_any_term_reaches_the_minimum_or_maximum(depth, reducer, dtype, target):
    a, b = tw.placeholder((29, depth), dtype, "a"), tw.placeholder((depth, 140), dtype, "b")
    k = tw.reduce_axis(depth)
    c = tw.compute((29, 140), lambda i, j: getattr(tw, reducer)(a[i, k] + b[k, j], axis=k))
    x, y = (np.random.default_rng(0).normal(size=t.shape).astype(dtype) for t in (a, b))
    y[np.arange(-10, 11), np.arange(21)] = x[28, -1] = np.nan
    x[3, 5], y[5, 130] = np.inf, -np.inf
    for func, arrays in (
        (tw.prim_func([a, b, c]), (x, y)),
        (tw.ops.reduce((depth, 140), 0, reducer, dtype), (y,)),
    ):
        np.testing.assert_array_equal(tw.build(func, target)(*arrays), tw.reference(func, *arrays))


@each_target
def test_tanh_and_erf_saturate_exactly(target):
    x = np.float32([-np.inf, -1e30, -10, 10, 1e30, np.inf])
    sch = elementwise(lambda x: {name: op(name, x) for name in ("tanh", "erf")}, [x], vector=True)
    assert [found.tolist() for found in run(sch, target, x)] == [[-1, -1, -1, 1, 1, 1]] * 2
