"""Decisions, instructions, traces and their limits."""

import json
import pickle

import numpy as np
import pytest

import tilewright as tw
from schedule.cases import assert_right, chain, extents, matmul, refused, rows, run, stencil
from tilewright.ir.key import workload_key
from tilewright.schedule import Instruction, InstructionKind, primitive
from tilewright.schedule.trace import MAX_INSTRUCTIONS, MAX_VALUES

PURE = "SampleCategorical SamplePerfectTile SampleComputeLocation GetSBlock GetLoops GetChildBlocks GetProducers GetConsumers GetOutputBlocks"  # noqa: E501
IMPURE = """Split Fuse Reorder LoopPartition AddUnitLoop Parallel Vectorize Unroll Bind CacheRead CacheWrite
ReindexCacheRead ReindexCacheWrite ComputeAt ReverseComputeAt ComputeInline ReverseComputeInline RFactor
DecomposeReduction StorageAlign SetScope Tensorize Annotate Unannotate TransformLayout DecomposePadding
PadEinsum EnterPostproc"""
REFUSED = """SamplePartitionedTile Merge ReorderBlockIterVar CacheInplace CacheIndex ReIndex ReadAt WriteAt
FuseReductionEpilogue UnsafeSetDType Blockize TransformBlockLayout RollingBuffer UnsafeHideBufferAccess
AnnotateBufferAccess"""


def kinds(trace):
    return [step.kind.name for step in trace.instructions]


def tiled(func, **options):
    sch = tw.Schedule(func, **options)
    i, j, _ = sch.get_loops("C")
    sch.split(i, sch.sample_perfect_tile(i, 2))
    sch.get_consumers("C")
    sch.enter_postproc()
    sch.split(j, [None, sch.sample_categorical([2, 3, 8], [0.5, 0.2, 0.3])])
    return sch


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(InstructionKind, "registry", dict(InstructionKind.registry))


def test_the_registry_has_tvms_kinds():
    assert (len(PURE.split() + IMPURE.split()), len(REFUSED.split())) == (37, 15)
    assert all(InstructionKind.get(name).is_pure for name in PURE.split())
    assert not any(InstructionKind.get(name).is_pure for name in IMPURE.split())
    with pytest.raises(ValueError, match="did you mean 'Split'"):
        InstructionKind.get("Splat")


@pytest.mark.parametrize("name", REFUSED.split())
def test_kinds_that_are_refused_by_name(name):
    advice = f"{name} .* is not supported; use "
    refused(tw.Schedule(chain()), advice, InstructionKind.get(name).method, "B", factor=2)
    with pytest.raises(tw.ScheduleError, match=advice):
        tw.Trace.from_json([[[name, [], [1], []]], []])


def test_instructions_print_as_calls():
    sch = tw.Schedule(matmul())
    sch.split(sch.get_loops("C")[0], [None, 4])
    assert list(map(str, sch.trace.instructions)) == [
        '_ = sch.get_block(name="C", func_name="main")',
        "_, _, _ = sch.get_loops(block=_)",
        "_, _ = sch.split(loop=_, factors=[None, 4], preserve_unit_iters=True, disable_predication=False)",
    ]
    step = sch.trace.instructions[-1]
    assert (step.kind.name, step.inputs[1:], step.attrs) == ("Split", (None, 4), (True, False))
    assert str(Instruction(InstructionKind.get("Unroll"), step.outputs[:1])) == "sch.unroll(loop=_)"


def test_a_registered_kind_is_one_instruction(registry):
    @primitive("Strips", inputs="loop", attrs="factors")
    def strips(sch, loop, factors):
        outer, inner = sch.split(loop, [None, factors])
        sch.vectorize(inner)
        return [outer]

    sch = tw.Schedule(func := stencil())
    (outer,) = sch.strips(sch.get_loops("C")[0], 4)
    sch.parallel(outer)
    assert sch.trace.to_json()[0][2] == ["Strips", ["l1"], [4], ["l3"]]
    assert_right(sch, func)
    with pytest.raises(ValueError, match="exists already"):
        InstructionKind.register("Strips", strips)
    with pytest.raises(ValueError, match="among its inputs or attrs"):
        InstructionKind.register("Other", tiled_by)


