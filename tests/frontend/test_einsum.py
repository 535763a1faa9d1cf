import numpy as np
import pytest

import tilewright as tw
from tilewright.ir.cost import flops


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bij,bjk->bik", [(2, 3, 4), (2, 4, 5)]),
        ("ij, jk", [(3, 4), (4, 5)]),
        ("ba", [(3, 4)]),
        ("aB,Bc,cZ", [(3, 4), (4, 5), (5, 2)]),
        ("ii", [(4, 4)]),
        ("iji->ji", [(4, 3, 4)]),
        ("i,j", [(3,), (4,)]),
        (",i->i", [(), (4,)]),
        ("...ij,...jk->...ik", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...,i", [(3, 2, 5), (3,)]),
        ("ij,ij->j", [(1, 4), (3, 4)]),
        ("ai,bi,ci,i,ab->c", [(2, 3), (4, 3), (5, 3), (3,), (2, 4)]),
    ],
)
def test_einsum_agrees_with_numpy(equation, shapes):
    rng = np.random.default_rng(0)
    arrays = [np.asarray(rng.standard_normal(shape), np.float32) for shape in shapes]
    got = tw.reference(tw.einsum(equation, *shapes), *arrays)
    np.testing.assert_allclose(got, np.einsum(equation, *arrays), rtol=1e-4, atol=1e-5, strict=True)


def test_arrays_give_their_types():
    a, b = np.full((2, 300), 255, np.uint8), np.full(300, -128, np.int8)
    got = tw.reference(tw.einsum("ik,k", a, b), a, b)
    np.testing.assert_array_equal(got, a.astype(np.int32) @ b.astype(np.int32), strict=True)


def test_the_cheapest_pair_goes_first():
    assert flops(tw.einsum("ij,jk,k", (100, 100), (100, 100), (100,))) == 4 * 100 * 100


@pytest.mark.parametrize(
    ("equation", "shapes", "message"),
    [
        ("ij,jk", [(2, 3), (4, 5)], "'j' has the extents 3 and 4"),
        ("ii", [(1, 3)], "'i' has the extents"),
        ("ij,jk", [(2, 3)], "2 operand"),
        ("ijk", [(2, 3)], "does not fit"),
        ("ij->k", [(2, 3)], "in no operand"),
        ("ij->ii", [(2, 3)], "repeated"),
        ("i..j", [(2, 3)], "must be letters"),
        ("...i->i", [(2, 3)], "lacks"),
    ],
)
def test_a_bad_equation_is_refused(equation, shapes, message):
    with pytest.raises(tw.ProgramError, match=message):
        tw.einsum(equation, *shapes)
