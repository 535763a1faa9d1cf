"""Running a plan: on a GPU, or across the host and devices."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.codegen.binary import Binary, Param
from tilewright.codegen.plan import Copy, HostCall, Launch, Plan, Slot, Unit
from tilewright.ir.dtypes import numpy_dtype
from tilewright.runtime import dlpack
from tilewright.runtime.arguments import (
    ArgumentError,
    Array,
    KernelIndexError,
    aligned_empty,
    as_array,
    densify,
)
from tilewright.runtime.device import open_device
from tilewright.runtime.driver import Driver, Memory, open_driver
from tilewright.target import Target
from tilewright.target.gpu import api_of

if TYPE_CHECKING:
    from tilewright.runtime.device import Stage


def as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class GpuDevice:
    def __init__(self, target: Target) -> None:
        self.target, self.driver = target, open_driver(target)

    def load(self, binary: Binary, bound: Mapping[str, Array]) -> PlanKernel:
        return PlanKernel(replace(binary, target=str(self.target)), bound)

    def stage(self, params: Sequence[Param], inputs: Sequence[Array]) -> Stage:
        from tilewright.runtime.gpu_stage import GpuStage

        return GpuStage(self.driver, params, inputs, self.target.gpu.l2 == "flush")


def _driver_of(unit: Unit, own: Target) -> Driver:
    """A unit that names no device goes to the one that the binary's `own` target names."""
    target = Target.parse(unit.target)
    named = {k: v for k, v in own.options if k == "device" and api_of(own.kind) == target.kind}
    return open_driver(replace(target, options=tuple(sorted((named | dict(target.options)).items()))))


class Program:
    """A plan with its code loaded. `memory` is for its owner to fill, a slot at a time."""

    def __init__(self, plan: Plan, drivers: Sequence[Driver]) -> None:
        self.plan, self.drivers = plan, drivers
        self.memory: list[Memory] = [None] * len(plan.slots)
        self._launchers, self._flags = [], {}
        for unit, driver in enumerate(drivers):
            launches = [step for step in plan.steps if isinstance(step, Launch) and step.unit == unit]
            with driver.current():
                self._launchers.append(driver.load(plan.units[unit], launches))
                if any(launch.checks_indices for launch in launches):
                    self._flags[unit] = driver.allocate(Slot(unit, 4))
                    driver.upload(self._flags[unit], np.zeros(4, np.uint8))
        binaries = {id(step.binary): step.binary for step in plan.steps if isinstance(step, HostCall)}
        self._hosts = {key: open_device(Target.parse(b.target)).load(b, {}) for key, b in binaries.items()}

    @contextlib.contextmanager
    def on(self, slot: int) -> Iterator[Driver | None]:
        unit = self.plan.slots[slot].unit
        with contextlib.nullcontext() if unit is None else self.drivers[unit].current():
            yield None if unit is None else self.drivers[unit]

    def allocate(self, slot: int) -> Memory:
        with self.on(slot) as driver:
            wanted = self.plan.slots[slot]
            return driver.allocate(wanted) if driver else aligned_empty((wanted.nbytes,), "uint8")

    def write(self, slot: int, data: Array) -> None:
        with self.on(slot) as driver:
            if driver:
                driver.upload(self.memory[slot], data)
            else:
                self.memory[slot][: data.size] = data

    def read(self, slot: int, data: Array) -> None:
        with self.on(slot) as driver:
            if driver:
                driver.download(self.memory[slot], data)
            else:
                data[:] = self.memory[slot][: data.size]

    def launch(self, step: Launch) -> Any:
        args = [self.memory[slot] for slot in step.args]
        return self._launchers[step.unit](
            step, [*args, self._flags[step.unit]] if step.checks_indices else args
        )

    def run(self) -> None:
        """Take every step, and wait for the last."""
        try:
            for step in self.plan.steps:
                if isinstance(step, Launch):
                    with self.drivers[step.unit].current():
                        self.launch(step)
                elif isinstance(step, Copy):
                    self._copy(step)
                else:
                    params = zip(step.binary.params, (self.memory[slot] for slot in step.args))
                    arrays = [np.ndarray(p.shape, numpy_dtype(p.dtype), memory) for p, memory in params]
                    self._hosts[id(step.binary)].call(*arrays)
        finally:
            failed = [self._finish(unit, driver) for unit, driver in enumerate(self.drivers)]
        if any(failed):
            raise KernelIndexError("an index that the kernel read from its inputs is out of range")

    def _finish(self, unit: int, driver: Driver) -> bool:
        flag = np.zeros(4, np.uint8)
        with driver.current():
            driver.finish()
            if unit in self._flags:
                driver.download(self._flags[unit], flag)
            if flag.any():
                driver.upload(self._flags[unit], np.zeros_like(flag))
        return bool(flag.any())

    def _copy(self, step: Copy) -> None:
        source, target = (self.plan.slots[slot].unit for slot in (step.source, step.target))
        if source is None:
            self.write(step.target, self.memory[step.source][: step.nbytes])
        elif target is None:
            self.read(step.source, self.memory[step.target][: step.nbytes])
        elif source == target:
            with self.drivers[source].current():
                self.drivers[source].copy(self.memory[step.source], self.memory[step.target], step.nbytes)
        else:
            self.read(step.source, data := np.empty(step.nbytes, np.uint8))
            self.write(step.target, data)


