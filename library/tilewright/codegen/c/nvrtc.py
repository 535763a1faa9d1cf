"""CUDA C to a cubin, through NVRTC. It needs no GPU."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from tilewright.errors import BuildError, TargetError

# A thread that spills more than this runs from memory, and cannot be the winner.
MAX_SPILL_BYTES = 1024
_INSTALL = "building for CUDA needs NVRTC: pip install cuda-bindings nvidia-cuda-nvrtc"


@dataclass(frozen=True)
class Cubin:
    """`registers` and `spill_bytes` are the most that a thread of any of its kernels takes."""

    code: bytes
    registers: int
    spill_bytes: int


def library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError):
        raise TargetError(_INSTALL) from None
    return nvrtc


def compile_cuda(source: str, arch: str) -> Cubin:
    nvrtc = library()
    program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])[1]
    try:
        options = [f"--gpu-architecture={arch}".encode(), b"--std=c++17", b"--ptxas-options=-v"]
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), options)
        nvrtc.nvrtcGetProgramLog(program, raw := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
        log = raw.decode(errors="replace").rstrip("\0\n")
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_INVALID_OPTION:
            known = ", ".join(f"sm_{n}" for n in nvrtc.nvrtcGetSupportedArchs()[1])
            raise TargetError(f"this NVRTC cannot build for {arch}; it knows {known}")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise BuildError(f"NVRTC refused the kernel: {log[:2000]}")
        nvrtc.nvrtcGetCUBIN(program, code := bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    registers, spills = (
        re.findall(form, log) for form in (r"Used (\d+) registers", r"(\d+) bytes spill stores")
    )
    return Cubin(bytes(code), max(map(int, registers), default=0), max(map(int, spills), default=0))