def tiled_by(sch, loop, decision=None):
    return sch.split(loop, [None, sch.sample_categorical([2, 4], [1, 1], decision=decision)])


def test_a_registered_kind_is_all_or_nothing_and_draws_only_what_it_records(registry):
    @primitive("Careless", inputs="loop")
    def careless(sch, loop):
        sch.unroll(loop)
        tiled_by(sch, loop)

    InstructionKind.register("TiledBy", tiled_by, inputs=("loop",))
    sch = tw.Schedule(func := stencil(), decisions={})
    refused(sch, "would not replay", "careless", i := sch.get_loops("C")[0])
    sch.tiled_by(i)
    assert list(sch.trace.named_decisions()) == ["TiledBy#0"]
    assert_right(sch, func)


def test_samplers_are_seeded_and_stay_in_range():
    seen = set()
    for seed in range(40):
        sch = tw.Schedule(rows(720, 2), seed)
        factors = sch.sample_perfect_tile(sch.get_loops("S")[0], 3, max_innermost_factor=8)
        assert np.prod(factors) == 720 and factors[-1] <= 8
        assert sch.sample_categorical([5, 6, 7], [0, 1, 0]) == 6
        seen.add(tuple(factors))
    assert len(seen) > 20
    assert tiled(matmul(), seed=3).trace.to_json() == tiled(matmul(), seed=3).trace.to_json()
    refused(sch, "a weight for each", "sample_categorical", [1, 2], ["a", "b"])
    refused(sch, "from 0 to 1", "sample_categorical", [1, 2], [1, 1], decision=2)
    refused(sch, "needs 2 factors", "sample_perfect_tile", sch.get_loops("S")[0], 2, decision=[720])


@pytest.mark.parametrize(("decision", "loops"), [(-2, None), (-1, [18, 6]), (0, [16, 3, 6]), (1, [16, 6, 3])])
def test_compute_locations(decision, loops):
    sch = tw.Schedule(func := stencil())
    sch.compute_at("B", sch.sample_compute_location("B", decision))
    assert (extents(sch, "B") if sch.has_block("B") else None) == loops
    assert_right(sch, func)


def test_named_choices():
    def chosen(**options):
        sch = tw.Schedule(chain(), **options)
        return sch.choose("tile", [(2, 4), (8, 16)], [1, 3]), sch

    assert chosen(greedy=True)[0] == (8, 16)
    value, sch = chosen(decisions={"tile": [3, 4]})
    assert value == (2, 4) and sch.trace.named_decisions() == {"tile": (2, 4)}
    assert sch.trace.choices["tile"].options == ((2, 4), (8, 16))
    assert sch.trace.with_choice("tile", (8, 16)).named_decisions() == {"tile": (8, 16)}
    refused(sch, "None cannot be an option", "choose", "other", [None, 1])
    with pytest.raises(tw.ScheduleError, match="did you mean 'tile'"):
        sch.trace.with_choice("tiles", 1)
    assert_right(sch, chain())


def test_with_decision_simplified_and_the_marker():
    trace = tiled(func := matmul(), seed=0).trace
    tile, factor = trace.samplers().values()
    changed = trace.with_decision(tile, [2, 6]).with_decision(factor, 2)
    assert changed.get_decision(tile) == [2, 6] and trace.decisions != changed.decisions
    sch = changed.apply(tw.Schedule(func))
    assert extents(sch, "C") == [2, 6, 3, 8, 28]
    assert_right(sch, func)
    assert extents(changed.apply(tw.Schedule(func), remove_postproc=True), "C") == [2, 6, 20, 28]
    early = ["GetSBlock", "GetLoops", "SamplePerfectTile", "Split"]
    assert kinds(trace.simplified(remove_postproc=True)) == early
    assert kinds(trace.simplified()) == [*early, "EnterPostproc", "SampleCategorical", "Split"]
    with pytest.raises(tw.ScheduleError, match="not a sampling instruction"):
        trace.with_decision(trace.instructions[0], 1)
    provided = trace.apply(tw.Schedule(func), decision_provider=lambda step, *_: changed.decisions[step])
    assert extents(provided, "C") == [2, 6, 3, 8, 28]


