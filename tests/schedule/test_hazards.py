"""Faults that users met in other tensor compilers, each as a small input with its right result."""

import mmap

import numpy as np
import pytest

import tilewright as tw
from schedule.cases import assert_right, matmul, refused, relu, rows, run, started_from


def test_nested_imperfect_splits_count_each_value_once():
    sch = tw.Schedule(rows(1, 100))
    sch.split(sch.split(sch.get_loops("S")[1], [None, 48])[1], [None, 32])
    assert run(sch, np.arange(1, 101, dtype="float32")[None]) == 5050


@pytest.mark.parametrize("level", [0, 1])
def test_a_consumer_follows_an_imperfect_split(level):
    a, b = tw.placeholder((1000,), name="a"), tw.placeholder((1000,), name="b")
    c = tw.compute((1000,), lambda i: a[i] + b[i], "c")
    d = tw.compute((1000,), lambda i: c[i] + c[i], "d")
    sch = tw.Schedule(tw.prim_func([a, b, tw.compute((1000,), lambda i: d[i] + a[i], "e")]))
    sch.reverse_compute_at("e", sch.split(sch.get_loops("d")[0], [None, 32])[level])
    x, y = np.arange(2000, dtype="float32").reshape(2, 1000)
    np.testing.assert_array_equal(run(sch, x, y), 3 * x + 2 * y)


def test_chained_copies_stay_inside_their_buffers():
    a = tw.placeholder((48,), name="a")
    b = tw.compute((48,), lambda i: a[i], "b")
    sch = tw.Schedule(tw.prim_func([a, tw.compute((48,), lambda i: b[i], "c")]))
    sch.split(sch.get_loops("b")[0], [None, 10])
    sch.compute_at("b", sch.split(sch.get_loops("c")[0], [None, 32])[0])
    np.testing.assert_array_equal(run(sch, x := np.arange(48, dtype="float32")), x)


def test_a_reduction_in_lanes_or_on_threads():
    sch = tw.Schedule(rows(1, 128))
    refused(sch, "would race", "parallel", k := sch.get_loops("S")[1])
    sch.vectorize(k)
    assert run(sch, np.ones((1, 128), "float32")) == 128


def test_rfactor_counts_a_start_value_once():
    sch = tw.Schedule(started_from("2.0"))
    sch.rfactor(sch.split(sch.get_loops("P")[1], [None, 4])[1], 0)
    assert run(sch, np.ones((2, 8), "float32"), np.ones(2, "float32")).tolist() == [2, 2]


@pytest.mark.parametrize("how", ["vector", "padded vector", "rfactor", "warp"])
def test_idle_lanes_do_not_raise_a_negative_maximum(how):
    sch = tw.Schedule(rows(1024, 11, tw.max))
    k = sch.get_loops("S")[1]
    k = k if how == "vector" else sch.split(k, [None, 32])[1]
    if how == "rfactor":
        sch.rfactor(k, 1)
    sch.bind(k, "threadIdx.x") if how == "warp" else sch.vectorize(k)
    x = -1 - np.random.default_rng(0).random((1024, 11), "float32")
    np.testing.assert_array_equal(run(sch, x), x.max(1))


def test_a_permuted_cache_of_a_sum_starts_from_zero():
    x, k, r = tw.placeholder((8,) * 4), tw.reduce_axis(8), tw.reduce_axis(8)
    first = tw.compute((8,) * 3, lambda a, b, c: tw.sum(x[a, b, c, k], axis=k), "first")
    sch = tw.Schedule(
        func := tw.prim_func([x, tw.compute((8, 8), lambda a, b: tw.sum(first[a, b, r], axis=r))])
    )
    sch.reindex_cache_write("first", 0, "local", lambda a, b, c, k: (c, a, b))
    assert_right(sch, func)


def test_a_transpose_is_not_inlined_into_a_matmul():
    sch = tw.Schedule(func := matmul(6, 10, 14, lambda C: tw.compute((10, 6), lambda i, j: C[j, i], "D")))
    refused(sch, "reverse_compute_at", "reverse_compute_inline", "D")
    sch.reverse_compute_at("D", sch.get_loops("C")[1])
    assert_right(sch, func)


def test_an_epilogue_sees_only_the_finished_sum():
    sch = tw.Schedule(matmul(1, 1, 2, relu))
    _, j, k = sch.get_loops("C")
    refused(sch, "reverse_compute_at on the epilogue", "fuse_reduction_epilogue", "C", "D")
    refused(sch, "unfinished", "reverse_compute_at", "D", k)
    sch.reverse_compute_at("D", j)
    assert run(sch, np.float32([[-1, 2]]), np.ones((2, 1), "float32")) == 1


@pytest.mark.parametrize("depth", range(6))
def test_decompose_reduction_at_each_interleaved_loop(depth):
    sch = tw.Schedule(func := matmul(12, 20, 28))
    (i0, i1), (j0, j1), (k0, k1) = (sch.split(loop, [None, 5]) for loop in sch.get_loops("C"))
    sch.reorder(*(order := (i0, j0, k0, i1, k1, j1)))
    if depth <= 2:
        sch.decompose_reduction("C", order[depth])
    else:
        refused(sch, "choose k_0 or a loop outside", "decompose_reduction", "C", order[depth])
    assert_right(sch, func)


