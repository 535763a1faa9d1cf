"""The check must pass every legal way of computing a result, and fail one that is a term out."""

import random

import numpy as np
import pytest

import tilewright as tw
from tilewright.frontend.spec import from_spec
from tilewright.ir.dtypes import numpy_dtype
from tilewright.runtime.oracle import make_cases


def passes(cases, implementation):
    with np.errstate(all="ignore"):
        results = [np.asarray(implementation(*case.inputs)) for case in cases]
        return all(
            case.outputs[0].fault(np.asarray(result.astype(case.outputs[0].low.dtype))) is None
            for case, result in zip(cases, results)
        )


def one_by_one(terms):
    return np.cumsum(terms, axis=-1, dtype=terms.dtype)[..., -1]


def weights(size, position, weight):
    return np.where(np.arange(size) == position, weight, 1).astype(np.float32)


def row_reduction(rows, size, term, reducer=None, dtype="float32"):
    x, k = tw.placeholder((rows, size), dtype, name="x"), tw.reduce_axis(size, name="k")
    return tw.prim_func(
        [x, tw.compute((rows,), lambda i: (reducer or tw.sum)(term(x[i, k]), axis=k), name="y")]
    )


def pointwise(value, *dtypes, size=2000):
    inputs = [tw.placeholder((size,), dtype, name=f"x{i}") for i, dtype in enumerate(dtypes)]
    return tw.prim_func([*inputs, tw.compute((size,), lambda i: value(*(x[i] for x in inputs)), name="y")])


