"""Each target's code uses its vectors, and nothing beyond its instruction set."""

import platform
import re
import shutil
import subprocess

import pytest

import tilewright as tw
from cross.programs import ARM, N1, PROGRAMS, V66, V68, listing
from support import needs


def built(name, target):
    return listing(tw.build(PROGRAMS[name]() if isinstance(name, str) else name, target).binary)


@pytest.mark.parametrize(
    "target, name, instruction",
    [
        (V66, "add_i8", r"v\d+\.b = vadd\("),
        (V66, "pool_u8", r"v\d+\.ub = vmax\("),
        (V66, "matmul_i8", r"\.w \+= vrmpy\(v\d+\.b,v\d+\.b\)"),
        (V66, "matmul_u8", r"\.uw \+= vrmpy\(v\d+\.ub,v\d+\.ub\)"),
        (V66, "matmul_u8i8", r"\.w \+= vrmpy\(v\d+\.ub,v\d+\.b\)"),
        (V68, "matmul", r"qf32 = vmpy\("),
        (ARM, "matmul", r"fmla\tv\d+\.4s, v\d+\.4s, v\d+\.s\["),
        (ARM, "softmax", r"fmla\tv\d+\.4s"),
        (N1, "matmul_i8", r"sdot\tv\d+\.4s"),
        (N1, "matmul_u8", r"udot\tv\d+\.4s"),
    ],
)
def test_vector_instructions(target, name, instruction):
    assert re.search(instruction, built(name, target))


def test_an_hvx_vector_is_128_bytes():
    text = built(tw.ops.add(128, dtype="int8"), V66)
    assert text.count("vadd(") == 1 and len(re.findall(r"vmemu?\(", text)) == 3


@pytest.mark.parametrize("target, func", [(V66, "matmul"), (V68, "matmul_f16"), (V68, "library")])
def test_floats_that_hvx_lacks_are_scalar(target, func):
    text = built(func, target)
    assert re.search(r"sf(add|mpy)\(", text) and not re.search(r"\bv\d+", text)


def test_plain_neon_has_no_dot_products():
    assert "dot\t" not in built("matmul_i8", ARM)


@pytest.mark.parametrize("shape", [(127, 131, 129), (256, 256, 256)])
def test_the_neon_matmul_keeps_its_tile_in_registers(shape):
    text = built(tw.ops.matmul(*shape), N1)
    loops = re.findall(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\1\n", text, re.MULTILINE | re.DOTALL)
    bodies = [body for _, body in loops if "fmla" in body]
    assert max(body.count("fmla") for body in bodies) >= 20
    assert not any(re.search(r"\[sp|mov\tv", body) for body in bodies)


@pytest.mark.parametrize(
    "cpu, extensions, wider",
    [("x86-64", "", "haswell"), ("haswell", "+avx2+fma+f16c+bmi+bmi2+popcnt", "sapphirerapids")],
)
def test_x86_code_stays_within_its_set(cpu, extensions, wider, tmp_path):
    if platform.machine() != "x86_64":
        pytest.skip("it takes an assembler for x86-64")
    needs(shutil.which("as"), "GNU as")

    def assembled(name, cpu):
        command = ["as", f"-march=generic64{extensions}", "-o", tmp_path / "kernel.o"]
        text = built(name, f"llvm:cpu={cpu}")
        return subprocess.run(command, input=text, capture_output=True, text=True, check=False)

    for name in PROGRAMS:
        assert (done := assembled(name, cpu)).returncode == 0, (name, done.stderr[:500])
    assert "not supported" in assembled("matmul", wider).stderr
