import math

import numpy as np
import pytest

import tilewright as tw
from frontend.graphs import Graph
from tilewright.frontend.spec import from_spec, workload_name
from tilewright.ir import dtypes
from tilewright.ir.cost import flops, traffic_bytes


def inputs_of(func):
    rng = np.random.default_rng(0)
    draw = {True: rng.standard_normal, False: lambda shape: rng.integers(-128, 128, shape)}
    return [draw[dtypes.is_float(p.dtype)](p.shape).astype(dtypes.numpy_dtype(p.dtype)) for p in func.inputs]


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def gelu(x):
    return x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5))


MEANINGS = {
    "matmul:m=3,n=4,k=5": np.matmul,
    "matmul:m=3,n=1,k=1,transpose_a=true,transpose_b=true": lambda a, b: a.T @ b.T,
    "batch_matmul:b=2,m=3,n=4,k=5,transpose_b=true": lambda a, b: a @ b.mT,
    "dense:m=3,n=4,k=5,activation=gelu": lambda x, w, b: gelu(x @ w.T + b),
    "dense:m=1,n=4,k=500,bias=false": lambda x, w: x @ w.T,
    "softmax:m=3,n=9": softmax,
    "softmax:m=3,n=9,log=true": lambda x: np.log(softmax(x)),
    "layer_norm:m=3,n=9,epsilon=0.1": lambda x, g, b: ((x.T - x.mean(1)) / (x.var(1) + 0.1) ** 0.5).T * g + b,
    "rms_norm:m=3,n=9": lambda x, g: x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * g,
    "attention:heads=2,seq=3,dim=4,kv_seq=5,batch=2": lambda q, k, v: softmax(q @ k.mT / 2) @ v,
    "attention:heads=2,seq=3,dim=4,causal=true,scale=1": lambda q, k, v: (
        softmax(np.where(np.tri(3), q @ k.mT, -np.inf)) @ v
    ),
    "reduce:shape=3x4x5,axis=0x-1,op=mean": lambda x: x.mean((0, 2)),
    "reduce:shape=3x4,op=min": np.min,
    "reduce:shape=3x4,axis=1,op=prod": lambda x: x.prod(1),
    "transpose:shape=2x3x4,axes=1x2x0": lambda x: x.transpose(1, 2, 0),
    "layout_transform:shape=2x3x4x5": lambda x: x.transpose(0, 2, 3, 1),
    "layout_transform:shape=1x5x3,src=NCW,dst=NCW4c": lambda x: (
        np.pad(x, [(0, 0), (0, 3), (0, 0)]).reshape(1, 2, 4, 3).mT
    ),
    "layout_transform:shape=2x3x4,src=CW4c,dst=WC": lambda x: x.transpose(1, 0, 2).reshape(3, 8),
    "add:shape=7,activation=relu6": lambda a, b: np.clip(a + b, 0, 6),
}


