import math

import numpy as np
import pytest

import tilewright as tw
from tilewright.ir.expr import Holds

X = np.random.default_rng(0).standard_normal((5, 7), dtype=np.float32)


def run(shape, body, *arrays):
    inputs = [tw.placeholder(a.shape, a.dtype) for a in arrays]
    func = tw.prim_func([*inputs, tw.compute(shape, lambda *i: body(*inputs, *i))])
    result = tw.reference(func, *arrays)
    np.testing.assert_array_equal(tw.reference(tw.parse(func.script()), *arrays), result)
    return result


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: 2 - x / 3 + 1 / x, lambda x: 2 - x / 3 + 1 / x),
        (lambda x: np.float64(2) * -abs(x), lambda x: 2 * -abs(x)),
        (lambda x: x**2 + x**3 + 2**x + abs(x) ** 0.5, lambda x: x**2 + x**3 + 2**x + abs(x) ** 0.5),
        (lambda x: tw.exp(x) + tw.tanh(x) * tw.sin(x), lambda x: np.exp(x) + np.tanh(x) * np.sin(x)),
        (lambda x: tw.clip(x, -0.5, 1), lambda x: np.clip(x, -0.5, 1)),
        (lambda x: tw.where((x > 0) & ~(x >= 1), x, 0), lambda x: np.where((x > 0) & (x < 1), x, 0)),
        (lambda x: (x > 0) * x, lambda x: (x > 0) * x),
        (lambda x: (x * 9).astype("int8") // 2 % 3, lambda x: (x * 9).astype("int8") // 2 % 3),
        (lambda x: tw.rint(x) + tw.floor(x), lambda x: np.rint(x) + np.floor(x)),
    ],
)
def test_operators_mean_what_they_do_in_numpy(ours, theirs):
    got, want = run(X.shape, lambda x, i, j: ours(x[i, j]), X), theirs(X)
    assert got.dtype == want.dtype
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("a", "b", "both"),
    [
        ("uint8", "int8", "int16"),
        ("int64", "float16", "float16"),
        ("float16", "bfloat16", "float32"),
        ("float32", "float64", "float64"),
        ("bool", "int8", "int8"),
    ],
)
def test_two_types_meet_in_the_wider(a, b, both):
    assert (tw.placeholder((), a)[()] + tw.placeholder((), b)[()]).dtype == both


def test_indices_are_values_too():
    i, j = np.indices((4, 300))
    np.testing.assert_array_equal(
        run((4, 300), lambda i, j: i * j - abs(i - j) // 3), i * j - abs(i - j) // 3
    )
    np.testing.assert_array_equal(
        run((4, 300), lambda i, j: (i != j) & (j % 2 == 0)), (i != j) & (j % 2 == 0)
    )
    np.testing.assert_array_equal(run((4, 300), lambda i, j: j / 2), j / 2)
    small = np.full(4, 100, np.int8)
    np.testing.assert_array_equal(run((4, 300), lambda x, i, j: x[i] + j, small), 100 + j)


def test_a_guarded_or_clamped_load_is_in_range():
    padded = run((9,), lambda x, i: tw.if_then_else((i >= 1) & (i < 8), x[-1, i - 1], 0), X)
    np.testing.assert_array_equal(padded, np.pad(X[-1], 1))
    clamped = run((9,), lambda x, i: x[0, tw.clip(i - 1, 0, 6)], X)
    np.testing.assert_array_equal(clamped, np.pad(X[0], 1, "edge"))
    assert isinstance((tw.reduce_axis(5) < 3).node, Holds)


def test_an_index_from_data_is_checked():
    rows = np.array([4, 0, 2])
    np.testing.assert_array_equal(run((3, 7), lambda x, r, i, j: x[r[i], j], X, rows), X[rows])
    with pytest.raises(IndexError):
        run((3, 7), lambda x, r, i, j: x[r[i], j], X, rows + 1)


def test_reductions():
    r, k, part = tw.reduce_axis(5), tw.reduce_axis(7), tw.reduce_axis((2, 6))
    np.testing.assert_allclose(run((), lambda x: tw.sum(x[r, k], axis=[r, k]), X), X.sum(), rtol=1e-5)
    np.testing.assert_allclose(run(5, lambda x, i: tw.prod(x[i, k], k, init=2), X), 2 * X.prod(1), rtol=1e-5)
    np.testing.assert_array_equal(run(5, lambda x, i: tw.max(x[i, part], axis=part), X), X[:, 2:6].max(1))
    np.testing.assert_array_equal(run(5, lambda x, i: tw.sum(x[i, k] > 0, axis=k), X), (X > 0).sum(1))
    np.testing.assert_array_equal(run(5, lambda x, i: tw.min(x[i, k] > -1, axis=k), X), (X > -1).all(1))
    wide = tw.reduce_axis(5000)
    assert run((), lambda x: tw.sum(x[wide], axis=wide), np.ones(5000, np.float16)) == 5000


def test_a_nested_reduction_becomes_a_stage():
    x, r, k = tw.placeholder(X.shape, name="x"), tw.reduce_axis(5), tw.reduce_axis(7)
    y = tw.compute(X.shape, lambda i, j: x[i, j] - tw.max(tw.sum(x[r, k], k) * x[r, j], r), name="x")
    func = tw.prim_func([x, y])
    assert list(func.blocks) == ["sum", "max", "x_1"]
    np.testing.assert_allclose(tw.reference(func, X), X - (X.sum(1)[:, None] * X).max(0), rtol=1e-5)


def test_a_long_chain_needs_no_recursion():
    y = x = tw.placeholder(3)
    for _ in range(1200):
        y = tw.compute(3, lambda i, y=y: y[i] + 1)
    assert len(tw.prim_func([x, y]).blocks) == 1200


x, k = tw.placeholder((5, 7), name="x"), tw.reduce_axis(7)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tw.prim_func([x, tw.compute(5, lambda i: x[i + 1, 0])]), "out of bounds"),
        (lambda: tw.compute(5, lambda i: x[i, k]), "axis 'k'"),
        (lambda: tw.compute(5, lambda i: x[i]), "2 dimension"),
        (lambda: tw.compute((5, 7), lambda i: 0), "its body takes"),
        (lambda: tw.compute(5, lambda i: x[i, 0] if i < 2 else 0), "if_then_else"),
        (lambda: tw.compute(5, lambda i: math.exp(x[i, 0])), "tw.exp"),
        (lambda: tw.compute(5, lambda i: x[i, i / 2]), "not an integer"),
        (lambda: tw.compute(5, lambda i: x[i, :]), "not slice"),
        (lambda: tw.compute(5, lambda i: x), "index it"),
        (lambda: tw.compute(5, lambda i: i // 0), "divided by zero"),
        (lambda: tw.compute(5, lambda i: tw.sum(x[i, k], axis=1)), "reduce_axis"),
        (lambda: tw.compute(5, lambda i: tw.sum(x[i, 0], axis=i)), "its own axis"),
        (lambda: tw.placeholder(3, "int8")[0] + 300, "cannot hold"),
        (lambda: tw.placeholder((3, 0)), "at least 1"),
        (lambda: tw.placeholder((2.5,)), "whole numbers"),
        (lambda: tw.placeholder(3, "flaot32"), "did you mean 'float32'"),
        (lambda: tw.prim_func([tw.compute(5, lambda i: x[i, 0])]), "x is read but"),
        (lambda: tw.prim_func([x]), "computes nothing"),
        (lambda: tw.prim_func([x, x]), "twice"),
        (lambda: tw.prim_func(x), "list of tensors"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(tw.ProgramError, match=message):
        make()
