"""What scheduling and code generation know of a CPU: instruction sets, vectors, caches and threads."""

from __future__ import annotations

import functools
import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tilewright.errors import TargetError, unknown

CPU_KEYS = ("cpu", "isa", "l1", "l2", "threads", "triple")
MAX_THREADS = 1024

# Code is generated for an architecture's base and these named groups of LLVM features, and at most tuned
# by the CPU's name. So whether a binary fits a machine is a comparison of two small sets.
ISAS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        "sse2": ("sse2",),
        "sse4": ("sse4.2", "popcnt"),
        "avx": ("avx",),
        "avx2": ("avx2", "fma", "f16c", "bmi", "bmi2"),
        "avx512": ("avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512cd"),
        "avxvnni": ("avxvnni",),
        "vnni": ("avx512vnni",),
        "bf16": ("avx512bf16",),
    },
    "aarch64": {"neon": ("neon",), "dotprod": ("dotprod",)},
    "hexagon": {"hvx": ("hvx-length128b",), "hvxfloat": ("hvx-qfloat",)},
}
_AVX2 = "sse2+sse4+avx+avx2"
_CPU_FAMILIES = {
    "sse2": "x86-64 core2",
    "sse2+sse4": "x86-64-v2 nehalem westmere",
    "sse2+sse4+avx": "sandybridge ivybridge",
    _AVX2: "x86-64-v3 haswell broadwell skylake core-avx2 znver1 znver2 znver3",
    f"{_AVX2}+avxvnni": "alderlake raptorlake meteorlake arrowlake lunarlake sierraforest",
    f"{_AVX2}+avx512": "x86-64-v4 skylake-avx512 cannonlake",
    f"{_AVX2}+avx512+vnni": "cascadelake icelake-client icelake-server tigerlake rocketlake",
    f"{_AVX2}+avx512+vnni+bf16": "cooperlake znver4",
    f"{_AVX2}+avx512+avxvnni+vnni+bf16": "sapphirerapids emeraldrapids graniterapids znver5",
    "neon": "generic cortex-a53 cortex-a57 cortex-a72 cortex-a73",
    "neon+dotprod": "cortex-a55 cortex-a76 cortex-a77 cortex-a78 cortex-x1 neoverse-n1 neoverse-n2 "
    "neoverse-v1 neoverse-v2 apple-m1 apple-m2 apple-m3 apple-m4",
    "hvx": "hexagonv60 hexagonv62 hexagonv65 hexagonv66 hexagonv67",
    "hvx+hvxfloat": "hexagonv68 hexagonv69 hexagonv71 hexagonv73 hexagonv75",
}
_CPUS = {name: frozenset(isa.split("+")) for isa, names in _CPU_FAMILIES.items() for name in names.split()}
_BASE_CPU = {"x86_64": "x86-64", "aarch64": "generic", "hexagon": "hexagonv66"}