class PlanKernel:
    """Bound inputs are uploaded once, and intermediates stay where they are made. Calls take turns."""

    def __init__(self, binary: Binary, bound: Mapping[str, Array]) -> None:
        assert binary.plan is not None
        plan, own = binary.plan, Target.parse(binary.target)
        self._program = program = Program(plan, [_driver_of(unit, own) for unit in plan.units])
        self._free = [(p, slot) for p, slot in zip(binary.params, plan.params) if p.name not in bound]
        self._owned: dict[int, Memory] = {}
        self._lock = threading.Lock()
        for slot in set(range(len(plan.slots))).difference(slot for _, slot in self._free):
            program.memory[slot] = program.allocate(slot)
        for param, slot in zip(binary.params, plan.params):
            if param.name in bound:
                program.write(slot, as_bytes(bound[param.name]))

    def shortcut(self, general: Callable[..., Any]) -> Callable[..., Any]:
        return general

    def call(self, *values: Any) -> Any:
        whole = len(values) == len(self._free)
        given = dict(zip((slot for p, slot in self._free if whole or not p.is_output), values))
        new = {slot: np.empty(p.shape, numpy_dtype(p.dtype)) for p, slot in self._free if slot not in given}
        borrowed = self._borrowed(given)
        hosted = [(p, slot) for p, slot in self._free if slot not in borrowed]
        arrays = [new[slot] if slot in new else as_array(p, given[slot]) for p, slot in hosted]
        dense, program = densify([p for p, _ in hosted], arrays), self._program
        with self._lock:
            for slot, tensor in borrowed.items():
                program.memory[slot] = tensor.address
            for (param, slot), array in zip(hosted, dense):
                if slot not in self._owned:
                    self._owned[slot] = program.allocate(slot)
                program.memory[slot] = self._owned[slot]
                if not param.is_output:
                    program.write(slot, as_bytes(array))
            program.run()
            for (param, slot), array, used in zip(hosted, arrays, dense):
                if param.is_output:
                    program.read(slot, as_bytes(used))
                    if used is not array:
                        array[...] = used
        return None if whole else next(iter(new.values())) if len(new) == 1 else tuple(new.values())

    def _borrowed(self, given: Mapping[int, Any]) -> dict[int, dlpack.Borrowed]:
        found, program = {}, self._program
        for param, slot in self._free:
            unit, where = program.plan.slots[slot].unit, getattr(given.get(slot), "__dlpack_device__", None)
            if unit is not None and where and tuple(map(int, where())) == program.drivers[unit].dlpack_device:
                found[slot] = dlpack.borrow(param, given[slot])
        for output in (tensor for tensor in found.values() if tensor.param.is_output):
            for other in found.values():
                if other is not output and output.overlaps(other):
                    raise ArgumentError(f"the output {output.param.name!r} overlaps {other.param.name!r}")
        return found
