"""Targets: what code is generated for, written `KIND[:key=value,...]`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

from tilewright.errors import TargetError, unknown
from tilewright.target.cpu import CPU_KEYS, Cpu, describe_cpu
from tilewright.target.gpu import CUDA_KEYS, OPENCL_KEYS, Gpu, describe_gpu

KEYS: dict[str, tuple[str, ...]] = {
    "llvm": CPU_KEYS,
    "hexagon": (*CPU_KEYS, "vtcm"),
    "cuda": CUDA_KEYS,
    "cuda-tensorcore": CUDA_KEYS,
    "opencl": OPENCL_KEYS,
    "adreno": OPENCL_KEYS,
}


@dataclass(frozen=True)
class Target:
    """A kind and its options, sorted by key. What the options leave out is read from this machine."""

    kind: str
    options: tuple[tuple[str, str], ...] = ()

    @staticmethod
    def parse(target: str | Target) -> Target:
        if isinstance(target, Target):
            return target
        if not isinstance(target, str):
            raise TargetError(f"a target is text such as 'llvm:threads=1', not {type(target).__name__}")
        kind, _, rest = (part.strip() for part in target.lower().partition(":"))
        if kind not in KEYS:
            form = ". Write options as in 'llvm:cpu=haswell,threads=2'" * (" " in kind)
            raise TargetError(unknown("target kind", kind, KEYS) + form)
        options: dict[str, str] = {}
        for item in filter(str.strip, rest.split(",")):
            key, _, value = (part.strip() for part in item.partition("="))
            if key not in KEYS[kind]:
                raise TargetError(unknown(f"option of {kind}", key, KEYS[kind]))
            if key in options:
                raise TargetError(f"target {target!r} gives {key} twice")
            if not re.fullmatch(r"[a-z0-9_.+-]+", value):
                raise TargetError(f"target {target!r} needs {key}=VALUE, in letters, digits and _.+-")
            options[key] = value
        return Target(kind, tuple(sorted(options.items())))

    def __str__(self) -> str:
        return self.kind + (":" if self.options else "") + ",".join(f"{k}={v}" for k, v in self.options)

    @property
    def is_cpu(self) -> bool:
        return self.kind in ("llvm", "hexagon")

    @cached_property
    def cpu(self) -> Cpu:
        if not self.is_cpu:
            raise TargetError(f"{self} is not a CPU target")
        return describe_cpu(self.kind, dict(self.options))

    @cached_property
    def gpu(self) -> Gpu:
        if self.is_cpu:
            raise TargetError(f"{self} is not a GPU target")
        return describe_gpu(self.kind, dict(self.options))

    def resolved(self) -> Target:
        """This target with every option filled in, so that it means the same on any other machine."""
        if self.is_cpu:
            return Target(self.kind, tuple(sorted(self.cpu.options().items())))
        return Target(self.kind, tuple(sorted((dict(self.options) | self.gpu.options()).items())))
