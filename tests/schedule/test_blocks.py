"""What each primitive on blocks and buffers does, and what it refuses."""

import numpy as np
import pytest

import tilewright as tw
from schedule.cases import (
    assert_right,
    chain,
    extents,
    matmul,
    padded,
    refused,
    relu,
    rows,
    run,
    started_from,
    stencil,
)


def names(handles):
    return [handle.name for handle in handles]


def test_queries():
    sch = tw.Schedule(matmul(after=relu))
    assert names(sch.get_child_blocks("root")) == ["C", "D"]
    assert names(sch.get_child_blocks(sch.get_loops("D")[0])) == ["D"]
    assert names(sch.get_producers("D")) == ["C"] and sch.get_producers("C") == []
    assert names(sch.get_consumers("C")) == ["D"] and sch.get_consumers("D") == []
    assert names(sch.get_output_blocks("root")) == ["D"]
    assert sch.get_loops("root") == [] and sch.get(sch.get_sblock("root")) is sch.func
    refused(sch, "Known: C, D, root", "get_block", "E")
    refused(sch, "only scope is the root", "get_output_blocks", "C")


@pytest.mark.parametrize("value", [3, 0.5, 'a "b"\n', "None", [1, "x"]])
def test_annotations(value):
    sch = tw.Schedule(func := stencil())
    places = [sch.get_block("root"), sch.get_block("B"), sch.get_loops("B")[0]]
    for place in places:
        sch.annotate(place, "hint", value)
        assert sch.get(place).annotations == {"hint": tuple(value) if isinstance(value, list) else value}
    assert_right(sch, func)
    for place in places:
        sch.unannotate(place, "hint")
        assert not sch.get(place).annotations
        refused(sch, "unknown annotation", "unannotate", place, "hint")
    refused(sch, "a number, text or a list", "annotate", "B", "hint", {})
    assert_right(sch, func)


def test_compute_at_makes_the_tile_that_readers_need():
    sch = tw.Schedule(func := stencil())
    outer, _ = sch.split(sch.get_loops("C")[0], [None, 5])
    sch.compute_at("B", outer)
    assert extents(sch, "B") == [4, 7, 6]
    sch.parallel(outer)
    assert_right(sch, func)
    sch.compute_at("B", sch.get_loops("C")[-1], preserve_unit_loops=True)
    assert extents(sch, "B") == [4, 5, 6, 3, 1]
    assert_right(sch, func)


def test_compute_at_refusals():
    sch = tw.Schedule(stencil())
    refused(sch, "stage it with cache_read or cache_write", "compute_at", "C", sch.get_loops("B")[0])
    refused(sch, "another block's loop", "compute_at", "B", sch.get_loops("B")[0])
    refused(sch, "index must be", "compute_at", "B", sch.get_loops("C")[0], index=1)
    copy = sch.cache_read("B", 0, "local")
    refused(sch, "move it there first", "compute_at", copy, sch.get_loops("C")[0])


def test_a_start_value_is_made_before_the_reduce_loops():
    sch = tw.Schedule(func := started_from("B[vi]"))
    copy, (i, k) = sch.cache_read("P", "B", "local"), sch.get_loops("P")
    refused(sch, "outside that loop", "compute_at", copy, k)
    sch.compute_at(copy, i)
    assert_right(sch, func)


def test_a_producer_is_idle_when_its_readers_are():
    sch = tw.Schedule(func := chain())
    _, inner = sch.split(sch.get_loops("C")[0], [None, 2])
    sch.compute_at("B", sch.split(inner, [None, 3])[1])
    assert set(sch.func.blocks["C"].guards) <= set(sch.func.blocks["B"].guards)
    assert_right(sch, func)


