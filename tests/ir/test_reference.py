"""The reference against NumPy and `math`, written out by hand."""

import math

import numpy as np
import pytest

import tilewright as tw
from ir import literal, samples
from ir.samples import script
from tilewright.ir.reference import definitions, evaluate, values


def mapped(text, *inputs, dtype=None):
    """`text`, in terms of `a` and `b`, at each element of the inputs."""
    n = len(inputs[0])
    params = "".join(f"{name} {n} {x.dtype}, " for name, x in zip("AB", inputs))
    names = "".join(f" {name.lower()} = {name}[i]\n" for name, _ in zip("AB", inputs))
    body = f"for i in range({n}):\n{names} Y[i] = {text}"
    return tw.reference(tw.parse(script(f"{params}Y {n} {dtype or inputs[0].dtype}", body)), *inputs)


FUNCTIONS = "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh erf"


@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_functions(name):
    x = np.concatenate([np.geomspace(1e-300, 1, 50), np.linspace(0.001, 7, 3000)])
    x = x if name.startswith(("log", "sqrt")) else np.concatenate([x, -x])
    np.testing.assert_allclose(mapped(f"T.{name}(a)", x), list(map(getattr(math, name), x)), rtol=2e-15)


def test_special_floats():
    x = np.float32([np.nan, np.inf, -np.inf, 2.5, -3.5, 3e9])
    np.testing.assert_array_equal(mapped("T.erf(a)", x)[:3], [np.nan, 1, -1])
    np.testing.assert_array_equal(mapped("T.max(0, T.round(a))", x), [np.nan, np.inf, 0, 2, 0, 3e9])
    assert mapped("T.int32(a)", x, dtype="int32").tolist() == [0, 2**31 - 1, -(2**31), 2, -3, 2**31 - 1]
    assert mapped("T.uint64(a)", x, dtype="uint64").tolist() == [0, 2**64 - 1, 0, 2, 0, 3 * 10**9]
    assert mapped("T.isfinite(a)", x, dtype="bool").tolist() == [False] * 3 + [True] * 3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a // b", [-4, -4, 0, -128, 11]),
        ("a % b", [1, -1, 0, 0, 1]),
        ("T.truncdiv(a, b)", [-3, -3, 0, -128, 11]),
        ("T.truncmod(a, b)", [-1, 1, 0, 0, 1]),
        ("a * b", [-14, -14, 0, -128, -124]),
        ("a << b", [-28, -64, 5, 0, -56]),
        ("~a >> b", [1, -1, -6, 0, -51]),
    ],
)
def test_integers(text, expected):
    assert mapped(text, np.int8([-7, 7, 5, -128, 100]), np.int8([2, -2, 0, -1, 9])).tolist() == expected


def test_half_types_round_at_stores_and_casts_only():
    a, b = np.float16([2048]), np.float16([1])
    assert mapped("a + b + b", a, b).tolist() == [2050]
    assert mapped('T.Cast("float16", T.Cast("float32", a + b)) + b', a, b).tolist() == [2048]


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint64", "float64", "bfloat16"])
def test_sums_of_products_in_each_type(dtype):
    func = tw.ops.matmul(m=5, n=7, k=90, dtype=dtype)
    kind = tw.ir.dtypes.numpy_dtype(dtype)
    rng, top = np.random.default_rng(0), 2**40 if "int" in dtype else 2
    a, b = (rng.integers(-top, top, p.shape).astype(kind) for p in func.inputs)
    result = tw.reference(func, a, b)
    np.testing.assert_array_equal(result, a.astype(result.dtype) @ b.astype(result.dtype))


@pytest.mark.parametrize(
    ("reducer", "start", "function"), [("&", -1, "and"), ("|", 0, "or"), ("^", 5, "xor")]
)
def test_bitwise_reducers(reducer, start, function):
    text = script("A 3 int8, B int8", f"B[()] = {start}\nfor k in range(3):\n B[()] = A[k] {reducer} B[()]")
    a = np.int8([7, 14, -2])
    assert tw.reference(tw.parse(text), a) == getattr(np, f"bitwise_{function}").reduce(a, initial=start)


@pytest.mark.parametrize("name", ["groups", "three factors", "padded convolution", "row maximum", "gather"])
def test_small_chunks_give_the_same(name, monkeypatch):
    monkeypatch.setattr(values, "CHUNK", 5)
    monkeypatch.setattr(definitions, "_OPERAND", 7)
    text = (samples.PLAIN | samples.FORMS)[name]
    inputs = samples.inputs(func := tw.parse(text))
    np.testing.assert_array_equal(tw.reference(func, *inputs), literal.run(text, *inputs))


def test_padding_hides_an_infinite_weight():
    text = samples.FORMS["groups"]
    x, w = samples.inputs(func := tw.parse(text))
    x, w[0] = abs(x) + 1, np.inf
    result = tw.reference(func, x, w)
    assert np.isfinite(result[0]).all() and np.isposinf(result[1:]).all()


def test_a_bad_index_counts_only_where_it_is_chosen():
    a, b = np.float32([1, 2, 3]), np.int32([2, -1, 0])
    assert mapped("T.if_then_else(b >= 0, A[B[i]], 9)", a, b).tolist() == [3, 9, 1]
    for text in ("A[b]", "T.if_then_else(A[b] > 0, 1.0, 2.0)", "A[B[b] % 2]"):
        with pytest.raises(IndexError):
            mapped(text, a, b)


def test_precise_evaluation_gives_every_buffer():
    func = tw.parse(samples.PLAIN["stencils"])
    a = np.float32([2**24, 0, 1] + [0] * 9)
    found = {buffer.name: array for buffer, array in evaluate(func, [a]).items()}
    assert sorted(found) == ["A", "B", "C", "D"] and found["C"][0] == 2**25 + 2


def test_inputs_are_checked_and_left_alone():
    func = tw.parse(
        script("A 2 3, B 2 3, C 3 2", "for i, j in T.grid(2, 3):\n B[i, j] = A[i, j]\n C[j, i] = 1")
    )
    a = np.arange(12, dtype="float32").reshape(2, 6)[:, ::-2]
    a.flags.writeable = False
    b, c = tw.reference(func, a)
    assert (b == a).all() and c.shape == (3, 2) and not np.shares_memory(a, b)
    for inputs, cause in [
        ((), r"1 input\(s\) \(A\)"),
        ((a.T,), "A must be"),
        ((a.astype("f8"),), "not float64"),
    ]:
        with pytest.raises(tw.ProgramError, match=cause):
            tw.reference(func, *inputs)