@pytest.mark.parametrize("spec", MEANINGS)
def test_operators_in_every_float_type(spec):
    for dtype, tolerance in {"float32": 2e-5, "float64": 1e-12, "float16": 1e-3, "bfloat16": 8e-3}.items():
        func = from_spec(f"{spec},dtype={dtype}")
        arrays = inputs_of(func)
        got, want = tw.reference(func, *arrays), MEANINGS[spec](*(a.astype("f8") for a in arrays))
        assert (got.dtype.name, got.shape) == (dtype, np.shape(want))
        np.testing.assert_allclose(got.astype("f8"), want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("a", ["int8", "uint8", "int16", "int32"])
def test_narrow_integers_accumulate_in_int32(a):
    func = tw.ops.matmul(3, 4, 70, dtype=a, b_dtype="int8")
    x, w = inputs_of(func)
    np.testing.assert_array_equal(tw.reference(func, x, w), x.astype("i4") @ w.astype("i4"), strict=True)


@pytest.mark.parametrize("seed", range(36))
def test_windows_agree_with_onnx_runtime(seed):
    rng, rank, kind = np.random.default_rng(seed), seed % 3 + 1, seed // 3 % 4

    def draw(low, high, count=rank):
        return rng.integers(low, high + 1, count).tolist()

    size, kernel, stride, dilation, (groups,) = draw(5, 8), draw(2, 3), draw(1, 3), draw(1, 2), draw(1, 3, 1)
    pads, extra = draw(0, 1, 2 * rank), [int(rng.integers(s)) for s in stride]
    ours = dict(zip("dhw"[-rank:], size), n=2, kernel=kernel, stride=stride, dilation=dilation, padding=pads)
    theirs = {"kernel_shape": kernel, "strides": stride, "dilations": dilation, "pads": pads}
    channels = {"ci": groups * int(rng.integers(1, 3)), "co": groups * 2, "groups": groups, "bias": True}
    name, op, more, attributes = [
        ("conv{}d", "Conv", channels, {"group": groups}),
        (
            "conv{}d_transpose",
            "ConvTranspose",
            {**channels, "output_padding": extra},
            {"group": groups, "output_padding": extra},
        ),
        ("max_pool{}d", "MaxPool", {"c": 3, "ceil_mode": True}, {"ceil_mode": 1}),
        ("avg_pool{}d", "AveragePool", {"c": 3, "count_padding": seed % 2}, {"count_include_pad": seed % 2}),
    ][kind]
    first, last = (
        getattr(tw.ops, name.format(rank))(**ours, **more, layout=f"channels_{end}")
        for end in ("first", "last")
    )
    g, arrays = Graph(), inputs_of(first)
    (want,) = g.expected(g(op, *map(g.input, arrays), **theirs, **attributes))
    np.testing.assert_allclose(tw.reference(first, *arrays), want, atol=1e-4, strict=True)
    arrays[0] = np.moveaxis(arrays[0], 1, -1)
    if kind < 2:
        arrays[1] = np.moveaxis(arrays[1], (0, 1), (-2, -1) if kind else (-1, -2))
    np.testing.assert_allclose(tw.reference(last, *arrays), np.moveaxis(want, 1, -1), atol=1e-4, strict=True)


def test_depthwise_and_same_padding():
    func = tw.ops.depthwise_conv2d(h=6, w=7, c=3, kernel=3, stride=2, padding="same", layout="NCHW")
    g, arrays = Graph(), inputs_of(func)
    (want,) = g.expected(g("Conv", *map(g.input, arrays), group=3, strides=[2, 2], auto_pad="SAME_UPPER"))
    np.testing.assert_allclose(tw.reference(func, *arrays), want, atol=1e-5, strict=True)


def test_padding_is_a_stage_only_where_there_is_some():
    assert list(tw.ops.conv2d(h=8, ci=4, co=4, kernel=3).blocks) == ["conv"]
    assert list(tw.ops.conv2d(h=8, ci=4, co=4, kernel=3, padding=1).blocks) == ["pad", "conv"]


def test_a_spec_ignores_case_spaces_and_order():
    spec = " MatMul : K = 5, m=3, n=4, dtype=Float16, "
    assert from_spec(spec).script() == tw.ops.matmul(3, 4, 5, np.float16).script()
    assert workload_name(spec) == "matmul_m3_n4_k5_float16"
    assert workload_name(from_spec(spec)) == "matmul_3x4"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("matmull:m=1", "did you mean 'matmul'"),
        ("conv2d:h=8,ci=1,co=1,kernal=3", "did you mean 'kernel'"),
        ("dense:m=1,n=1,k=1,activation=gleu", "did you mean 'gelu'"),
        ("matmul:m=1", "needs n, k"),
        ("matmul:m=1,m=2", "twice"),
        ("matmul:m", "name=value"),
        ("matmul:m=0,n=1,k=1", "m must be a whole number"),
        ("matmul:m=1.5,n=1,k=1", "m must be a whole number"),
        ("matmul:m=999999999999,n=999999999999,k=1", "limit"),
        ("layer_norm:m=1,n=1,epsilon=nan", "finite"),
        ("conv2d:h=2,ci=1,co=1,kernel=3", "does not fit"),
        ("conv2d:h=8,ci=4,co=6,kernel=3,groups=4", "must divide"),
        ("conv2d:h=8,ci=1,co=1,kernel=3,stride=0", "at least 1"),
        ("conv2d:h=8,ci=1,co=1,kernel=3x3x3", "one number or 2"),
        ("softmax:m=1,n=1,dtype=int8", "float type"),
        ("layout_transform:shape=2x2,src=AB,dst=AC", "different axes"),
    ],
)
def test_a_bad_spec_is_explained(spec, message):
    with pytest.raises(tw.ProgramError, match=message):
        from_spec(spec)


def test_work_counts():
    matmul = tw.ops.matmul(3, 5, 7)
    assert (flops(matmul), traffic_bytes(matmul)) == (2 * 3 * 5 * 7, 4 * (21 + 35 + 15))
    upsample = tw.ops.conv2d_transpose(h=8, ci=3, co=5, kernel=4, stride=2, padding=1)
    assert flops(upsample) == 2 * 8 * 8 * 4 * 4 * 3 * 5
    skipping = tw.ops.conv2d(h=8, ci=3, co=5, kernel=1, stride=2)
    assert traffic_bytes(skipping) == 4 * (16 * 3 + 15 + 16 * 5)
    table, ids = tw.placeholder((1000, 8)), tw.placeholder(3, "int64")
    gather = tw.prim_func([table, ids, tw.compute((3, 8), lambda i, j: table[ids[i], j])])
    assert (flops(gather), traffic_bytes(gather)) == (0, 2 * 4 * 24 + 8 * 3)