def test_a_margin_takes_no_index_from_what_nobody_wrote():
    A, J = tw.placeholder((8,), name="A"), tw.placeholder((8,), "int32", "J")
    T = tw.compute((8,), lambda i: J[i] + 1, "T")
    G = tw.compute((8,), lambda i: A[T[i]], "G")
    C = tw.compute((5,), lambda i: G[i] + 1, "C")
    sch = tw.Schedule(func := tw.prim_func([A, J, tw.compute((5,), lambda i: C[i] * 2, "D")]))
    sch.compute_at("G", i := sch.get_loops("C")[0])
    sch.compute_at("T", i)
    sch.compute_at("C", outer := sch.split(sch.get_loops("D")[0], [None, 4])[0])
    refused(sch, "place G first", "compute_at", "G", outer)
    assert_right(sch, func)


def test_reverse_compute_at():
    sch = tw.Schedule(func := matmul(after=relu))
    i, _, k = sch.get_loops("C")
    refused(sch, "choose a loop outside", "reverse_compute_at", "D", k)
    refused(sch, "nothing that C reads", "reverse_compute_at", "C", sch.get_loops("D")[0])
    sch.reverse_compute_at("D", sch.split(i, [None, 5])[0])
    assert extents(sch, "D") == [3, 5, 20]
    assert_right(sch, func)


def test_a_stencil_cannot_follow_its_producer():
    sch = tw.Schedule(stencil())
    refused(sch, "use compute_at", "reverse_compute_at", "C", sch.get_loops("B")[0])
    refused(sch, "use compute_inline on B", "reverse_compute_inline", "C")


@pytest.mark.parametrize(
    ("step", "gone", "left"), [("compute_inline", "B", "C"), ("reverse_compute_inline", "C", "B")]
)
def test_inlining(step, gone, left):
    sch = tw.Schedule(func := chain())
    getattr(sch, step)(block := sch.get_block(gone))
    assert list(sch.func.blocks) == [left] and not sch.func.intermediates and not sch.has_block(block)
    refused(sch, "a step removed it", "get_loops", block)
    assert_right(sch, func)


@pytest.mark.parametrize("inline", [False, True])
def test_a_reshape_goes_with_its_producer(inline):
    A = tw.placeholder((3, 14))
    B = tw.compute((3, 14), lambda i, j: A[i, j] + 1, "B")
    sch = tw.Schedule(func := tw.prim_func([A, tw.compute((4, 3, 3), lambda c, i, r: B[i, r * 4 + c], "C")]))
    outer, _ = sch.split(sch.get_loops("B")[1], [None, 5])
    sch.reverse_compute_inline("C") if inline else sch.reverse_compute_at("C", outer)
    assert len(sch.func.body) == 1 and extents(sch, "B" if inline else "C") == [3, 3, 5]
    assert_right(sch, func)


def test_inlining_refusals():
    sch = tw.Schedule(matmul(after=relu))
    refused(sch, "attach it with compute_at", "compute_inline", "C")
    refused(sch, "must stay whole", "compute_inline", "D")
    refused(sch, "reverse_compute_at", "reverse_compute_inline", "D")


@pytest.mark.parametrize(("step", "block"), [("compute_inline", "B"), ("reverse_compute_inline", "C")])
def test_inlining_keeps_the_rounding_of_a_half_store(step, block):
    A = tw.placeholder((1,), "float16")
    B = tw.compute((1,), lambda i: A[i] + 1, "B")
    sch = tw.Schedule(tw.prim_func([A, tw.compute((1,), lambda i: B[i] - A[i], "C")]))
    getattr(sch, step)(block)
    assert run(sch, np.array([4096], "float16")) == 0


def test_cache_read():
    sch = tw.Schedule(func := matmul())
    refused(sch, r"it has 0 \(A\), 1 \(B\)", "cache_read", "C", 2, "local")
    refused(sch, "did you mean 'local'", "cache_read", "C", 0, "locale")
    copy = sch.cache_read("C", "B", "local")
    assert [b.name for b in sch.func.blocks["C"].reads] == ["A", "B_local"]
    refused(sch, "does not read A", "cache_read", "C", 0, "local", [copy])
    sch.compute_at(copy, sch.get_loops("C")[1])
    assert extents(sch, copy) == [12, 20, 28]
    assert_right(sch, func)


