"""Hexagon's search space, and what happens to code that this machine cannot run."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from cross.programs import N1, V66, V68, assert_right, need_emulators, sampled
from support import needs
from tilewright.codegen.llvm.machine import compile_text
from tilewright.runtime import emulation
from tilewright.runtime.device import StrayWrite
from tilewright.runtime.export import export
from tilewright.runtime.runner import Runner
from tilewright.space import Context, Postproc, ScheduleRule
from tilewright.space.default import default_schedule
from tilewright.space.hexagon import VerifyVTCMLimit, WideVectorTiling
from tilewright.target.cpu import host_cpu

FOREIGN = [target for target in (V66, N1) if tw.Target.parse(target).cpu.arch != host_cpu().arch]
# An exported function behind a kernel's entry point, with the least of a C library.
CALLER = """
declare i32 @product(ptr, ptr)
@heap = internal global [65536 x i8] zeroinitializer, align 128
define i32 @posix_memalign(ptr %to, i32 %alignment, i32 %size) {
  store ptr @heap, ptr %to
  ret i32 0
}
define void @free(ptr %block) {
  ret void
}
define i32 @pthread_once(ptr %once, ptr %function) {
  call void %function()
  ret i32 0
}
define i32 @tw_kernel(ptr %args, ptr %scratch, ptr %launch) {
  %both = load [2 x ptr], ptr %args
  %x = extractvalue [2 x ptr] %both, 0
  %y = extractvalue [2 x ptr] %both, 1
  %status = call i32 @product(ptr %x, ptr %y)
  ret i32 %status
}
"""
MAIN = """
#include <stdio.h>
#include "product.h"
int main(void) {
    static int8_t x[64 * 64];
    static int32_t y[64 * 45];
    return !fread(x, sizeof x, 1, stdin) || product(x, y) || !fwrite(y, sizeof y, 1, stdout);
}
"""


def test_hexagon_has_its_own_lists():
    for kind, present in (("hexagon", True), ("llvm", False)):
        assert any(isinstance(rule, WideVectorTiling) for rule in ScheduleRule.create(kind)) == present
        assert any(isinstance(postproc, VerifyVTCMLimit) for postproc in Postproc.create(kind)) == present


def test_loops_that_would_leave_lanes_empty_go_to_the_scalar_unit():
    def vectors(func):
        return "<32 x" in tw.build(func, V66).source

    assert vectors(tw.ops.matmul(3, 64, 3, "int16")) and not vectors(tw.ops.matmul(3, 3, 3, "int16"))
    choices = default_schedule(tw.ops.matmul(3, 12, 3, "int16"), V66).trace.choices
    assert [set(c.options) for name, c in choices.items() if name.endswith(".unit")] == [{"hvx", "scalar"}]


@pytest.mark.parametrize(
    "options, tiled, fits",
    [
        ("vtcm=8", False, True),
        ("vtcm=7", False, False),
        ("vtcm=2,threads=2", True, True),
        ("vtcm=2,threads=3", True, False),
    ],
)
def test_the_vtcm_limit(options, tiled, fits):
    sch = tw.Schedule(func := tw.ops.add((8, 1024), dtype="int8"))
    copy, rows = sch.cache_read("add", 0, "global.vtcm"), sch.get_loops("add")[0]
    sch.cache_read("add", 1, "global")
    if tiled:
        sch.compute_at(copy, rows)
        sch.parallel(rows)
    target, postproc = tw.Target.parse(f"hexagon:{options}").resolved(), VerifyVTCMLimit()
    postproc.initialize(Context(func, target))
    assert postproc.apply(sch) == fits
    if fits:
        assert_right(tw.build(sch, target).binary, func)


@pytest.mark.parametrize(
    "target", ["hexagon:vtcm=0", "llvm:vtcm=8", "hexagon:isa=hvx+hvxfloat", "hexagon:cpu=v9,isa=hvx"]
)
def test_a_bad_option(target):
    with pytest.raises(tw.TargetError, match=r"vtcm|only from hexagonv68|unknown hexagon cpu"):
        tw.Target.parse(target).resolved()


@pytest.mark.parametrize("version", [60, 75])
def test_the_oldest_and_the_newest_hexagon(version):
    func = tw.ops.matmul(2, 40, 8, "int8")
    assert_right(tw.build(func, f"hexagon:cpu=hexagonv{version}").binary, func)


def test_more_than_hexagon_can_address_is_refused():
    with pytest.raises(tw.BuildError, match="32 bits"):
        tw.build(tw.ops.add(1 << 30), V66)


def test_llvm_aborting_is_an_error_and_the_next_build_works():
    cpu = tw.Target.parse(V66).cpu
    text = "define void @f() {\n  call void @llvm.x86.sse2.pause()\n  ret void\n}"
    with pytest.raises(tw.BuildError, match=r"LLVM could not compile.*hexagonv66"):
        compile_text(text, cpu)
    assert tw.build(tw.ops.add(8), V66).binary.code.startswith(b"\x7fELF")


@pytest.mark.parametrize("target", FOREIGN)
def test_calling_and_tuning_say_what_is_missing(target, monkeypatch):
    func, arch = tw.ops.add(8), tw.Target.parse(target).cpu.arch
    with pytest.raises(tw.TargetError, match=f"this CPU .* not {arch}"):
        tw.build(func, target)(np.ones(8, "f"), np.ones(8, "f"))
    monkeypatch.setattr(subprocess, "Popen", None)
    with pytest.raises(tw.TargetError, match=f"this CPU .* not {arch}"):
        tw.tune(func, target, trials=2)


def test_a_missing_emulator_is_named(monkeypatch, tmp_path):
    binary = tw.build(tw.ops.add(8), V66).binary
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(tw.TargetError, match="apt install lld qemu-user"):
        emulation.run(binary, [np.ones(8, "f")] * 2)


@pytest.mark.parametrize("target", [V68, N1])
def test_an_emulating_runner_checks_and_gives_no_time(target):
    need_emulators()
    func = tw.ops.add(40, dtype="int32")
    wrong = tw.build(tw.ops.add(40, "relu", "int32"), target).binary
    with Runner(func, target, timeout_s=300, emulate=True) as runner:
        results = runner.measure([sampled(func, target, 0), wrong]) + runner.retime(
            [sampled(func, target, 1)]
        )
    assert [result.status for result in results] == ["ok", "wrong_result", "ok"]
    assert all(result.latency_s is None and not result.runs for result in results)


@pytest.mark.parametrize("target", [V66, N1])
def test_the_emulator_notices_stray_accesses(target):
    need_emulators()
    x, binary = np.ones(40, "int64"), tw.build(tw.ops.add(40, dtype="int64"), target).binary
    a, b, c = binary.params
    with pytest.raises(emulation.EmulationError, match="Segmentation"):
        emulation.run(replace(binary, params=(replace(a, shape=(39,)), b, c)), [x[1:], x])
    with pytest.raises(StrayWrite, match="outside its outputs"):
        emulation.run(replace(binary, params=(a, b, replace(c, is_output=False))), [x, x, x])


def exported(target, folder):
    """A product with bound weights, as product.o. Returns its kernel, an input and the right output."""
    x, w = (np.random.default_rng(0).integers(-128, 128, (64, n), "int8") for n in (64, 45))
    kernel = tw.build(tw.ops.matmul(64, 45, 64, "int8"), target).bind(B=w)
    export(kernel, "product", folder)
    return kernel, x, x.astype("int32") @ w


def test_an_exported_kernel_runs_on_hexagon(tmp_path):
    need_emulators()
    kernel, x, right = exported(V66, tmp_path)
    (tmp_path / "caller.o").write_bytes(compile_text(CALLER, kernel.target.cpu))
    subprocess.run(["ld.lld", "-r", "caller.o", "product.o", "-o", "both.o"], cwd=tmp_path, check=True)
    binary = replace(
        kernel.binary, params=kernel.params, code=(tmp_path / "both.o").read_bytes(), state_bytes=0
    )
    np.testing.assert_array_equal(emulation.run(binary, [x])[0], right)


def test_an_exported_kernel_runs_on_aarch64(tmp_path):
    needs(shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc"), "qemu and gcc for AArch64")
    _, x, right = exported(f"{N1},threads=2", tmp_path)
    (tmp_path / "main.c").write_text(MAIN)
    command = "aarch64-linux-gnu-gcc -static main.c product.o -pthread -lm -o main"
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    output = subprocess.check_output(
        ["qemu-aarch64", "-cpu", "neoverse-n1", "main"], cwd=tmp_path, input=x.tobytes()
    )
    np.testing.assert_array_equal(np.frombuffer(output, "int32").reshape(right.shape), right)
