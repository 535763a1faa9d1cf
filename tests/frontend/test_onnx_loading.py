import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tilewright as tw
from frontend.graphs import Graph


def refusal(model, shapes=None):
    with pytest.raises(tw.ProgramError) as caught:
        tw.load_onnx(model, shapes)
    return str(caught.value)


def test_unsupported_operators_are_listed_together():
    g = Graph()
    x = g.input(g.random(2, 3))
    g("Acos", x)  # leads to no output
    folded = g("Atan", g.random(3))
    y = g("Add", g("Tan", g("Relu", g("Tan", x))), folded)
    y = g("Reshape", g("Odd", y, domain="my.ops"), g("Abs", g("Shape", y)))
    assert refusal(g.model(y)).splitlines()[1:] == ["  Tan: '/Tan.2', '/Tan.4'", "  my.ops.Odd: '/Odd.6'"]


def open_model():
    g = Graph()
    ids, mask = (g.input(np.ones((2, 3), np.int64), name, ["batch", "length"]) for name in ("ids", "mask"))
    return g.model(g("Add", g("Mul", ids, mask), g.input(np.ones((2, 1), np.int64), "shift", ["batch", 1])))


def test_one_shape_fixes_the_dimensions_that_share_its_names():
    main = tw.load_onnx(open_model(), shapes={"mask": (4, 5)})["main"]
    assert [p.shape for p in main.params] == [(4, 5), (4, 5), (4, 1), (4, 5)]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({}, "with --shape ids=<batch>x<length>, a number"),
        ({"shift": (2, 1)}, "--shape ids=2x<length>"),
        ({"idz": (1, 1)}, "did you mean 'ids'"),
        ({"ids": (1,)}, "declares ids as <batch>x<length>"),
        ({"shift": (1, 2)}, "declares shift as <batch>x1"),
        ({"ids": (1, 2), "mask": (1, 3)}, "'length' is 2 in ids but 3 in mask"),
        ({"ids": (1, -1)}, "at least 1"),
        ({"ids": "1x2"}, "whole numbers"),
    ],
)
def test_a_wrong_or_missing_shape_is_explained(shapes, message):
    assert message in refusal(open_model(), shapes)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda g, x: g("Reshape", x, g.input(np.array([6]), "shape")), "'shape' must be a constant"),
        (lambda g, x: g("Reshape", x, [4]), "Reshape, '/Reshape.0': cannot reshape"),
        (lambda g, x: g("MatMul", x, x), "cannot multiply"),
        (lambda g, x: g("Relu", x, slope=2), "attribute 'slope' is not supported"),
        (lambda g, x: g("Add", x), "cannot take 1 input"),
        (lambda g, x: g("Relu", "absent"), "'absent' is no input"),
        (lambda g, x: g("Gather", x, [2]), "out of range"),
        (lambda g, x: g("Cast", x, to=onnx.TensorProto.STRING), "STRING is not supported"),
        (lambda g, x: g("Softmax", x, axis="last"), "is not valid"),
        (lambda g, x: g("Range", 0, 1 << 40, 1), "the limit is"),
        (lambda g, x: g("ConstantOfShape", [1 << 20, 1 << 20]), "the limit is"),
        (lambda g, x: g("Add", np.ones((1 << 16, 1)), np.ones(1 << 16)), "the limit is"),
        (lambda g, x: x, "both an input and an output"),
    ],
)
def test_a_bad_node_is_named(make, message):
    g = Graph()
    assert message in refusal(g.model(make(g, g.input(g.random(2, 3)))))


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot read"), (b"", "not an"), (b"text\n", "not an")]
)
def test_a_file_that_is_no_model(tmp_path, content, message):
    if content is not None:
        (tmp_path / "model.onnx").write_bytes(content)
    assert message in refusal(tmp_path / "model.onnx")


@pytest.fixture
def external(tmp_path):
    """A model whose weights lie beside it, and a function that points it at another place."""
    g, path = Graph(), tmp_path / "inside" / "model.onnx"
    bias = g("Constant", value=numpy_helper.from_array(g.random(4)))
    y = g("Add", g("MatMul", g.input(g.random(2, 3)), g.random(3, 4)), bias)
    path.parent.mkdir()
    options = {"location": "weights.bin", "size_threshold": 0, "convert_attribute": True}
    onnx.save(g.model(y), path, save_as_external_data=True, **options)
    (tmp_path / "outside.bin").write_bytes((path.parent / "weights.bin").read_bytes())
    return g, y, path


def test_external_weights_load_from_the_models_folder(external):
    g, y, path = external
    np.testing.assert_allclose(tw.reference(tw.load_onnx(path), *g.feeds.values()), *g.expected(y), atol=1e-6)
    assert "pass the model's path" in refusal(onnx.load(path, load_external_data=False))
    (path.parent / "weights.bin").write_bytes(b"short")
    assert "'weights.bin'" in refusal(path)
    (path.parent / "weights.bin").unlink()
    assert "no such file" in refusal(path)


@pytest.mark.parametrize("location", ["../outside.bin", "{root}/outside.bin", "link.bin"])
@pytest.mark.parametrize("in_attribute", [False, True])
def test_external_weights_elsewhere_are_refused(external, tmp_path, location, in_attribute):
    path = external[2]
    (path.parent / "link.bin").symlink_to(tmp_path / "outside.bin")
    model = onnx.load(path, load_external_data=False)
    tensor = model.graph.node[0].attribute[0].t if in_attribute else model.graph.initializer[0]
    next(e for e in tensor.external_data if e.key == "location").value = location.format(root=tmp_path)
    path.write_bytes(model.SerializeToString())
    assert "outside the model's folder" in refusal(path)


def with_function(body):
    g = Graph()
    model = g.model(g("Leak", g.input(np.array([-2, 3], np.float32)), domain="local", slope=0.25))
    model.functions.append(helper.make_function("local", "Leak", ["x"], ["y"], [body], model.opset_import))
    return model


def test_a_models_own_functions_are_expanded():
    body = helper.make_node("LeakyRelu", ["x"], ["y"])
    body.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    assert tw.reference(tw.load_onnx(with_function(body)), np.array([-2, 3], np.float32)).tolist() == [
        -0.5,
        3,
    ]
    assert "nested" in refusal(with_function(helper.make_node("Leak", ["x"], ["y"], domain="local")))


def test_a_branch_on_a_shape_is_taken_at_load():
    g = Graph()
    x = g("Relu", g.input(np.array([-2, 3], np.float32)))
    branches = {
        f"{side}_branch": helper.make_graph(
            [helper.make_node(op, [x], [side])], side, [], [onnx.ValueInfoProto(name=side)]
        )
        for side, op in (("then", "Neg"), ("else", "Tan"))
    }
    module = tw.load_onnx(g.model(g("If", g("Equal", g("Size", x), 2), **branches)))
    assert tw.reference(module, *g.feeds.values()).tolist() == [0, -3]


def test_an_input_with_no_elements_is_left_out():
    g = Graph()
    past, new = g.input(g.random(0, 3), "past", ["n", 3]), g.input(g.random(2, 3), "new")
    module = tw.load_onnx(g.model(g("Concat", past, new, axis=0)), {"past": (0, 3)})
    np.testing.assert_array_equal(tw.reference(module, g.feeds["new"]), g.feeds["new"])
