"""Running another CPU's code under qemu-user, for its results alone: an emulator's time says nothing.

The kernel is linked with a small freestanding program. That maps a file which holds every buffer, with
pages that fault between them, and asks this process for the functions of libm and compiler-rt.
"""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
import math
import operator
import re
import shutil
import signal
import struct
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.codegen.binary import Binary, Param
from tilewright.codegen.llvm import guest
from tilewright.codegen.llvm.machine import compile_text
from tilewright.errors import TargetError, TilewrightError
from tilewright.ir.dtypes import numpy_dtype
from tilewright.runtime.arguments import ArgumentError, Array, as_array
from tilewright.runtime.bench import Bench
from tilewright.runtime.cpu import raise_status
from tilewright.runtime.device import NAN_BYTE, StrayWrite
from tilewright.runtime.measurement import Measurement
from tilewright.target import Target
from tilewright.target.cpu import Cpu

_OTHER_BYTE = 0x7B
_EMULATED_HEXAGON = "hexagonv67"  # the last that every qemu-hexagon knows


class EmulationError(TilewrightError):
    """A kernel that did not link, or that faulted in the emulator."""


def tools(target: Target) -> tuple[str, str]:
    """The linker and the emulator, or a `TargetError` that says what is missing."""
    cpu = target.cpu
    if cpu.arch not in guest.ARCHITECTURES or "linux" not in cpu.triple:
        raise TargetError(
            f"only Linux code for {' and '.join(guest.ARCHITECTURES)} is emulated, not {cpu.triple}"
        )
    packages = {"ld.lld": "lld", f"qemu-{cpu.arch}": "qemu-user"}
    if missing := [package for program, package in packages.items() if not shutil.which(program)]:
        raise TargetError(
            f"emulating {cpu.arch} needs {' and '.join(packages)}: apt install {' '.join(missing)}"
        )
    linker, emulator = packages
    return linker, emulator


def run(binary: Binary, inputs: Sequence[Any]) -> list[Array]:
    """The outputs. It runs twice: with each buffer just before a page that faults, and just after one."""
    target, given = Target.parse(binary.target), [p for p in binary.params if not p.is_output]
    linker, emulator = tools(target)
    if len(inputs) != len(given):
        raise ArgumentError(f"the kernel takes {len(given)} inputs, not {len(inputs)}")
    data = {p: np.frombuffer(as_array(p, x).tobytes(), np.uint8) for p, x in zip(given, inputs)}
    sizes = [p.nbytes for p in binary.params]
    layout = guest.layout([*sizes, binary.state_bytes, binary.scratch_bytes])
    with tempfile.TemporaryDirectory(prefix="tilewright-") as name:
        folder = Path(name)
        borrowed = _link(linker, binary, target.cpu, layout, folder)
        memory = np.memmap(folder / "memory", np.uint8, "w+", shape=layout.size)
        runs = [[memory[area] for area in areas] for areas in layout.runs]
        memory.fill(NAN_BYTE)
        for area in runs[1]:
            area.fill(_OTHER_BYTE)
        for areas in runs:
            for p, area in zip(binary.params, areas):
                area[:] = data.get(p, area)
        before = np.array(memory)
        _execute(emulator, folder, borrowed)
        for places in layout.runs:
            for n, place in enumerate(places):
                if n >= len(binary.params) or binary.params[n].is_output:
                    before[place] = memory[place]
        if not np.array_equal(before, memory):
            raise StrayWrite("it wrote outside its outputs and its scratch")
        results = []
        for p, first, second in zip(binary.params, *runs):
            if p.is_output and not np.array_equal(first, second):
                raise StrayWrite(f"{p.name} depends on what memory held before")
            results += [np.array(first).view(numpy_dtype(p.dtype)).reshape(p.shape)] * p.is_output
        return results


def _link(linker: str, binary: Binary, cpu: Cpu, layout: guest.Layout, folder: Path) -> list[str]:
    """Write the program. Returns the functions that it borrows."""
    code = binary.code
    if cpu.arch == "hexagon" and cpu.name > _EMULATED_HEXAGON:
        cpu = replace(cpu, name=_EMULATED_HEXAGON, isa=cpu.isa - {"hvxfloat"})
        code = compile_text(guest.without_float_vectors(binary.source), cpu)
    borrowed = {name: found[0] for name in _undefined(code) if (found := _function(name))}
    (folder / "kernel.o").write_bytes(code)
    (folder / "guest.o").write_bytes(compile_text(guest.text(binary, cpu, layout, borrowed), cpu))
    command = [linker, "--threads=1", "-static", "guest.o", "kernel.o", "-o", "program"]
    if (done := subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)).returncode:
        raise EmulationError(f"the kernel does not link: {done.stderr.strip()[:1000]}")
    return list(borrowed)


