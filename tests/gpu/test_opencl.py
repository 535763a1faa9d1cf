"""Schedules on a real OpenCL driver."""

import concurrent.futures
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from gpu.checks import OPENCL, assert_operations, assert_right, normal
from support import ROOT, SHARED, needs
from tilewright.runtime import opencl as runtime
from tilewright.runtime.arguments import ArgumentError, KernelIndexError
from tilewright.runtime.bench import Bench
from tilewright.runtime.device import open_device
from tilewright.runtime.export import export

pytestmark = pytest.mark.usefixtures("opencl")
ops = tw.ops


def test_the_peers_traces_are_right_or_refused():
    needs((SHARED / "peer/gpu").is_dir(), "../shared/peer/gpu")
    right = total = 0
    for path in sorted((SHARED / "peer/gpu").glob("*.py")):
        func = tw.parse(path.read_text())
        wanted = tw.reference(func, *(inputs := normal(func)))
        for trace in json.loads(path.with_suffix(".json").read_text())["traces"]:
            total += 1
            try:
                tw.Trace.from_json(trace).apply(sch := tw.Schedule(func))
                kernel = tw.build(sch, "opencl")
            except (tw.ScheduleError, tw.BuildError):
                continue
            np.testing.assert_allclose(kernel(*inputs), wanted, rtol=1e-4, atol=1e-4)
            right += 1
    assert right >= 0.9 * total > 0


def test_oclgrind_finds_no_race_and_no_stray_access():
    needs(shutil.which("oclgrind"), "oclgrind")
    command = [
        "oclgrind",
        "--data-races",
        "--uniform-writes",
        "--build-options",
        "-cl-opt-disable",
        sys.executable,
        "-m",
        "gpu.random_schedules",
        "0",
        "36",
    ]
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=900)
    assert (done.stdout.strip(), done.stderr) == ("oclgrind-simulator []", "")


@pytest.mark.parametrize(
    ("func", "kernels"),
    [
        (ops.dense(m=37, n=53, k=41, activation="gelu"), 1),
        (ops.matmul(m=8, n=8, k=4096), 2),
        (ops.matmul(m=101, n=1, k=103), 1),
        (ops.conv2d(h=9, ci=3, co=8, kernel=3, stride=2, padding=1, layout="nchw"), 1),
        (ops.layer_norm(9, 200, dtype="float16"), 1),
        (ops.reduce((300, 301)), 2),
        (ops.transpose((50, 70)), 1),
        *((ops.reduce((4, 8, 16, 32), axis), 1) for axis in range(4)),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_default_schedules(func, kernels):
    steps = assert_right(func, OPENCL).binary.plan.steps
    assert len(steps) == kernels and np.prod(steps[0].block) >= 16


def test_a_partial_warp_does_not_raise_a_negative_maximum():
    sch = tw.Schedule(ops.reduce((1024, 11), 1, "max"))
    row, column = sch.get_loops(*sch.func.blocks)
    sch.bind(row, "blockIdx.x")
    sch.bind(sch.split(column, [None, 32])[1], "threadIdx.x")
    x = -1 - np.abs(normal(sch.func)[0])
    np.testing.assert_array_equal(tw.build(sch, "opencl")(x), x.max(axis=1))


def test_a_thread_sees_what_another_wrote_to_global_memory():
    sch = tw.Schedule(ops.rms_norm(4, 10))
    total, last = sch.func.blocks
    sch.decompose_reduction(total, row := sch.get_loops(total)[0])
    sch.reverse_compute_at(last, row)
    sch.bind(row, "blockIdx.x")
    sch.bind(sch.get_loops(last)[-1], "threadIdx.x")
    assert "CLK_GLOBAL_MEM_FENCE" in assert_right(sch, "opencl").source


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "uint64", "bool"])
def test_every_operation(dtype):
    assert_operations(dtype, "opencl")