def test_a_billion_steps_are_not_unrolled():
    sch = tw.Schedule(rows(1, 10**9))
    refused(sch, "split the loop", "unroll", sch.get_loops("S")[1])


def test_a_tuned_integer_broadcast_is_exact():
    x = tw.placeholder((4, 3), "int32")
    func = tw.prim_func([x, tw.compute((4, 5, 3), lambda i, j, k: x[i, k])])
    values = np.random.default_rng(0).integers(-(2**31), 2**31, (4, 3), "int32")
    result = tw.tune(func, "llvm", trials=4, seed=0)
    np.testing.assert_array_equal(result.kernel(values), np.broadcast_to(values[:, None], (4, 5, 3)))


@pytest.mark.parametrize(
    "operands", [("ik,k->i", (1009, 1013), (1013,)), ("ik,kj->ij", (509, 509), (509, 509))]
)
def test_prime_sizes(operands):
    a, b = (np.random.default_rng(0).integers(-3, 4, shape).astype("float32") for shape in operands[1:])
    np.testing.assert_array_equal(tw.build(tw.einsum(*operands))(a, b), a @ b)


def test_a_half_dense_layer_of_batch_one():
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-1, 2, shape).astype("float16") for shape in ((1, 512), (512, 1000)))
    kernel = tw.build(tw.ops.matmul(m=1, n=1000, k=512, dtype="float16"))
    np.testing.assert_array_equal(kernel(x, w), x.astype("float32") @ w)


@pytest.mark.parametrize("axis", range(4))
def test_a_sum_over_each_axis(axis):
    x = np.random.default_rng(0).integers(-3, 4, (4, 8, 16, 32)).astype("float32")
    np.testing.assert_array_equal(tw.build(tw.ops.reduce(shape=x.shape, axis=axis))(x), x.sum(axis))


@pytest.mark.parametrize("step", [1, (1 << 26) + 1])
@pytest.mark.parametrize("vector", [False, True])
def test_the_far_end_of_a_tensor_of_over_2_to_the_31_elements(step, vector):
    size = (1 << 31) + (1 << 29)
    x, start = tw.placeholder((size,), "int8"), size - 1 - 36 * step
    sch = tw.Schedule(tw.prim_func([x, tw.compute((37,), lambda i: x[start + i * step], "y")]))
    if vector:
        sch.vectorize(sch.get_loops("y")[0])
    data = np.frombuffer(mmap.mmap(-1, size), "int8")  # only the pages that are touched take memory
    data[start::step] = np.arange(1, 38)
    np.testing.assert_array_equal(tw.build(sch)(data), np.arange(1, 38))


def test_a_loop_that_only_a_guard_ties_to_a_reduction_does_not_restart_it():
    sch = tw.Schedule(rows(2, 3))
    outer, inner = sch.split(sch.get_loops("S")[1], [None, 3])
    sch.fuse(sch.split(outer, [2, 8])[1], inner)
    np.testing.assert_array_equal(run(sch, np.ones((2, 3), "float32")), [3, 3])


def test_a_tile_is_not_judged_by_the_first_step_of_a_loop_that_recomputes_it():
    x, k = tw.placeholder((2,), name="x"), tw.reduce_axis(2)
    a = tw.compute((2,), lambda i: x[i] + 1, "a")
    b = tw.compute((4,), lambda i: a[0] + a[1], "b")
    c = tw.compute(
        (9,), lambda i: tw.sum(tw.where((i + k >= 3) & (i + k < 7), b[i + k - 3], 0.0), axis=k), "c"
    )
    sch = tw.Schedule(func := tw.prim_func([x, c]))
    sch.compute_at("b", outer := sch.get_loops("c")[0])
    sch.compute_at("a", sch.get_loops("b")[1])
    refused(sch, "exact box", "reverse_compute_at", "b", outer)
    assert_right(sch, func)


def test_a_guarded_loop_around_a_reader_is_not_factored():
    x, k = tw.placeholder((4, 6), name="x"), tw.reduce_axis(6)
    total = tw.compute((4,), lambda i: tw.sum(x[i, k], axis=k), "total")
    sch = tw.Schedule(func := tw.prim_func([x, tw.compute((4,), lambda i: total[i] * 2, "twice")]))
    unit = sch.split(sch.get_loops("total")[0], [None, 1])[1]
    sch.reverse_compute_at("twice", unit)
    refused(sch, "before all its partial results", "rfactor", sch.split(unit, [None, 3])[1], 0)
    assert_right(sch, func)


def test_lanes_that_share_an_element_store_only_the_one_that_is_on():
    x = tw.placeholder((5,), "float64", name="x")
    sch = tw.Schedule(func := tw.prim_func([x, tw.compute((5,), lambda i: x[i] + 1, "y")]))
    outer, unit = sch.split(sch.get_loops("y")[0], [None, 1])
    sch.vectorize(sch.fuse(outer, *sch.split(unit, [None, 17])))
    assert_right(sch, func)
