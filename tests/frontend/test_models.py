"""A small model of each family, written the way that exporters write them, against ONNX Runtime."""

import collections

import numpy as np
import pytest

import tilewright as tw
from frontend.graphs import Graph
from tilewright.ir.cost import flops
from tilewright.ir.program import Call
from tilewright.runtime.oracle import make_cases

WIDTH, HEADS = 32, 4


def linear(g, x, inputs=WIDTH, outputs=WIDTH):
    return g("Add", g.random(outputs), g("MatMul", x, g.random(inputs, outputs)))


def spelt_norm(g, x):
    centred = g("Sub", x, g("ReduceMean", x, axes=[-1]))
    deviation = g("Sqrt", g("Add", g("ReduceMean", g("Pow", centred, 2.0), axes=[-1]), 1e-12))
    return g("Add", g("Mul", g("Div", centred, deviation), g.random(WIDTH)), g.random(WIDTH))


def norm(g, x):
    return g("LayerNormalization", x, g.random(WIDTH), g.random(WIDTH))


def attend(g, q, k, v, mask=lambda scores: scores):
    lead = g("Slice", g("Shape", q), [0], [2])
    split = g("Concat", lead, [HEADS, -1], axis=0)
    orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
    q, k, v = (g("Transpose", g("Reshape", x, split), perm=order) for x, order in zip((q, k, v), orders))
    weights = g("Softmax", mask(g("MatMul", g("Mul", q, 0.6), g("Mul", k, 0.6))), axis=-1)
    return g("Reshape", g("Transpose", g("MatMul", weights, v), perm=orders[0]), [0, 0, WIDTH])


def feed_forward(g, x):
    x = linear(g, x, outputs=48)
    gelu = g("Mul", g("Mul", x, g("Add", g("Erf", g("Div", x, 2**0.5)), 1.0)), 0.5)
    return linear(g, gelu, inputs=48)


def bert(batch=2, length=7):
    g = Graph(opset=13)
    ids = g.input(g.rng.integers(0, 50, (batch, length)), "input_ids", ["batch", "length"])
    seen = np.arange(length) < np.linspace(length, 1, batch)[:, None]
    mask = g.input(seen.astype(np.int64), "attention_mask", ["batch", "length"])
    offset = g("Mul", g("Sub", 1.0, g("Cast", g("Unsqueeze", mask, [1, 2]), to=1)), -3.4e38)
    places = g("Range", 0, g("Gather", g("Shape", ids), 1), 1)
    x = spelt_norm(
        g, g("Add", g("Gather", g.random(50, WIDTH), ids), g("Gather", g.random(20, WIDTH), places))
    )
    for _ in range(3):
        mixed = attend(g, linear(g, x), linear(g, x), linear(g, x), lambda s: g("Add", s, offset))
        x = spelt_norm(g, g("Add", linear(g, mixed), x))
        x = spelt_norm(g, g("Add", feed_forward(g, x), x))
    return g, [x, g("Tanh", g("Gemm", g("Gather", x, 0, axis=1), g.random(WIDTH, WIDTH), transB=1))]


def gpt2():
    g = Graph()
    table = g.name_of(g.random(50, WIDTH))
    x = g("Gather", table, g.input(g.rng.integers(0, 50, (2, 6))))
    causal = g("Cast", g("Trilu", g("Add", g("ConstantOfShape", [6, 6]), 1.0), upper=0), to=9)

    def project(x, outputs):
        flat = g("Gemm", g("Reshape", x, [-1, WIDTH]), g.random(WIDTH, outputs), g.random(outputs))
        return g("Reshape", flat, [2, 6, outputs])

    for _ in range(2):
        q, k, v = g("Split", project(norm(g, x), 3 * WIDTH), [WIDTH] * 3, axis=2, outputs=3)
        x = g("Add", x, project(attend(g, q, k, v, lambda s: g("Where", causal, s, -1e9)), WIDTH))
        x = g("Add", x, feed_forward(g, norm(g, x)))
    return g, [g("MatMul", norm(g, x), g("Transpose", table))]


def vit():
    g = Graph()
    patches = g("Conv", g.input(g.random(2, 3, 8, 12)), g.random(WIDTH, 3, 4, 4), strides=[4, 4])
    tokens = g("Transpose", g("Reshape", patches, [0, 0, -1]), perm=[0, 2, 1])
    x = g("Concat", g("Expand", g.random(1, 1, WIDTH), [2, 1, 1]), tokens, axis=1)
    x = g("Add", x, g.random(1, 7, WIDTH))
    for _ in range(2):
        y = norm(g, x)
        x = g("Add", x, linear(g, attend(g, linear(g, y), linear(g, y), linear(g, y))))
        x = g("Add", x, feed_forward(g, norm(g, x)))
    return g, [linear(g, g("Gather", norm(g, x), 0, axis=1), outputs=5)]