def _undefined(code: bytes) -> list[str]:
    """The symbols that an ELF object needs."""
    wide = code[4] == 2
    table, _, _, _, _, size, count = struct.unpack_from(
        "<QI5H" if wide else "<II5H", code, 40 if wide else 32
    )
    sections = [
        struct.unpack_from("<IIQQQQI" if wide else "<7I", code, table + n * size) for n in range(count)
    ]
    *_, start, length, strings = next(section for section in sections if section[1] == 2)
    symbols = struct.iter_unpack("<I2xH16x" if wide else "<I10xH", code[start : start + length])
    starts = [sections[strings][4] + name for name, section in symbols if name and not section]
    return [code[at : code.index(0, at)].decode() for at in starts]


def _execute(emulator: str, folder: Path, borrowed: Sequence[str]) -> None:
    with (
        (folder / "errors").open("w+") as errors,
        subprocess.Popen(
            [emulator, "program"], 0, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors
        ) as child,
        np.errstate(all="ignore"),
    ):
        assert child.stdin and child.stdout
        try:
            while request := child.stdout.read(guest.REQUEST_BYTES):
                found = _function(borrowed[int.from_bytes(request[:4], "little")])
                assert found
                dtype, function = found
                result = function(*(np.frombuffer(request, dtype, 1, 8 * n)[0] for n in (1, 2, 3)))
                child.stdin.write(np.array(result).astype(dtype).tobytes().ljust(8, b"\0"))
        except BaseException:
            child.kill()
            raise
        if (status := child.wait()) == 1 and not errors.tell():
            raise_status(status)
        if status:
            errors.seek(0)
            how = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise EmulationError(f"the kernel ended in {emulator} with: {how}. {errors.read(500)}".strip())


@functools.cache
def _function(name: str) -> tuple[str, Callable[..., Any]] | None:
    """The type of a library function's arguments and result, and what it does with three of them."""
    name = re.sub(r"^__(hexagon_)?", "", name).replace("sqrtdf2", "sqrt").replace("fmadf4", "fma")
    if found := re.fullmatch(r"(u?)(div|mod)([sd])i3", name):
        dtype = f"{found[1]}int{32 if found[3] == 's' else 64}"
        if found[2] == "mod":
            return dtype, lambda x, y, _: np.fmod(x, y)
        return dtype, lambda x, y, _: (x - np.fmod(x, y)) // y
    if found := re.fullmatch(r"(add|sub|mul|div)([sd])f3", name):
        operation = getattr(operator, found[1].replace("div", "truediv"))
        return "float32" if found[2] == "s" else "float64", lambda x, y, _: operation(x, y)
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    if not (hasattr(libm, name) and (hasattr(libm, f"{name}f") or name.endswith("f"))):
        return None
    kind = ctypes.c_double if hasattr(libm, f"{name}f") else ctypes.c_float
    return np.dtype(kind).name, ctypes.CFUNCTYPE(kind, kind, kind, kind)((name, libm))


class _Stage:
    """A stage and, once loaded, its trial."""

    def __init__(self, inputs: Sequence[Array], binary: Binary | None = None) -> None:
        self.inputs, self.binary = inputs, binary

    def load(self, binary: Binary) -> _Stage:
        return _Stage(self.inputs, binary)

    def run(self, poison: Sequence[Array]) -> tuple[Sequence[Array], float]:
        assert self.binary
        return run(self.binary, self.inputs), math.nan

    def time(self, calls: int) -> float:
        raise TargetError("an emulator's time is not a device's")

    def inspect(self) -> None:
        """`run` has done that."""


class EmulatedBench(Bench):
    """Checks candidates as any bench does. One that passes is "ok", with no latency."""

    def _open(self, target: Target) -> Callable[[Sequence[Param], Sequence[Array]], _Stage]:
        tools(target)
        return lambda _, inputs: _Stage(inputs)

    def measure(self, binaries: Sequence[Binary], best_s: float | None) -> list[Measurement]:
        checked = [self._guarded(self._check, binary) for binary in binaries]
        return [found if isinstance(found, Measurement) else Measurement("ok") for found in checked]

    def retime(self, binaries: Sequence[Binary], seconds: float) -> list[Measurement]:
        return self.measure(binaries, None)