@pytest.mark.parametrize("size", [7, 1500, 70_000, 1 << 20])
@pytest.mark.parametrize("term", [lambda x: x, lambda x: x * x], ids=["signed", "squares"])
def test_a_sum_in_any_order_but_with_every_term_once(size, term):
    cases = make_cases(row_reduction(1 if size > 2000 else 8, size, term), 0)
    assert passes(cases, lambda x: one_by_one(term(x)))
    assert passes(cases, lambda x: one_by_one(np.sort(term(x))[:, ::-1]))
    assert passes(cases, lambda x: term(x).sum(-1))
    for position, weight in [(0, 0), (size - 1, 0), (size // 2, 2)]:
        assert not passes(cases, lambda x: (term(x) * weights(size, position, weight)).sum(-1))  # noqa: B023


def test_equal_terms_that_all_round_the_same_way():
    cases = make_cases(row_reduction(64, 5000, lambda x: x * 0 + 0.1), 0)
    assert passes(cases, lambda x: one_by_one(x * 0 + np.float32(0.1)))


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16", "int32"])
@pytest.mark.parametrize("k", [64, 4096])
def test_matmul(dtype, k):
    cases = make_cases(tw.ops.matmul(m=9, n=11, k=k, dtype=dtype), 1)
    wide = "float32" if "16" in dtype else dtype

    def matmul(weight):
        scale = weights(k, k - 1, weight).astype(wide)
        return lambda a, b: one_by_one(a.astype(wide)[:, None] * b.astype(wide).T * scale)

    assert [passes(cases, matmul(weight)) for weight in (1, 0, 2)] == [True, False, False]


@pytest.mark.parametrize("size", [100, 50_000])
def test_softmax_with_an_exp_that_is_a_few_ulp_out(size):
    cases = make_cases(tw.ops.softmax(m=4, n=size), 0)

    def softmax(x, weight=1):
        e = np.exp(x - x.max(-1, keepdims=True)) * (1 + np.float32(2**-21) * (x > 0))
        return e * (1 / one_by_one(e * weights(size, 3, weight)))[:, None]

    assert passes(cases, softmax)
    assert not passes(cases, lambda x: softmax(x, 0))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_need_not_be_rounded_between_stages(dtype):
    x = tw.placeholder((5000,), dtype, name="x")
    third = tw.compute((5000,), lambda i: x[i] / 3, name="third")
    func = tw.prim_func([x, tw.compute((5000,), lambda i: third[i] * 3 - x[i], name="y")])
    cases = make_cases(func, 0)
    assert passes(cases, lambda x: tw.reference(func, x))
    assert passes(cases, lambda x: x.astype("f") / 3 * 3 - x.astype("f"))
    assert not passes(cases, lambda x: x.astype("f") / 8)


def test_a_maximum_that_starts_from_zero_is_caught():
    cases = make_cases(row_reduction(64, 100, lambda x: x, tw.max), 0)
    assert passes(cases, lambda x: x.max(-1))
    assert not passes(cases, lambda x: x.max(-1, initial=0))


def test_underflow_below_a_logarithm_is_not_held_against_a_kernel():
    func = pointwise(lambda x: tw.log(tw.exp(x * 60) * 1e-20), "float32")
    assert passes(make_cases(func, 0), lambda x: tw.reference(func, x))


@pytest.mark.parametrize("dtype, lowest", [("float32", -3.4e38), ("float16", -60000.0)])
def test_an_additive_mask_leaves_the_bound_tight(dtype, lowest):
    func = pointwise(lambda x, mask: tw.exp(x + (1 - mask.astype(dtype)) * lowest), dtype, "int64")
    cases = make_cases(func, 0)
    assert cases[0].informative == 1 and passes(cases, lambda *inputs: tw.reference(func, *inputs))
    assert not passes(cases, lambda *inputs: tw.reference(func, *inputs) * 1.01)


def test_a_long_product_stays_finite():
    cases = make_cases(row_reduction(16, 5000, lambda x: x, tw.prod), 0)
    assert passes(cases, lambda x: x.prod(-1)) and passes(cases, lambda x: x[:, ::-1].prod(-1))
    assert not passes(cases, lambda x: x[:, 1:].prod(-1))


def test_rounding_to_integers_may_flip_only_near_a_boundary():
    cases = make_cases(pointwise(lambda x: (tw.exp(x) * 10000).astype("int32"), "float32", size=50_000), 0)
    assert passes(cases, lambda x: np.exp(x) * np.float32(1 + 2**-22) * 10000)
    assert not passes(cases, lambda x: np.rint(np.exp(x) * 10000))


DOMAINS = {
    "sqrt": (lambda x, y: tw.sqrt(x) * y, "float32"),
    "log": (lambda x, y: tw.log(x + y), "float32"),
    "pow": (lambda x, y: tw.power(x, y), "float32"),
    "acosh": (lambda x, y: tw.log(x + tw.sqrt(x * x - 1)) / y, "float32"),
    "exp": (lambda x, y: tw.exp(x * 500) + y, "float32"),
    "overflow": (lambda x, y: x * y * 1000 * 1000, "float16"),
    "integers": (lambda x, y: x // y + x * y, "int8"),
}


@pytest.mark.parametrize("value, dtype", DOMAINS.values(), ids=DOMAINS)
def test_inputs_suit_the_domain(value, dtype):
    func = pointwise(value, dtype, dtype)
    [case] = cases = make_cases(func, 0)
    result = tw.reference(func, *case.inputs)
    assert np.isfinite(result).all() and len(np.unique(result)) > 100
    assert passes(cases, lambda *_: result)
    assert not passes(cases, lambda *_: np.roll(result, 1))


@pytest.mark.parametrize("offset", [0, 5])
def test_indices_are_in_range(offset):
    table, at = tw.placeholder((20,), "float32", name="table"), tw.placeholder((500,), "int32", name="at")
    [case] = make_cases(
        tw.prim_func([table, at, tw.compute((500,), lambda i: table[at[i] + offset], name="y")]), 0
    )
    assert case.inputs[1].min() == 0 and 9 <= case.inputs[1].max() < 20 - offset


def test_a_result_that_is_never_finite_cannot_be_checked():
    with pytest.raises(tw.ProgramError, match="cannot be checked"):
        make_cases(pointwise(lambda x: tw.sqrt(-1 - x * x), "float32"), 0)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
@pytest.mark.parametrize(
    "spec", ["layer_norm:m=8,n=300", "rms_norm:m=8,n=3000", "softmax:m=8,n=99,log=true", "dense:m=8,n=9,k=99"]
)
def test_the_catalogue_in_working_precision(spec, dtype):
    func = from_spec(f"{spec},dtype={dtype}")
    cases = make_cases(func, 0)
    assert passes(cases, lambda *inputs: tw.reference(func, *inputs))
    assert not passes(cases, lambda *inputs: tw.reference(func, *inputs).astype(float) * 1.25)


STEPS = [
    *(lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, lambda a, b: a / b, lambda a, b: a * 37.3),
    *(lambda a, b: tw.maximum(a, b), lambda a, b: tw.minimum(a, b), lambda a, b: tw.where(a < b, a, b * 2)),
    *(lambda a, b: tw.exp(a), lambda a, b: tw.tanh(a), lambda a, b: tw.erf(a), lambda a, b: tw.sin(a)),
    *(lambda a, b: tw.floor(a), lambda a, b: tw.log(a * a), lambda a, b: tw.rsqrt(abs(a))),
    *(lambda a, b: tw.power(abs(a), b), lambda a, b: a.astype("int8").astype(b.dtype) * b),
    lambda a, b: a.astype("float16").astype(b.dtype) - a,
]


def random_program(rng, dtype, shape=(37, 70)):
    """Stages of random arithmetic, some of them reduced along rows."""
    inputs = [tw.placeholder(shape, dtype, name=name) for name in "ab"]
    readers = [lambda i, j, x=x: x[i, j] for x in inputs]

    def value(i, j):
        values = [read(i, j) for read in (rng.choice(readers), readers[-1])]
        for _ in range(rng.randint(1, 3)):
            values.append(rng.choice(STEPS)(values[-1], rng.choice(values[:2])))
        return values[-1]

    for stage in range(rng.randint(0, 2)):
        if reducer := rng.choice([None, tw.sum, tw.sum, tw.max, tw.min]):
            k = tw.reduce_axis(shape[1], name="k")
            t = tw.compute(shape[:1], lambda i: reducer(value(i, k), axis=k), name=f"t{stage}")  # noqa: B023
            readers.append(lambda i, j, t=t: t[i])
        else:
            t = tw.compute(shape, value, name=f"t{stage}")
            readers.append(lambda i, j, t=t: t[i, j])
    return tw.prim_func([*inputs, tw.compute(shape, value, name="y")])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_working_precision_is_always_within_the_bound(dtype):
    checked = 0
    for seed in range(50):
        func = random_program(random.Random(seed), dtype)
        try:
            cases = make_cases(func, seed)
        except tw.ProgramError:
            continue
        checked += cases[0].informative > 0.9
        for case in cases:
            result = tw.reference(func, *case.inputs)
            assert result.dtype == numpy_dtype(dtype)
            assert case.outputs[0].fault(result) is None, func.script()
    assert checked > 40
