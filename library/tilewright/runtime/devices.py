"""The accelerators of this machine that a target can run on."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.codegen.c import nvrtc
from tilewright.runtime.cuda import pycuda
from tilewright.runtime.driver import check_runs
from tilewright.target import Target
from tilewright.target.gpu import attached, choose


@dataclass(frozen=True)
class Accelerator:
    """Identical devices agree in `resolved`; `local` selects this one. `on_cpu` uses the host's cores."""

    name: str
    hardware: str
    resolved: Target
    local: Target
    on_cpu: bool


def accelerators(target: str | Target) -> list[Accelerator]:
    """Those that can build and run `target`. With none, a `TargetError` says what to install."""
    target = Target.parse(target)
    options = dict(target.options)
    devices = [choose(target.kind, options)] if "device" in options else attached(target.kind)
    devices = [d for d in devices if d.gpu.arch == options.get("arch")] or devices
    if "arch" in options and devices[0].gpu.arch != options["arch"]:
        check_runs(target, devices[0])
        devices = [device for device in devices if device.gpu == devices[0].gpu]
    if devices[0].gpu.api == "cuda":
        nvrtc.library()
        pycuda()
    found = []
    for device in devices:
        filled = {**device.gpu.options(), **options, "device": str(device.number)}
        local = Target(target.kind, tuple(sorted(filled.items())))
        resolved = replace(local, options=tuple(option for option in local.options if option[0] != "device"))
        name = f"{device.gpu.api}{device.number}"
        found.append(Accelerator(name, device.name, resolved, local, device.gpu.type == "cpu"))
    return found
