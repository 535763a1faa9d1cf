"""What each loop primitive does, and what it refuses."""

import numpy as np
import pytest

import tilewright as tw
from schedule.cases import assert_right, extents, matmul, padded, refused, relu, rows, stencil


@pytest.fixture
def mm():
    sch = tw.Schedule(func := matmul())
    return func, sch, *sch.get_loops("C")


@pytest.mark.parametrize(
    ("factors", "expected", "guards"),
    [([None, 4], [3, 4], 0), ([5, None], [5, 3], 1), ([2, 2, 3], [2, 2, 3], 0), ([None, 64], [1, 64], 1)],
)
def test_split_guards_only_an_overshoot(mm, factors, expected, guards):
    func, sch, i, _, _ = mm
    assert [sch.get(loop).extent for loop in sch.split(i, factors)] == expected
    assert len(sch.get(sch.get_block("C")).guards) == guards
    assert_right(sch, func)


def test_split_takes_numpy_numbers(mm):
    func, sch, i, j, _ = mm
    sch.split(i, np.array([3, 4]))
    sch.split(j, [None, np.int64(5)], np.True_)
    assert extents(sch, "C") == [3, 4, 4, 5, 28]
    assert_right(sch, func)


@pytest.mark.parametrize(
    ("factors", "advice"),
    [
        ([2, 3], "must cover it"),
        ([None, None], "at most one of them None"),
        ([], "list of 1 to"),
        ([None, 0], "at least 1"),
        ([None, 2.0], "whole number"),
        ([None, 1 << 40], "times over"),
        (4, "must be a list"),
    ],
)
def test_split_refusals(mm, factors, advice):
    refused(mm[1], advice, "split", mm[2], factors)


def test_split_without_a_guard_must_divide(mm):
    refused(mm[1], "need their guard", "split", mm[2], [None, 5], disable_predication=True)


def test_steps_on_unit_and_guarded_loops():
    sch = tw.Schedule(func := matmul(1, 7, 1))
    i, j, k = sch.get_loops("C")
    (i0, i1), (j0, j1), (k0, k1) = sch.split(i, [None, 4]), sch.split(j, [None, 3]), sch.split(k, [2, 2])
    sch.reorder(j0, i0, i1, k0, k1, j1)
    sch.parallel(sch.fuse(j0, i0, i1))
    sch.unroll(k1)
    sch.vectorize(j1)
    assert extents(sch, "C") == [12, 2, 2, 3]
    assert_right(sch, func)


def test_fuse_and_reorder(mm):
    func, sch, i, j, k = mm
    refused(sch, "reorder them first", "fuse", i, k)
    refused(sch, "reorder them first", "fuse", j, i)
    refused(sch, "at least one", "fuse")
    refused(sch, "named twice", "reorder", i, i)
    sch.reorder(k, i)
    assert extents(sch, "C") == [28, 20, 12]
    sch.fuse(k, j)
    assert extents(sch, "C") == [560, 12]
    assert_right(sch, func)


def test_loops_with_a_block_between_them_stay_apart():
    sch = tw.Schedule(stencil())
    i, j = sch.get_loops("C")
    refused(sch, "one nest", "reorder", i, sch.get_loops("B")[0])
    sch.compute_at("B", i)
    refused(sch, "before attaching", "reorder", j, i)
    refused(sch, "only thing inside", "fuse", i, j)


def test_add_unit_loop(mm):
    func, sch, i, _, _ = mm
    sch.add_unit_loop(i)
    sch.add_unit_loop("C")
    assert extents(sch, "C") == [1, 12, 20, 28, 1]
    assert_right(sch, func)


@pytest.mark.parametrize("depth", range(3))
def test_loop_partition(mm, depth):
    func, sch, *loops = mm
    whole = sch.get(loops[depth]).extent
    refused(sch, "leave nothing", "loop_partition", loops[depth], [whole, None])
    parts = sch.loop_partition(loops[depth], [1, None, 4])
    assert [sch.get(part).extent for part in parts] == [1, whole - 5, 4]
    assert len(sch.func.blocks) == 3
    refused(sch, "before decomposing or partitioning", "pad_einsum", "C", [1, 1, 1])
    assert_right(sch, func)


def test_a_partition_may_decide_a_condition():
    sch = tw.Schedule(func := padded())
    sch.loop_partition(sch.get_loops("P")[0], [2, 10, 2])
    assert_right(sch, func)


@pytest.mark.parametrize(
    ("step", "kind"), [("parallel", "parallel"), ("vectorize", "vectorized"), ("unroll", "unroll")]
)
def test_loop_kinds(step, kind):
    sch = tw.Schedule(func := matmul(after=relu))
    getattr(sch, step)(j := sch.get_loops("C")[1])
    assert sch.get(j).kind == kind
    assert_right(sch, func)


def test_a_reduce_loop_cannot_become_parallel_by_any_route(mm):
    _, sch, _, j, k = mm
    error = refused(sch, "rfactor it first", "parallel", k)
    assert "^" in str(error)
    refused(sch, "rfactor it first", "bind", k, "blockIdx.x")
    refused(sch, "rfactor it first", "parallel", sch.fuse(j, k))


def test_parts_of_a_fused_reduction_that_share_elements_stay_inside_it():
    sch = tw.Schedule(func := rows(6, 2))
    outer, inner = sch.split(sch.fuse(*sch.get_loops("S")), [None, 5])
    middle, _ = sch.split(inner, [None, 2])
    refused(sch, "keep it serial and inside", "reorder", middle, outer)
    refused(sch, "keep it serial and inside", "parallel", middle)
    assert_right(sch, func)


def test_bind():
    sch = tw.Schedule(func := rows(4, 32))
    i, k = sch.get_loops("S")
    refused(sch, "threadIdx.x", "bind", i, "threadidx.x")
    sch.bind(i, "blockIdx.x")
    sch.bind(k, "threadIdx.x")
    assert [sch.get(loop).thread for loop in (i, k)] == ["blockIdx.x", "threadIdx.x"]
    refused(sch, "reshape it before", "split", i, [2, 2])
    assert_right(sch, func)


def test_stale_and_foreign_handles(mm):
    func, sch, i, j, _ = mm
    sch.split(i, [3, 4])
    refused(sch, "get_loops again", "unroll", i)
    refused(sch, "another schedule", "unroll", tw.Schedule(func).get_loops("C")[0])
    refused(sch, "expected a loop", "unroll", sch.get_block("C"))
    refused(sch, "expected a block", "compute_inline", j)
    refused(sch, "not the root", "compute_inline", "root")
    refused(sch, "must be text", "get_block", ["C"])
    with pytest.raises(tw.ScheduleError, match="expected a block, a loop or a number"):
        sch.get("C")


def test_a_copy_goes_its_own_way(mm):
    func, sch, i, _, _ = mm
    fork = sch.copy()
    fork.split(i, [3, 4])
    sch.unroll(i)
    assert (extents(sch, "C"), extents(fork, "C")) == ([12, 20, 28], [3, 4, 20, 28])
    assert_right(fork, func)
