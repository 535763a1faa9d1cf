"""Index arithmetic, and what is proved about it, against plain integers."""

import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.ir import index as ix
from tilewright.ir import points

VARS = [ix.Var("a", 5), ix.Var("b", 12), ix.Var("c", 2), ix.Var("unit", 1)]
POINTS = [dict(zip(VARS, point)) for point in itertools.product(*(range(var.extent) for var in VARS))]
quick = settings(max_examples=80, derandomize=True, deadline=None, database=None)


def both(on_index, on_int):
    return lambda x, y: (on_index(x[0], y[0]), list(map(on_int, x[1], y[1])))


def by_constant(function):
    return lambda x, n: (function(x[0], n), [function(value, n) for value in x[1]])


def grown(smaller):
    pairs = [(operator.add,) * 2, (operator.sub,) * 2, (ix.minimum, min), (ix.maximum, max)]
    scalings = [operator.mul, operator.floordiv, operator.mod, operator.add]
    return st.one_of(
        *(st.builds(both(*pair), smaller, smaller) for pair in pairs),
        *(st.builds(by_constant(f), smaller, st.sampled_from([-4, -1, 1, 2, 3, 4, 6, 12])) for f in scalings),
    )


# An index, with its value at each of POINTS as plain integers give it.
indices = st.recursive(
    st.sampled_from([(v.index, [p[v] for p in POINTS]) for v in VARS]), grown, max_leaves=6
)


@quick
@given(indices)
def test_normal_form_keeps_values_and_range(pair):
    index, values = pair
    assert [index.evaluate(point) for point in POINTS] == values
    assert index.lo <= min(values) and max(values) <= index.hi


@quick
@given(indices, st.integers(1, 5), st.integers(1, 5))
def test_flattening_undoes_unflattening(pair, rows, columns):
    shape = (1000, rows, columns)
    flat = ix.flatten(ix.unflatten(pair[0], shape), shape)
    assert [flat.evaluate(point) for point in POINTS] == pair[1]


@quick
@given(indices, st.lists(indices, max_size=2))
def test_proofs_agree_with_counting(test, facts):
    live = [all(values[n] >= 0 for _, values in facts) for n in range(len(POINTS))]
    if any(live):
        truth = all(value >= 0 for value in itertools.compress(test[1], live))
        assert points.always(test[0], [fact for fact, _ in facts]) == truth


@quick
@given(indices, indices, indices)
def test_images_agree_with_counting(row, column, guard):
    visited = zip(row[1], column[1], guard[1])
    expected = {r * 7 + c for r, c, g in visited if g >= 0 and 0 <= r < 4 and 0 <= c < 7}
    image = points.Image([row[0], column[0]], [4, 7], [guard[0]])
    unguarded = points.Image([row[0], column[0]], [4, 7])
    assert sorted(image.keys()) == sorted(expected)
    assert image.count() == len(expected)
    assert unguarded.count() == len(unguarded.keys())
    assert image.inside(unguarded)
    assert unguarded.inside(image) == (unguarded.count() == len(expected))
