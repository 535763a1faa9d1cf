"""Modules on GPUs and virtual devices: calls become launches, with a copy where data is elsewhere."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from tilewright.codegen import compile_program, signature
from tilewright.codegen.binary import Binary
from tilewright.codegen.c import nvrtc, printer
from tilewright.codegen.plan import Copy, HostCall, Launch, Plan, Slot, Unit
from tilewright.errors import BuildError, unknown
from tilewright.ir.expr import Buffer
from tilewright.ir.module import IRModule, VDevice
from tilewright.ir.program import Call, PrimFunc
from tilewright.lower.gpu import between_calls, lower_gpu
from tilewright.lower.gpu.textures import SCOPES, Image
from tilewright.target import Target
from tilewright.target.gpu import api_of

Step = Launch | Copy | HostCall
Where = tuple[int | None, Image | None]
MAX_STEPS = 100_000


@dataclass(eq=False)
class _Tensor:
    """`slots` holds each place that has its present value."""

    nbytes: int
    slots: dict[Where, int] = field(default_factory=dict)
    first: int | None = None


@dataclass(frozen=True)
class _Work:
    """A step whose `args` are yet to be found: a buffer, its size, its place, and whether written."""

    step: Launch | HostCall
    args: Sequence[tuple[Buffer, int, Where, bool]]


def compile_plan(module: IRModule, target: Target) -> Binary:
    entry, planner = module[module.entry], _Planner(module, target)
    tensors = [_Tensor(param.nbytes) for param in entry.params]
    planner.call(module.entry, tensors, ())
    params = []
    for param, tensor in zip(entry.params, tensors):
        home = next(iter(tensor.slots.values()), None) if param in entry.written else tensor.first
        params.append(planner.slot(tensor, (None, None)) if home is None else home)
    slots, steps, homes = _shared_slots(planner.slots, planner.steps, params)
    units = [_unit(place, kernels) for place, kernels in planner.kernels.items()]
    hosts = dict.fromkeys(step.binary.source for step in steps if isinstance(step, HostCall))
    return Binary(
        target=str(target.resolved()),
        params=signature(entry),
        symbol=next((step.kernel for step in steps if isinstance(step, Launch)), ""),
        code=b"".join(unit.code for unit in units),
        source="\n".join([*(unit.source for unit in units), *hosts]),
        plan=Plan(tuple(units), slots, homes, steps),
    )


def _unit(target: Target, kernels: dict[str, str]) -> Unit:
    source = printer.source((text.replace(printer.NAME, name) for text, name in kernels.items()), target.gpu)
    if target.gpu.api != "cuda":
        return Unit(str(target), source)
    cubin = nvrtc.compile_cuda(source, target.gpu.arch)
    return Unit(str(target), source, cubin.code, cubin.registers, cubin.spill_bytes)


class _Planner:
    def __init__(self, module: IRModule, target: Target) -> None:
        self.module, self.target = module, target
        self.kernels: dict[Target, dict[str, str]] = {}
        self.slots: list[Slot] = []
        self.steps: list[Step] = []
        self.functions: dict[str, list[Call | _Work]] = {}

    def call(self, name: str, args: Sequence[_Tensor], callers: tuple[str, ...]) -> None:
        if name in callers:
            raise BuildError(f"function {name!r} calls itself")
        if name not in self.module:
            raise BuildError(f"function {name!r} is called but not defined; build the module that has it")
        if name not in self.functions:
            self.functions[name] = list(self.compiled(self.module[name]))
        tensors = dict(zip(self.module[name].params, args))
        for item in self.functions[name]:
            if len(self.steps) > MAX_STEPS:
                raise BuildError(f"one run of the module would take over {MAX_STEPS} launches")
            if isinstance(item, Call):
                self.call(
                    item.function,
                    [tensors.setdefault(b, _Tensor(b.nbytes)) for b in item.args],
                    (*callers, name),
                )
                continue
            uses = [
                (tensors.setdefault(b, _Tensor(size)), where, writes) for b, size, where, writes in item.args
            ]
            self.steps.append(replace(item.step, args=tuple(self.slot(t, where) for t, where, _ in uses)))
            for tensor, where, writes in uses:
                tensor.slots = {where: tensor.slots[where]} if writes else tensor.slots

    def slot(self, tensor: _Tensor, where: Where) -> int:
        """The tensor in that place, copied there if it has a value elsewhere."""
        if where not in tensor.slots:
            self.slots.append(Slot(where[0], tensor.nbytes, where[1]))
            if tensor.slots:
                nearest = min(tensor.slots, key=lambda other: (other[0] != where[0], other[0] is not None))
                self.steps.append(Copy(tensor.slots[nearest], len(self.slots) - 1, tensor.nbytes))
            else:
                tensor.first = len(self.slots) - 1
            tensor.slots[where] = len(self.slots) - 1
        return tensor.slots[where]

    def compiled(self, func: PrimFunc) -> Iterable[Call | _Work]:
        device: VDevice = func.attrs.get("vdevice") or VDevice(str(self.target))
        target = Target.parse(device.target).resolved()
        scopes = ("global", *(SCOPES if api_of(target.kind) == "opencl" else ()))
        if not target.is_cpu and device.memory_scope not in scopes:  # on a CPU all scopes are alike
            raise BuildError(unknown(f"memory scope of {target.kind}", device.memory_scope, scopes))
        for part in between_calls(func):
            yield from [part] if isinstance(part, Call) else self.work(part, target, device.memory_scope)

    def work(self, func: PrimFunc, target: Target, scope: str) -> Iterable[_Work]:
        if target.is_cpu:
            args = [(p, p.nbytes, (None, None), p in func.written) for p in func.params]
            yield _Work(HostCall(compile_program(func, target), ()), args)
            return
        lowered = lower_gpu(func, target.gpu, scope)
        target = replace(target, kind=target.gpu.api)  # kinds that differ only in their rules share a device
        names = self.kernels.setdefault(target, {})
        unit = list(self.kernels).index(target)
        for kernel in lowered.kernels:
            printed, writes = printer.print_kernel(kernel, target.gpu, lowered.images), kernel.writes
            name = names.setdefault(printed.text, f"tw_kernel_{len(names)}")
            launch = Launch(
                unit, name, (), kernel.grid, kernel.block, kernel.shared_bytes, printed.checks_indices
            )
            places = [
                (lowered.origins[b], b.nbytes, (unit, lowered.images.get(b)), b in writes)
                for b in printed.args
            ]
            yield _Work(launch, places)


def _shared_slots(
    slots: Sequence[Slot], steps: Sequence[Step], params: Sequence[int]
) -> tuple[tuple[Slot, ...], tuple[Step, ...], tuple[int, ...]]:
    """A slot takes the place of the closest in size that is no longer needed. Parameters keep their own."""
    uses = [(step.source, step.target) if isinstance(step, Copy) else step.args for step in steps]
    last = {old: n for n, used in enumerate(uses) for old in used}
    new, kept, moved = {old: n for n, old in enumerate(params)}, [slots[old] for old in params], list[Step]()
    free: list[int] = []
    for n, (step, used) in enumerate(zip(steps, uses)):
        for old in (old for old in used if old not in new):
            slot = slots[old]
            if alike := [f for f in free if (kept[f].unit, kept[f].image) == (slot.unit, slot.image)]:
                free.remove(best := min(alike, key=lambda f: abs(kept[f].nbytes - slot.nbytes)))
                new[old], kept[best] = best, replace(slot, nbytes=max(slot.nbytes, kept[best].nbytes))
            else:
                new[old] = len(kept)
                kept.append(slot)
        free += [new[old] for old in dict.fromkeys(used) if last[old] == n and new[old] >= len(params)]
        args = tuple(new[old] for old in used)
        moved.append(
            Copy(args[0], args[1], step.nbytes) if isinstance(step, Copy) else replace(step, args=args)
        )
    return tuple(kept), tuple(moved), tuple(range(len(params)))