def test_a_trace_prints_as_a_function_pickles_and_pops():
    sch, scope = tiled(func := matmul(), seed=1), {}
    exec(str(sch.trace), scope)
    scope["apply_trace"](again := tw.Schedule(func))
    assert workload_key(again.func) == workload_key(sch.func)
    trace = pickle.loads(pickle.dumps(tw.Trace.from_json(sch.trace.to_json())))
    assert workload_key(trace.apply(tw.Schedule(func)).func) == workload_key(sch.func)
    assert [trace.pop().kind.name for _ in range(2)] == ["Split", "SampleCategorical"]
    assert len(trace.decisions) == 1 and tw.Trace().pop() is None


def test_a_stale_decision_is_repaired_visibly():
    trace = tiled(matmul(), decisions={"SamplePerfectTile#0": [3, 4]}).trace
    with pytest.warns(UserWarning, match=r"\(3, 4\).*does not fit; using \(2, 5\)"):
        sch = trace.apply(tw.Schedule(func := matmul(m=10)))
    assert_right(sch, func)


def test_a_trace_for_another_computation_leaves_the_schedule_as_it_was():
    trace, sch = tiled(matmul()).trace, tw.Schedule(func := stencil())
    with pytest.raises(tw.ScheduleError, match="another computation"):
        trace.apply(sch)
    assert sch.func is func and not sch.trace.instructions


def test_renamed():
    sch = tw.Schedule(rows(8, 8))
    sch.split(sch.get_loops("S")[0], [2, 4])
    assert extents(sch.trace.renamed({"S": "B"}).apply(tw.Schedule(chain())), "B") == [2, 4, 6]


def test_an_index_map_in_a_trace_is_never_executed():
    steps = [["GetSBlock", [], ["B", "main"], ["b0"]]]
    steps += [["TransformLayout", ["b0", '"lambda i, j=1 // 0: (j, i)"'], ["B", None, 0], []]]
    sch = tw.Trace.from_json([steps, []]).apply(tw.Schedule(func := chain()))
    assert "index_map=lambda i0, i1: (i1, i0)," in sch.trace.as_python()
    assert_right(sch, func)


def test_tvms_form_of_a_layout_rewrite():
    def node(kind, data):
        return {"type": kind, "data": data}

    nodes = [node("ir.Var", {}), node("ir.Var", {}), node("int", 4), node("ir.IntImm", {"value": 2})]
    nodes += [node(f"prim.{name}", {"a": 0, "b": 3}) for name in ("FloorDiv", "FloorMod")]
    nodes += [node("ffi.Array", [0, 1]), node("ffi.Array", [4, 1, 5])]
    nodes += [node("tirx.IndexMap", {"initial_indices": 6, "final_indices": 7})]
    graph = json.dumps({"root_index": 8, "nodes": nodes})
    steps = [
        ["GetSBlock", [], ["C", "main"], ["b0"]],
        ["TransformLayout", ["b0", graph], [0, 0, None, 0], []],
    ]
    sch = tw.Trace.from_json([steps, []]).apply(tw.Schedule(func := stencil()))
    layout = sch.func.storage_of(sch.func.blocks["B"].buffer).layout
    assert [e.hi + 1 for e in layout.indices] == [5, 6, 4]
    assert_right(sch, func)


def test_each_function_of_a_module_has_its_own_steps():
    module = tw.IRModule({"main": matmul(), "other": stencil()})
    sch = tw.Schedule(module)
    sch.split(sch.get_loops(sch.get_block("C", "other"))[0], [4, 4])
    sch.parallel(i := sch.get_loops("C")[0])
    refused(sch, "no longer in", "compute_at", sch.get_block("B", "other"), i)
    refused(sch, "unknown function", "get_block", "C", "another")
    sch.work_on("other")
    sch.compute_inline("B")
    assert extents(sch, "C") == [4, 4, 6] and sch.get(i).kind == "parallel"
    replayed = tw.Trace.from_json(sch.trace.to_json()).apply(tw.Schedule(module))
    assert replayed.mod.script() == sch.mod.script() != module.script()