def conv_bn(g, x, inputs, outputs, size, stride=1, group=1):
    weights = g.random(outputs, inputs // group, size, size)
    x = g("Conv", x, weights, strides=[stride] * 2, pads=[size // 2] * 4, group=group)
    return g("BatchNormalization", x, *(g.random(outputs) for _ in range(3)), g.random(outputs) ** 2 + 0.5)


def classify(g, x, channels):
    return g("Gemm", g("Flatten", g("GlobalAveragePool", x)), g.random(5, channels), g.random(5), transB=1)


def resnet():
    g = Graph()
    x = g("Relu", conv_bn(g, g.input(g.random(1, 3, 28, 28)), 3, 8, 7, stride=2))
    x = g("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for inputs, outputs, stride in ((8, 8, 1), (8, 8, 1), (8, 16, 2)):
        y = conv_bn(g, g("Relu", conv_bn(g, x, inputs, outputs, 3, stride)), outputs, outputs, 3)
        x = g("Relu", g("Add", y, x if stride == 1 else conv_bn(g, x, inputs, outputs, 1, stride)))
    return g, [classify(g, x, 16)]


def mobilenet():
    g = Graph()
    x = g("HardSwish", conv_bn(g, g.input(g.random(2, 3, 10, 10)), 3, 8, 3, stride=2))
    y = g("Clip", conv_bn(g, g("Relu", conv_bn(g, x, 8, 24, 1)), 24, 24, 3, group=24), 0.0, 6.0)
    gate = g("Relu", g("Conv", g("GlobalAveragePool", y), g.random(6, 24, 1, 1)))
    y = g("Mul", y, g("HardSigmoid", g("Conv", gate, g.random(24, 6, 1, 1))))
    x = g("Add", x, conv_bn(g, y, 24, 8, 1, group=2))
    return g, [x, classify(g, x, 8)]


def load(g, outputs):
    return tw.load_onnx(g.model(*outputs), {name: array.shape for name, array in g.feeds.items()})


def assert_close(results, g, outputs):
    for got, want in zip(results, g.expected(*outputs), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("family", [bert, gpt2, vit, resnet, mobilenet])
def test_a_built_model_agrees_with_onnx_runtime(family):
    g, outputs = family()
    results = tw.build(load(g, outputs), "llvm")(**g.feeds)
    assert list(results) == outputs
    assert_close(results.values(), g, outputs)


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (1, 9), (3, 1), (4, 4)])
def test_other_batches_and_lengths(batch, length):
    g, outputs = bert(batch, length)
    assert_close(tw.reference(load(g, outputs), *g.feeds.values()), g, outputs)


@pytest.mark.parametrize("family", [bert, gpt2, mobilenet])
def test_the_tuner_can_check_every_function(family):
    module = load(*family())
    assert all(make_cases(module[name], 0)[0].informative > 0.5 for name in module if name != "main")


def reductions(func):
    return [block.definition for block in func.blocks.values() if block.definition.reducer]


def test_an_encoder_layer_is_nine_calls_of_six_functions():
    module = load(*bert())
    main = module["main"]
    assert all(isinstance(node, Call) for node in main.body)
    calls = collections.Counter(call.function for call in main.body)
    assert sorted(count for count in calls.values() if count > 1) == [3, 3, 3, 3, 6, 9]
    attention = next(module[name] for name in calls if len(reductions(module[name])) == 4)
    assert [d.reducer for d in reductions(attention)] == ["add", "max", "add", "add"]
    assert attention.outputs[0].shape == (2, 7, HEADS, WIDTH // HEADS)
    assert [p.name for p in main.inputs if not p.constant] == ["input_ids", "attention_mask"]
    assert {p.name: p.shape for p in main.params if p.constant} == {
        name: array.shape for name, array in module.constants.items()
    }
    assert flops(module) == sum(count * flops(module[name]) for name, count in calls.items())


def test_convolutions_are_channels_last_and_absorb_what_follows():
    module = load(*resnet())
    assert len(module["main"].body) == 8 + 3  # the convolutions, two pools and the classifier
    convolutions = [module[name] for name in module if name.startswith("conv")]
    for func in convolutions:
        (conv,) = reductions(func)
        (weights,) = (load for load in conv.loads if load.buffer.constant)
        assert weights.at[-1].var is conv.spatial[-1]
        assert func.outputs[0].shape[-1] in (8, 16)
        assert len(func.blocks) <= 3
        assert sum(p.constant for p in func.params) <= 3  # weights and biases: no batch norm is left


@pytest.mark.parametrize(
    ("shape", "pads", "tile"),
    [
        ((1, 48, 16, 12), [1, 1, 1, 1], 4),
        ((2, 48, 13, 10), [0, 2, 0, 1], 4),
        ((9, 160, 2, 2), [1, 1, 1, 1], 2),
    ],
)
def test_wide_3x3_convolutions_take_fewer_products(shape, pads, tile):
    g, channels = Graph(), shape[1]
    y = g.input(g.random(*shape, scale=1))
    for _ in range(2):
        y = g(
            "Relu",
            g("Conv", y, g.random(channels, channels, 3, 3, scale=0.04), g.random(channels), pads=pads),
        )
    z = g("Gemm", g("Flatten", y), g.random(g.expected(y)[0][0].size, 50, scale=0.02))
    for pooled in (z, g("GlobalAveragePool", y), g("ReduceMean", y, [-1, -2])):
        fast = load(g, [pooled])
        assert ((tile + 2) * channels) ** 2 in [array.size for array in fast.constants.values()]
        np.testing.assert_allclose(
            tw.build(fast)(**g.feeds)[pooled], *g.expected(pooled), atol=3e-5, strict=True
        )
    assert flops(fast) < 0.7 * flops(load(g, [y]))


def test_a_nan_stays_in_its_windows_where_an_output_can_show_it():
    g, x = Graph(), np.ones((1, 48, 16, 12), "float32")
    x[0, 3, 5, 5] = np.nan
    y = g("Conv", g.input(x), g.random(48, 48, 3, 3), pads=[1] * 4)
    corner = g("GlobalAveragePool", g("Slice", y, [0, 0], [4, 4], [2, 3]))
    assert np.isfinite(tw.build(load(g, [corner]))(**g.feeds)[corner]).all()
    assert np.isnan(tw.build(load(g, [y, g("GlobalMaxPool", y)]))(**g.feeds)[y]).sum() == 48 * 9


def test_a_long_chain_of_views_stays_small():
    g = Graph()
    y = g.input(g.random(6, 35))
    for shape in [[10, 21], [14, 15], [6, 35]] * 15:
        y = g("Reshape", g("Transpose", y), shape)
    module = load(g, [y])
    assert len(module.script()) < 100_000
    assert_close([tw.reference(module, *g.feeds.values())], g, [y])


def test_a_chain_of_gathers_is_a_call_each():
    g = Graph()
    table, y = g.name_of(g.rng.permutation(9)), g.input(np.arange(5))
    for _ in range(20):
        y = g("Gather", table, y)
    module = load(g, [y])
    assert (len(module), len(module["main"].body)) == (2, 20)
    assert_close(tw.build(module, "llvm")(**g.feeds).values(), g, [y])


def test_a_module_prints_and_parses():
    module = load(*gpt2())
    assert tw.parse(module.script()).script() == module.script()


@pytest.mark.parametrize("rows", [1, 9])
def test_an_index_out_of_range_is_an_error(rows):
    g = Graph()
    y = g("Relu", g("Gather", g.random(rows, 4), g.input(np.zeros(3, np.int64), "ids")))
    kernel = tw.build(load(g, [y]), "llvm")
    g.feeds["ids"] = np.array([0, -1, rows - 1])
    assert_close(kernel(**g.feeds).values(), g, [y])
    for bad in (rows, -rows - 1, 1 << 40):
        with pytest.raises(IndexError):
            kernel(ids=np.array([0, bad, 0]))


def test_a_division_stays_exact_before_a_rounding():
    g = Graph()
    y = g("Floor", g("Transpose", g("Div", g.input(np.arange(50, dtype=np.float32) * 41), 41.0)))
    np.testing.assert_array_equal(tw.reference(load(g, [y]), *g.feeds.values()), np.arange(50))


def test_outputs_that_are_views_constants_or_equal():
    g = Graph()
    x = g.input(g.random(2, 3))
    y = g("Relu", x)
    outputs = [g("Identity", x), y, g("Relu", x), g("Flatten", y, axis=0), g("Transpose", y), g("Shape", y)]
    assert_close(tw.build(load(g, outputs), "llvm")(**g.feeds).values(), g, outputs)
