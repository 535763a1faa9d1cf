"""What lowering derives and refuses, and what targets say. No device is needed."""

import subprocess
import sys

import pytest

import tilewright as tw
from gpu.checks import sampled
from tilewright.space import Context, Mutator, Postproc, ScheduleRule

GENERIC = "opencl:arch=generic"


def tiled(threads=8, scope="shared"):
    sch = tw.Schedule(tw.ops.matmul(m=16, n=threads, k=32))
    i, j, k = sch.get_loops("C")
    sch.bind(i, "blockIdx.x")
    sch.bind(j, "threadIdx.x")
    outer, _ = sch.split(k, [None, 8])
    sch.compute_at(tile := sch.cache_read("C", 0, scope), outer)
    sch.bind(sch.get_loops(tile)[-1], "threadIdx.x")
    return sch, outer


def test_barriers_cover_a_write_then_read_and_the_loops_back_edge():
    sch, outer = tiled()
    assert tw.build(sch, GENERIC).source.count("barrier(") == 2
    sch.annotate(outer, "software_pipeline_stage", [0, 1])
    kernel = tw.build(sch, GENERIC)
    assert kernel.source.count("barrier(") == 1 and kernel.binary.plan.steps[0].shared_bytes == 2 * 8 * 4


def test_threads_cannot_fill_each_others_local_tile():
    with pytest.raises(tw.BuildError, match="must be the same for all its steps"):
        tw.build(tiled(scope="local")[0], GENERIC)


def test_a_shared_tile_cannot_be_filled_from_one_threads_registers():
    sch = tw.Schedule(tw.ops.add((8,)))
    [name] = sch.func.blocks
    sch.bind(loop := sch.get_loops(name)[0], "threadIdx.x")
    sch.compute_at(sch.cache_read(name, 0, "local"), loop)
    sch.cache_read(name, 0, "shared")
    with pytest.raises(tw.BuildError, match="would race"):
        tw.build(sch, GENERIC)


def test_blocks_cannot_wait_for_each_other():
    sch = tw.Schedule(tw.ops.softmax(4, 8))
    *_, producer, last = sch.func.blocks
    row, column = sch.get_loops(last)
    sch.compute_at(producer, row)
    sch.bind(column, "blockIdx.x")
    with pytest.raises(tw.BuildError, match="part of its nest is outside"):
        tw.build(sch, GENERIC)


@pytest.mark.parametrize(
    ("option", "what"), [("threads=4", "8 threads"), ("shared=16", "32 bytes of shared")]
)
def test_a_candidate_past_the_devices_limits_is_rejected_before_it_is_compiled(option, what):
    sch, target = tiled()[0], tw.Target.parse(f"{GENERIC},{option}")
    verify = Postproc.create(target)[-1]
    verify.initialize(Context(sch.func, target))
    assert not verify.apply(sch)
    with pytest.raises(tw.BuildError, match=what):
        tw.build(sch, target)


@pytest.mark.parametrize(
    "target", [GENERIC, f"{GENERIC},threads=32,shared=1024", "cuda-tensorcore:arch=sm_86"]
)
def test_the_rules_keep_within_the_limits_and_their_traces_replay(target):
    funcs = (
        tw.ops.matmul(m=509, n=521, k=503, dtype="float16"),
        tw.ops.softmax(70, 5000),
        tw.ops.transpose((99, 99)),
    )
    for func in funcs:
        for seed in range(4):
            sch = sampled(func, target, seed)
            tw.Trace.from_json(sch.trace.to_json()).apply(again := tw.Schedule(func))
            assert again.func.script() == sch.func.script() and "threadIdx.x" in sch.func.script()


def test_the_postprocs_bind_what_no_rule_took():
    sch = tw.Schedule(tw.ops.matmul(m=100, n=30, k=7))
    for postproc in Postproc.create("opencl"):
        postproc.initialize(Context(sch.func, tw.Target.parse(GENERIC)))
        assert postproc.apply(sch)
    [launch] = tw.build(sch, GENERIC).binary.plan.steps
    assert (launch.grid, launch.block) == ((12, 1, 1), (256, 1, 1))


def test_addresses_are_64_bit_where_they_must_be():
    source = tw.build(tw.ops.add(((1 << 31) + 64,), dtype="int8"), GENERIC).source
    assert "(long)bx" in source and "long" not in tw.build(tw.ops.add((4096,), dtype="int8"), GENERIC).source


def test_no_name_of_the_program_reaches_the_source():
    x = tw.placeholder((4,), name="x */ evil")
    assert (
        "evil"
        not in tw.build(tw.prim_func([x, tw.compute((4,), lambda i: x[i], name="evil")]), GENERIC).source
    )


@pytest.mark.parametrize("kind", ["cuda", "cuda-tensorcore", "opencl", "adreno"])
def test_every_kind_has_its_lists(kind):
    for part in (ScheduleRule, Postproc, Mutator):
        assert part.create(kind) and all(isinstance(made, part) for made in part.create(kind))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("cuda:arch=hopper", "like sm_90"),
        ("cuda:arch=sm_90,l2=cold", "Known: flush, warm"),
        (f"{GENERIC},threads=0", "at least 1"),
    ],
)
def test_bad_options(target, message):
    with pytest.raises(tw.TargetError, match=message):
        tw.Target.parse(target).resolved()


def test_without_a_driver_a_kernel_builds_and_its_call_says_what_to_install(opencl, tmp_path):
    code = f"import tilewright as tw; k = tw.build(tw.ops.add((2,)), '{GENERIC}')"
    code += "; print('built'); k([1, 2], [3, 4])"
    env = {"OCL_ICD_VENDORS": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=env)
    assert done.stdout == "built\n" and "TargetError" in done.stderr and "pocl-opencl-icd" in done.stderr
    with pytest.raises(tw.TargetError, match="no opencl device 99"):
        tw.tune(tw.ops.add((2,)), "opencl:device=99")