@dataclass(frozen=True)
class Cpu:
    """`l1` and `l2` are one core's data caches, and `vtcm` is Hexagon's scratch memory, in bytes."""

    triple: str
    name: str
    isa: frozenset[str]
    threads: int
    l1: int
    l2: int
    vtcm: int = 0

    @functools.cached_property
    def arch(self) -> str:
        return _arch(self.triple)

    @property
    def vector_bytes(self) -> int:
        widths = {"hvx": 128, "avx512": 64, "avx": 32}
        return max((width for isa, width in widths.items() if isa in self.isa), default=16)

    @property
    def registers(self) -> int:
        """For a tile. NEON and HVX need spares for operands; Hexagon's scalars share with addresses."""
        return 32 if "avx512" in self.isa else 28 if self.arch == "aarch64" or "hvx" in self.isa else 16

    @property
    def has_separate_adders(self) -> bool:
        """Whether vector additions and minima issue beside multiply-adds, not instead of them."""
        return self.name.startswith("znver") and "avx2" in self.isa

    @property
    def llvm_cpu(self) -> str:
        return self.name if self.arch == "hexagon" else _BASE_CPU[self.arch]

    @property
    def llvm_features(self) -> str:
        features = [f for isa in sorted(self.isa) for f in ISAS[self.arch][isa]]
        if self.arch == "hexagon":
            features.append(self.name.replace("hexagon", "hvx"))
        return ",".join(f"+{feature}" for feature in features)

    def lanes(self, steps: int) -> int:
        """The lanes of a vector for this many steps. HVX has nothing shorter than a register of words."""
        return max(1 << (steps - 1).bit_length(), 32 if "hvx" in self.isa else 1)

    def runs(self, other: Cpu) -> bool:
        """Whether code generated for `other` runs on this CPU."""
        same_system = ("linux" in self.triple) == ("linux" in other.triple)
        return self.arch == other.arch and same_system and other.isa <= self.isa

    def shortfall(self, other: Cpu) -> str:
        """In words, what keeps this CPU from running code for `other`."""
        missing = "+".join(sorted(other.isa - self.isa)) * (self.arch == other.arch)
        return f"lacks {missing}" if missing else f"is {self.triple}, not {other.triple}"

    def options(self) -> dict[str, str]:
        """The target options that describe exactly this CPU, on any machine."""
        options = {"cpu": self.name, "triple": self.triple, "threads": str(self.threads)}
        options |= {"l1": str(self.l1 // 1024), "l2": str(self.l2 // 1024)}
        options |= {"vtcm": str(self.vtcm // 1024)} if self.vtcm else {}
        if self.isa != _CPUS.get(self.name):
            options["isa"] = "+".join(isa for isa in ISAS[self.arch] if isa in self.isa)
        return options


def _arch(triple: str) -> str:
    return triple.split("-")[0].replace("arm64", "aarch64")


def _cache_bytes(level: int, default: int) -> int:
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            found, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
        except OSError:
            continue
        if found == str(level) and kind != "Instruction" and size.endswith("K"):
            return int(size[:-1]) * 1024
    return default


@functools.cache
def _host() -> tuple[str, str, frozenset[str], int, int]:
    from llvmlite import binding

    triple, name = binding.get_process_triple(), binding.get_host_cpu_name()
    if _arch(triple) not in ISAS:
        raise TargetError(f"this machine is {platform.machine()}; Tilewright runs on x86-64 and AArch64")
    present = binding.get_host_cpu_features()
    isa = {group for group, features in ISAS[_arch(triple)].items() if all(map(present.get, features))}
    isa = isa or set(_CPUS.get(name, _CPUS[_BASE_CPU[_arch(triple)]]))
    return triple, name, frozenset(isa), _cache_bytes(1, 32 << 10), _cache_bytes(2, 1 << 20)


def host_cpu() -> Cpu:
    """This machine, with a thread for each core that the process may use."""
    triple, name, isa, l1, l2 = _host()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Cpu(triple, name, isa, min(cores, MAX_THREADS), l1, l2)


def describe_cpu(kind: str, options: Mapping[str, str]) -> Cpu:
    host = host_cpu()
    triple = options.get("triple", "hexagon-unknown-linux-musl" if kind == "hexagon" else host.triple)
    arch = _arch(triple)
    allowed = ["hexagon"] if kind == "hexagon" else ["x86_64", "aarch64"]
    if arch not in allowed:
        raise TargetError(unknown(f"architecture for {kind}", arch, allowed))
    native = arch == host.arch
    name = options.get("cpu", host.name if native else _BASE_CPU[arch])
    named = {cpu: isa for cpu, isa in _CPUS.items() if isa <= ISAS[arch].keys()}
    if "isa" in options:
        isa = frozenset(options["isa"].split("+"))
        for group in sorted(isa - ISAS[arch].keys()):
            raise TargetError(unknown(f"instruction set of {arch}", group, ISAS[arch]))
    elif native and name == host.name and ("triple" not in options or name not in named):
        isa = host.isa
    elif name in named:
        isa = named[name]
    else:
        raise TargetError(unknown(f"{arch} cpu", name, named) + ". Describe another with isa=A+B.")
    if arch == "hexagon" and name not in named:
        raise TargetError(unknown("hexagon cpu", name, named))
    if arch == "hexagon" and isa not in ({"hvx"}, named[name]):
        raise TargetError(f"isa for {name} must have hvx, and may have hvxfloat only from hexagonv68")

    def number(key: str, default: int, most: int) -> int:
        text = options.get(key, str(default))
        if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= most):
            raise TargetError(f"{key}={text} must be a whole number from 1 to {most}")
        return int(text)

    threads = number("threads", host.threads if native else 1, MAX_THREADS)
    l1 = number("l1", host.l1 // 1024 if native else 32, 1 << 20) * 1024
    l2 = number("l2", host.l2 // 1024 if native else 512, 1 << 20) * 1024
    vtcm = number("vtcm", 256, 1 << 20) * 1024 if arch == "hexagon" else 0
    return Cpu(triple, name, isa, threads, l1, l2, vtcm)