def test_what_a_call_reads_stays_whole():
    module = tw.parse("""
@I.ir_module
class Module:
    @T.prim_func
    def twice(X: T.Buffer((4, 6), "float32"), Y: T.Buffer((4, 6), "float32")):
        for i, j in T.grid(4, 6):
            Y[i, j] = X[i, j] * 2

    @T.prim_func
    def main(A: T.Buffer((4, 6), "float32"), C: T.Buffer((4,), "float32"), D: T.Buffer((4, 6), "float32")):
        B = T.alloc_buffer((4, 6))
        for i, j in T.grid(4, 6):
            B[i, j] = A[i, j] + 1
        for i in range(4):
            C[i] = B[i, 0]
        Module.twice(B, D)
""")
    sch = tw.Schedule(module)
    refused(sch, "argument of a call", "compute_at", "B", sch.get_loops("C")[0])
    sch.reverse_compute_at("C", sch.get_loops("B")[0])
    sch.cache_write("B", 0, "local")
    a = np.arange(24, dtype="float32").reshape(4, 6)
    np.testing.assert_array_equal(run(sch, a), (a + 1) * 2)


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("[[], []]", "what json.loads gives"),
        ([[["ANNOTATE", [], [], []]], []], "did you mean 'Annotate'"),
        ([[["Split"]], []], "instruction 0 is not"),
        ([[["Unroll", ["l9"], [], []]], []], "no earlier instruction"),
        ([[["Unroll", [], [], []]], []], "takes inputs"),
        ([[["GetSBlock", [], [], ["b0"]]], []], "takes inputs"),
        ([[["GetSBlock", [], [7], ["b0"]]], []], "must be text"),
        ([[["Unroll", [3], [], []]], []], "expected a loop"),
        ([[["Unroll", ["{}"], [], []]], []], "no index map"),
        ([[["EnterPostproc", [], [], []]], [[0, 1]]], "sampling instruction"),
        ([[["Annotate", [{}], [], []]], []], "only lists, numbers and text"),
        ([[["EnterPostproc"]] * (MAX_INSTRUCTIONS + 1), []], "at most 100000 instructions"),
        ([[["Fuse", [0] * MAX_VALUES, [], []]], []], "at most 500000 values"),
        (nested(10_000), "nest at most"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_json(data, cause):
    with pytest.raises(tw.ScheduleError, match=cause):
        tw.Trace.from_json(data).apply(tw.Schedule(chain()))


def test_limits_on_loops_and_blocks():
    sch = tw.Schedule(rows(10_000, 2))
    i, k = sch.get_loops("S")
    refused(sch, "at most 128 deep", "split", k, [2] + [1] * 127)
    refused(sch, "list of 1 to 4096", "loop_partition", i, [1] * 5000)
    refused(sch, "nests too deeply", "annotate", i, "hint", nested(10_000))


def test_indices_cannot_grow_without_bound():
    sch = tw.Schedule(rows(30, 2))
    loop = sch.get_loops("S")[0]
    with pytest.raises(tw.ScheduleError, match="over 512 terms"):
        for factor in (7, 5, 3) * 10:
            outer, inner = sch.split(loop, [None, factor])
            sch.reorder(inner, outer)
            loop = sch.fuse(inner, outer)


def test_inlining_stops_at_a_depth_that_still_compiles():
    x = y = tw.placeholder((2,))
    for n in range(12):
        y = tw.compute((2,), lambda i: sum([1] * 20, y[i]), f"s{n}")  # noqa: B023
    sch = tw.Schedule(func := tw.prim_func([x, y]))
    for n in range(8):
        sch.compute_inline(f"s{n}")
    refused(sch, "over 200 deep", "compute_inline", "s8")
    assert_right(sch, func)
