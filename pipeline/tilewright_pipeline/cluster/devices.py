"""What a machine offers for a job's targets, and which of its cores are left for building."""

from __future__ import annotations

import contextlib
import os
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.errors import TargetError
from tilewright.target import Target
from tilewright.target.cpu import host_cpu
from tilewright_pipeline.cluster.locks import of_cores


@dataclass(frozen=True)
class Device:
    """Devices that agree in `resolved` and `hardware` are identical, and share their work.

    `target` is as the user wrote it, `resolved` what is compiled for, and `local` what selects this device on
    its machine. `name` is unique on the machine. Timing occupies `cores`; none, for an accelerator.
    """

    target: str
    resolved: str
    local: str
    hardware: str
    name: str
    cores: tuple[int, ...] = ()

    @property
    def locks(self) -> tuple[str, ...]:
        return of_cores(self.cores) or (re.sub(r"\W", "-", self.name),)


@dataclass(frozen=True)
class Machine:
    """`refusals` says why each of the other targets has no device here.

    Nothing is timed on the `spare` cores, nor on their other hardware threads.
    Processes are `pinned` to cores unless Ray has only a share of the machine, whose cores it does not name.
    """

    host: str
    cores: tuple[int, ...]
    pinned: bool
    devices: tuple[Device, ...]
    refusals: dict[str, str]
    spare: tuple[int, ...]


def allowed_cores() -> tuple[int, ...]:
    found = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return tuple(sorted(found))


def survey(targets: Sequence[str], cpus: int | None = None) -> Machine:
    """This machine, of whose cores at most `cpus` may be used."""
    allowed = allowed_cores()
    cores = allowed[:cpus]
    devices: list[Device] = []
    refusals = {}
    for text in targets:
        target = Target.parse(text)
        try:
            devices += [_cpu(target, cores)] if target.is_cpu else _accelerators(target, cores)
        except TargetError as error:
            refusals[text] = str(error)
    timed = {_physical(core) for device in devices for core in device.cores}
    spare = tuple(core for core in cores if _physical(core) not in timed)
    return Machine(socket.gethostname(), cores, cores == allowed, tuple(devices), refusals, spare)


def _cpu(target: Target, cores: tuple[int, ...]) -> Device:
    options = {"threads": str(len(cores))} | dict(target.options)
    resolved = Target(target.kind, tuple(sorted(options.items()))).resolved()
    host, cpu = host_cpu(), resolved.cpu
    if not host.runs(cpu):
        raise TargetError(f"its CPU {host.shortfall(cpu)}")
    if cpu.threads > len(cores):
        raise TargetError(f"it has {len(cores)} cores for {cpu.threads} threads")
    # One hardware thread of each core before any second one, from the top: the system favours core 0.
    ranked = sorted(cores, key=lambda core: (core != _physical(core), -core))
    chosen = tuple(sorted(ranked[: cpu.threads]))
    return Device(str(target), str(resolved), str(resolved), _cpu_model() or host.name, "cpu", chosen)


def _accelerators(target: Target, cores: tuple[int, ...]) -> list[Device]:
    """Where the pipeline lists OpenCL and CUDA devices. One on the CPU takes every core."""
    from tilewright.runtime.devices import accelerators

    return [
        Device(str(target), str(a.resolved), str(a.local), a.hardware, a.name, cores if a.on_cpu else ())
        for a in accelerators(target)
    ]


def _cpu_model() -> str | None:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*:(.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return " ".join(found[1].split())
    return None


def _physical(core: int) -> int:
    """The first hardware thread of the physical core."""
    with contextlib.suppress(OSError, ValueError):
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
        return int(re.split("[,-]", siblings)[0])
    return core