def test_a_decomposed_reduction_counts_its_reads_as_tvm_does():
    sch = tw.Schedule(func := matmul())
    sch.decompose_reduction("C", sch.get_loops("C")[0])
    refused(sch, "cache_write", "cache_read", "C_update", 0, "global")
    assert sch.cache_read("C_update", 2, "global").name == "B_global"
    sch.transform_layout("C", ("read", 2), lambda k, j: (j, k))
    assert_right(sch, func)


def test_cache_write():
    sch = tw.Schedule(func := matmul())
    refused(sch, r"it has 0 \(C\)", "cache_write", "C", 1, "local")
    copy = sch.cache_write("C", 0, "local")
    assert sch.func.blocks["C"].buffer.name == "C_local" and sch.get(copy).buffer is func.params[-1]
    sch.reverse_compute_at(copy, sch.get_loops("C")[0])
    assert_right(sch, func)


def test_reindex_caches():
    sch = tw.Schedule(func := matmul())
    refused(sch, "drops", "reindex_cache_read", "C", 1, "global", lambda i, j, k: (j,))
    refused(sch, "reduce axis", "reindex_cache_write", "C", 0, "global", lambda i, j, k: (i, j, k))
    packed = sch.reindex_cache_read("C", 1, "global", lambda i, j, k: (j // 8, k, j % 8))
    sch.reindex_cache_write("C", "C", "global", lambda i, j, k: (j, i))
    layouts = [sch.func.storage_of(b.buffer).layout for b in (sch.get(packed), sch.func.blocks["C"])]
    assert [[e.hi + 1 for e in layout.indices] for layout in layouts] == [[3, 28, 8], [20, 12]]
    assert_right(sch, func)


def test_a_conditional_read_is_not_made_eager():
    refused(tw.Schedule(padded()), "use cache_read", "reindex_cache_read", "P", 0, "global", lambda i: i)
    A, J = tw.placeholder((4,), name="A"), tw.placeholder((6,), "int32", "J")
    G = tw.compute((6,), lambda i: tw.if_then_else(J[i] >= 0, A[J[i]], 0), "G")
    sch = tw.Schedule(tw.prim_func([A, J, G]))
    refused(sch, "use cache_read", "reindex_cache_read", "G", "A", "global", lambda i: i)


def test_scope_and_alignment():
    sch = tw.Schedule(func := stencil())
    refused(sch, "must stay whole", "set_scope", "C", 0, "local")
    refused(sch, "from -2 to 1", "storage_align", "B", 0, 2, 8, 1)
    sch.set_scope("B", 0, "shared")
    sch.storage_align("B", 0, 0, 16, 1)
    assert sch.func.storage_of(sch.func.blocks["B"].buffer).scope == "shared"
    assert tw.build(sch).binary.scratch_bytes >= 18 * 17 * 4
    assert_right(sch, func)


def test_layouts_compose():
    sch = tw.Schedule(func := stencil())
    sch.transform_layout("C", ("read", 0), lambda i, j: (i // 4, j, i % 4))
    sch.transform_layout("B", "B", "lambda a, b, c: [b, a, 3 - c]")
    layout = sch.func.storage_of(sch.func.blocks["B"].buffer).layout
    assert [e.hi + 1 for e in layout.indices] == [6, 5, 4]
    assert_right(sch, func)


@pytest.mark.parametrize(
    ("index_map", "advice"),
    [
        (lambda i, j: (i + j,), "two elements to one place"),
        (lambda i, j: (i // 2, j), "two elements to one place"),
        (lambda i, j: (i - 1, j), "negative"),
        (lambda i, j: (i * 10**9, j), "almost empty"),
        (lambda i, j: (i * j, j), "by constants"),
        (lambda i, j: (i // 0, j), "by constants"),
        (lambda i: (i,), "takes 2 indices"),
        ("lambda i, j: (open('x'), j)", "by constants"),
        (None, "by constants"),
    ],
)
def test_bad_layouts(index_map, advice):
    refused(tw.Schedule(stencil()), advice, "transform_layout", "B", ("write", 0), index_map)


@pytest.mark.parametrize(
    "index_map",
    [lambda i, j: (i // 64, j, i % 16, i // 16 % 4), lambda i, j: ((i * 6 + j) // 7, (i * 6 + j) % 7)],
)
def test_a_tiled_layout_is_accepted_at_any_size(index_map):
    sch = tw.Schedule(stencil(10**9))
    sch.transform_layout("B", "B", index_map)
    assert sch.func.storage_of(sch.func.blocks["B"].buffer).layout


def test_a_parameter_keeps_its_layout():
    refused(tw.Schedule(stencil()), "cache_read", "transform_layout", "B", ("read", 0), lambda i, j: (j, i))


def test_decompose_reduction():
    sch = tw.Schedule(func := matmul(after=relu))
    refused(sch, "no reduction", "decompose_reduction", "D", sch.get_loops("D")[0])
    refused(sch, "not a loop around C", "decompose_reduction", "C", sch.get_loops("D")[0])
    init = sch.decompose_reduction("C", j := sch.get_loops("C")[1])
    assert list(sch.func.blocks) == ["C_init", "C", "D"] and extents(sch, init) == [12, 20]
    refused(sch, "no start value", "decompose_reduction", "C", j)
    assert_right(sch, func)


def test_decompose_padding():
    sch = tw.Schedule(func := padded())
    fill = sch.decompose_padding("P", sch.get_loops("P")[0])
    assert sch.get(fill).definition.value.value == 7 and len(sch.func.blocks["P"].guards) == 2
    assert_right(sch, func)
    sch = tw.Schedule(stencil())
    refused(sch, "if_then_else", "decompose_padding", "B", sch.get_loops("B")[0])


@pytest.mark.parametrize(("part", "axis", "shape"), [(0, 0, (5, 3)), (1, -1, (3, 8))])
def test_rfactor_of_a_guarded_loop_and_again(part, axis, shape):
    sch = tw.Schedule(func := rows(3, 37, tw.max))
    i, k = sch.get_loops("S")
    loops = sch.split(k, [None, 8])
    refused(sch, "not a reduce loop", "rfactor", i, 0)
    refused(sch, "from -2 to 1", "rfactor", loops[part], 2)
    partial = sch.rfactor(loops[part], axis)
    assert sch.get(partial).buffer.shape == shape
    sch.parallel(loops[part])
    sch.rfactor(sch.split(loops[1 - part], [None, 2])[1], 0)
    assert_right(sch, func)


def test_rfactor_of_the_only_reduce_loop():
    sch = tw.Schedule(func := rows(3, 5))
    i, k = sch.get_loops("S")
    sch.decompose_reduction(sch.rfactor(k, 0), i)
    assert_right(sch, func)


def test_pad_einsum():
    sch = tw.Schedule(func := matmul(5, 7, 9, relu))
    refused(sch, "sum of products", "pad_einsum", "D", [4, 4])
    refused(sch, "each of 3 axes", "pad_einsum", "C", [4, 4])
    sch.pad_einsum("C", [4, 8, 4])
    assert extents(sch, "C") == [8, 8, 12] and list(sch.func.blocks) == ["A_pad", "B_pad", "C", "C_pad", "D"]
    assert_right(sch, func)


def test_tensorize():
    sch = tw.Schedule(func := matmul(2, 16, 8, a="uint8", b="int8", c="int32"))
    _, j, k = sch.get_loops("C")
    outer, inner = sch.split(k, [None, 4])
    sch.reorder(outer, j, inner)
    refused(sch, r"exactly the loops \(spatial 16, reduce 4\)", "tensorize", outer, "dot_16x4_vnni")
    refused(sch, "int8 by int8", "tensorize", inner, "dot4_i8i8")
    refused(sch, "unknown intrinsic", "tensorize", j, "dot")
    sch.tensorize(j, "dot_16x4_vnni")
    assert sch.get(j).annotations == {"tensorize": "dot_16x4_vnni"}
    assert_right(sch, func)
