"""CUDA C: compiled to cubins by NVRTC, and executed on the CPU behind a stand-in for pycuda."""

import ctypes
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from gpu.checks import assert_operations, assert_right, normal, sampled
from support import ROOT
from tilewright.codegen import compile_program
from tilewright.runtime.arguments import ArgumentError, aligned_empty
from tilewright.runtime.bench import Bench
from tilewright.runtime.devices import accelerators
from tilewright.target import gpu

ops = tw.ops


@pytest.mark.parametrize("target", ["cuda:arch=sm_75", "cuda-tensorcore:arch=sm_90"])
def test_sampled_candidates_compile_to_cubins(compiler, target):
    conv = ops.conv2d(h=28, ci=64, co=64, kernel=3, padding=1, dtype="float16")
    for seed, func in enumerate(
        [ops.matmul(m=1024, n=1024, k=1024, dtype="bfloat16"), conv, ops.softmax(512, 1000)]
    ):
        [unit] = compile_program(sampled(func, target, seed).func, tw.Target.parse(target)).plan.units
        assert unit.code.startswith(b"\x7fELF") and 8 <= unit.registers <= 255
        assert ("mma.sync" in unit.source) == ("tensorcore" in target and seed < 2)


@pytest.mark.parametrize(
    ("func", "uses"),
    [
        (ops.dense(m=70, n=52, k=100, activation="relu"), "tw_copy16("),
        (ops.softmax(5, 1000), "__shfl_xor_sync"),
        (ops.reduce((24, 96), 1, "max", "int8"), "__shfl_xor_sync"),
        (ops.dense(m=1, n=1000, k=512, dtype="float16"), "tw_vector"),
        (ops.matmul(m=64, n=64, k=128, dtype="float16"), "tw_ldmatrix2_trans(&"),
        (ops.matmul(m=40, n=64, k=80, dtype="bfloat16", transpose_a=True), "tw_ldmatrix4_trans(&"),
        (ops.dense(m=48, n=32, k=256, dtype="int8", activation="relu"), "tw_ldmatrix2(&"),
        (ops.dense(m=19, n=37, k=45, dtype="float16", activation="gelu"), "tw_mma_f16("),
        (ops.conv2d(h=9, ci=16, co=24, kernel=3, padding=1, dtype="float16"), "tw_mma_f16("),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_default_schedules(cuda, func, uses):
    assert uses in assert_right(func, "cuda-tensorcore").source


def test_a_tensorized_trace_means_the_same_without_tensor_cores(opencl):
    sch = sampled(ops.matmul(m=20, n=16, k=24, dtype="float16"), "cuda-tensorcore:arch=sm_90")
    assert "mma_m16n8k16_f16" in "".join(sch.trace.as_python())
    assert_right(sch, "opencl")


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "int32"])
def test_every_operation(cuda, dtype):
    assert_operations(dtype, "cuda")


@pytest.mark.parametrize("missing", ["__syncthreads();", "tw_wait<0>();"])
def test_the_stand_in_notices_a_missing_wait(cuda, missing):
    func = ops.matmul(m=32, n=32, k=64)
    binary = compile_program(sampled(func, "cuda", s0_stages=2, s0_split_k=1).func, tw.Target.parse("cuda"))
    assert missing in binary.source
    cuda.sources[binary.code] = binary.source.replace(missing, "")
    assert not np.allclose(
        tw.Kernel(binary)(*(inputs := normal(func))), tw.reference(func, *inputs), atol=1e-3
    )


@pytest.mark.parametrize(("l2", "launches"), [("warm", 21 + 2), ("flush", 21)])
def test_timing_keeps_data_on_the_device(cuda, l2, launches):
    func, bench = ops.add((64,)), Bench(f"cuda:l2={l2}", 0)
    binary = compile_program(sampled(func, "cuda").func, tw.Target.parse("cuda"))
    bench.prepare(func.script())
    trial, _ = bench._check(binary)
    cuda.log.clear()
    assert trial.time(21) > 0
    assert (cuda.log.count("launch"), cuda.log.count("flush")) == (launches, 21 if l2 == "flush" else 2)
    assert set(cuda.log) == {"launch", "flush"}
    cuda.libraries.clear()
    cuda.module_from_buffer = lambda code: 1 / 0
    [result] = bench.measure([binary], None)
    assert result.status == "runtime_error" and bench.spent  # so that its process is replaced


def test_a_candidate_that_spills_badly_is_never_launched(cuda):
    sch = tw.Schedule(func := ops.matmul(m=128, n=1024, k=4))
    i, j, k = sch.get_loops("C")
    sch.reorder(j, k, i)
    sch.bind(j, "threadIdx.x")
    sch.unroll(i)
    binary = compile_program(sch.func, tw.Target.parse("cuda"))
    [unit] = binary.plan.units
    assert unit.registers <= 64
    (bench := Bench("cuda", 0)).prepare(func.script())
    [result] = bench.measure(
        [replace(binary, plan=replace(binary.plan, units=(replace(unit, spill_bytes=4096),)))], None
    )
    assert "spills 4096 bytes" in result.error and "launch" not in cuda.log


class OnDevice:
    """A NumPy array that says that it is on the GPU."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        return self.array.__dlpack__()


def test_gpu_tensors_are_used_where_they_are(cuda):
    kernel, (a, out) = tw.build(ops.add((4, 4)), "cuda"), (aligned_empty((4, 4), "float32") for _ in range(2))
    a[...] = np.arange(16).reshape(4, 4)
    kernel(OnDevice(a), OnDevice(a), OnDevice(out))
    assert (out == 2 * a).all() and cuda.log == ["launch"]
    assert (kernel(OnDevice(a), a.T) == a + a.T).all()
    bad = {"dense": a.T, "shape": a[:2], "not int32": a.view("int32"), "overlaps": out}
    for message, array in bad.items():
        with pytest.raises(ArgumentError, match=message):
            kernel(OnDevice(array), OnDevice(a), OnDevice(out))


def test_devices_are_listed_and_code_for_another_generation_is_refused(cuda):
    [device] = accelerators("cuda-tensorcore")
    assert "device=0" in str(device.local) and "arch=sm_90" in str(device.resolved)
    with pytest.raises(tw.TargetError, match="build for sm_90"):
        tw.build(ops.add((2,)), "cuda:arch=sm_80")([1, 2], [3, 4])


def test_without_a_gpu_a_kernel_builds_and_its_call_says_what_is_missing(compiler, monkeypatch):
    def absent(name, *args, **options):
        raise OSError(name)

    tw.build(ops.add((2,)), "cuda:arch=sm_90")
    monkeypatch.setattr(gpu, "_cuda_devices", gpu._cuda_devices.__wrapped__)
    monkeypatch.setattr(ctypes, "CDLL", absent)
    with pytest.raises(tw.TargetError, match="install NVIDIA's driver"):
        tw.build(ops.add((2,)), "cuda:arch=sm_90")([1, 2], [3, 4])
    with pytest.raises(tw.TargetError, match="arch=sm_90"):
        tw.build(ops.add((2,)), "cuda")


def test_the_script_for_a_gpu_box_compiles_its_checks(compiler):
    command = [sys.executable, ROOT / "benchmarks/nvidia.py", "--compile-only", "sm_90", "--samples", "0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "FAILED" not in done.stdout and done.stdout.count("compiled") > 10
