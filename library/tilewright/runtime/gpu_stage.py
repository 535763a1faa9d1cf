"""Running candidates on a GPU. Inputs stay on the device from one to the next, between guard zones."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewright.codegen.binary import Binary, Param
from tilewright.codegen.c.nvrtc import MAX_SPILL_BYTES
from tilewright.codegen.plan import Launch, Slot
from tilewright.errors import BuildError
from tilewright.ir.dtypes import numpy_dtype
from tilewright.runtime.arguments import Array
from tilewright.runtime.device import GUARD_BYTE, GUARD_BYTES, NAN_BYTE, StrayWrite
from tilewright.runtime.driver import Driver
from tilewright.runtime.gpu import Program, as_bytes


class _Guarded:
    """Device memory with a guard zone on each side. With `sealed`, it must keep those bytes."""

    def __init__(self, driver: Driver, name: str, size: int, sealed: Array | None = None) -> None:
        self.driver, self.name, self.size, self.sealed = driver, name, size, sealed
        self.guard = GUARD_BYTE if sealed is None else NAN_BYTE
        start = np.full(size + 2 * GUARD_BYTES, self.guard, np.uint8)
        start[GUARD_BYTES:-GUARD_BYTES] = NAN_BYTE if sealed is None else sealed
        self.whole = driver.allocate(Slot(0, start.size))
        driver.upload(self.whole, start)
        self.memory = driver.part(self.whole, GUARD_BYTES, size)

    def inspect(self) -> None:
        self.driver.download(self.whole, found := np.empty(self.size + 2 * GUARD_BYTES, np.uint8))
        for zone, where in (
            (found[:GUARD_BYTES], "before the start"),
            (found[-GUARD_BYTES:], "past the end"),
        ):
            if (zone != self.guard).any():
                raise StrayWrite(f"it wrote {where} of {self.name}")
        if self.sealed is not None and not np.array_equal(found[GUARD_BYTES:-GUARD_BYTES], self.sealed):
            raise StrayWrite(f"it changed its input {self.name}")


class GpuStage:
    def __init__(self, driver: Driver, params: Sequence[Param], inputs: Sequence[Array], flush: bool) -> None:
        self.driver, self.params, self.flush = driver, params, flush
        given = map(as_bytes, inputs)
        with driver.current():
            self.buffers = [
                _Guarded(driver, p.name, p.nbytes, None if p.is_output else next(given)) for p in params
            ]

    def load(self, binary: Binary) -> GpuTrial:
        with self.driver.current():
            return GpuTrial(self, binary)


class GpuTrial:
    def __init__(self, stage: GpuStage, binary: Binary) -> None:
        self.stage, self.driver, plan = stage, stage.driver, binary.plan
        if plan is None or len(plan.units) != 1 or not all(isinstance(step, Launch) for step in plan.steps):
            raise BuildError("a candidate must run on the runner's one device")
        if (unit := plan.units[0]).spill_bytes > MAX_SPILL_BYTES:
            raise BuildError(
                f"not launched: with {unit.registers} registers it spills {unit.spill_bytes} bytes"
            )
        self.program = program = Program(plan, [self.driver])
        self.launches = [step for step in plan.steps if isinstance(step, Launch)]
        self.outputs = [(p, slot) for p, slot in zip(stage.params, plan.params) if p.is_output]
        self.buffers, staged = list(stage.buffers), dict(zip(plan.params, stage.buffers))
        for n, slot in enumerate(plan.slots):
            if slot.image or slot.unit is None:
                program.memory[n], sealed = program.allocate(n), staged[n].sealed if n in staged else None
                program.write(n, np.full(slot.nbytes, NAN_BYTE, np.uint8) if sealed is None else sealed)
                continue
            if n not in staged:
                self.buffers.append(_Guarded(self.driver, "its scratch", slot.nbytes))
            program.memory[n] = staged.get(n, self.buffers[-1]).memory

    def run(self, poison: Sequence[Array]) -> tuple[Sequence[Array], float]:
        """The time is a second run's, since a driver may finish compiling in the first."""
        outputs = [
            np.full(p.shape, values, numpy_dtype(p.dtype)) for (p, _), values in zip(self.outputs, poison)
        ]
        for (_, slot), output in zip(self.outputs, outputs):
            self.program.write(slot, as_bytes(output))
        self.program.run()
        for (_, slot), output in zip(self.outputs, outputs):
            self.program.read(slot, as_bytes(output))
        return outputs, self.time(1)

    def time(self, calls: int) -> float:
        with self.driver.current():
            return self.driver.time(
                lambda: list(map(self.program.launch, self.launches)), calls, self.stage.flush
            )

    def inspect(self) -> None:
        with self.driver.current():
            for buffer in self.buffers:
                buffer.inspect()