def test_an_index_out_of_range_raises_and_the_next_call_works():
    table, at = tw.placeholder((5, 4), name="table"), tw.placeholder((3,), "int32", name="at")
    kernel = tw.build(tw.prim_func([table, at, tw.compute((3, 4), lambda i, j: table[at[i], j])]), "opencl")
    data = np.arange(20, dtype="float32").reshape(5, 4)
    with pytest.raises(KernelIndexError):
        kernel(data, np.array([0, 1 << 30, 1], "int32"))
    np.testing.assert_array_equal(kernel(data, np.array([4, 0, 1], "int32")), data[[4, 0, 1]])


def test_calls_take_any_array_from_any_thread():
    kernel = pickle.loads(pickle.dumps(tw.build(ops.add((6, 8)), "opencl")))
    a, out = np.arange(48, dtype="float32").reshape(8, 6).T, np.zeros((8, 6), "float32").T
    assert kernel(a, a, out) is None and (out == 2 * a).all()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(
            (got == a + n).all() for n, got in enumerate(pool.map(lambda n: kernel(a, a * 0 + n), range(20)))
        )
    with pytest.raises(ArgumentError, match="must have shape"):
        kernel(a, a.T)


def test_tuning_gives_a_checked_kernel_and_a_trace_that_replays():
    func = ops.matmul(m=24, n=16, k=20)
    result = tw.tune(func, "opencl", trials=3)
    assert [trial.status for trial in result.trials] == ["ok"] * 3 and result.latency_s > 0
    tw.Trace.from_json(result.trace.to_json()).apply(sch := tw.Schedule(func))
    assert assert_right(sch, "opencl").source == result.kernel.source


def test_the_runner_rejects_half_an_output_and_a_stray_write():
    func = ops.add((64,))
    sch = tw.Schedule(func)
    sch.bind(*sch.get_loops(*func.blocks), "blockIdx.x")
    binary, bench = tw.build(sch, "opencl").binary, Bench("opencl", 0)
    bench.prepare(func.script())
    [launch] = binary.plan.steps
    resized = [
        replace(binary, plan=replace(binary.plan, steps=(replace(launch, grid=(n, 1, 1)),))) for n in (32, 65)
    ]
    good, half, stray = bench.measure([binary, *resized], None)
    assert (good.status, half.status, stray.status) == ("ok", "wrong_result", "wrong_result")
    assert "past the end" in stray.error


def test_a_long_timing_window_queues_a_bounded_number_of_launches():
    func = ops.add((6, 8))
    binary, device = tw.build(func, "opencl").binary, open_device(tw.Target.parse("opencl"))
    trial, events, queued = device.stage(binary.params, normal(func)).load(binary), [], []

    def call():
        events[:] = [event for event in events if event.command_execution_status] + [
            trial.program.launch(*trial.launches)
        ]
        queued.append(len(events))
        return events[-1:]

    assert device.driver.time(call, 5 * runtime.MAX_QUEUED, False) > 0
    assert len(queued) == 5 * runtime.MAX_QUEUED and max(queued) <= runtime.MAX_QUEUED


def test_an_exported_source_runs_as_its_heading_says(tmp_path):
    import pyopencl as cl

    func = ops.add((6, 8))
    a, b = normal(func)
    source, constants = export(tw.build(func, "opencl").bind(B=b), "sum", tmp_path).paths
    text, driver = source.read_text(), open_device(tw.Target.parse("opencl")).driver
    [(name, args, *sizes)] = re.findall(
        r"//   (\w+)\((.*)\), global size \((.*)\), local size \((.*)\)", text
    )
    arrays = {"A": a, "B": np.load(constants)["B.data"]}
    flags = cl.mem_flags.COPY_HOST_PTR
    memory = [cl.Buffer(driver.context, flags, hostbuf=arrays.get(arg, a * 0)) for arg in args.split(", ")]
    kernel = cl.Kernel(cl.Program(driver.context, text).build(), name)
    kernel(driver.queue, *(tuple(map(int, size.split(","))) for size in sizes), *memory)
    cl.enqueue_copy(driver.queue, got := np.empty_like(a), memory[-1])
    np.testing.assert_array_equal(got, a + b)
