"""Building a module step by step. Import it as `I`, and call its functions inside `with I.ir_module()`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from tilewright.errors import ProgramError, unknown
from tilewright.ir import dtypes, verify
from tilewright.ir.expr import Buffer
from tilewright.ir.module import DummyGlobalInfo, IRModule, VDevice
from tilewright.ir.program import Call, PrimFunc

GlobalInfo = VDevice | DummyGlobalInfo
_open: ContextVar[ModuleFrame | None] = ContextVar("the open module", default=None)


@dataclass(frozen=True)
class GlobalVar:
    """A declared function. Calling it on buffers gives a `Call`, for `function` to put in a body."""

    name: str
    signature: PrimFunc | None

    def __call__(self, *args: Any) -> Call:
        if self.signature is None:
            raise ProgramError(f"{self.name!r} was declared without a signature, so it cannot be called")
        return verify.make_call(self.name, self.signature, [_buffer(arg) for arg in args])


class ModuleFrame:
    """A module under construction."""

    def __init__(self) -> None:
        self.declared: dict[str, GlobalVar] = {}
        self.functions: dict[str, PrimFunc] = {}
        self.attrs: dict[str, Any] = {}
        self.global_infos: dict[str, tuple[GlobalInfo, ...]] = {}
        self._module: IRModule | None = None

    @property
    def module(self) -> IRModule:
        if self._module is None:
            raise ProgramError(
                "the module is ready once its `with I.ir_module()` block has ended without error"
            )
        return self._module

    def declare(self, name: str, signature: PrimFunc | None) -> GlobalVar:
        if not isinstance(name, str) or not name:
            raise ProgramError(f"a function's name must be a string that is not empty, not {name!r}")
        if name in self.declared:
            raise ProgramError(f"the function {name!r} is already declared")
        if not isinstance(signature, PrimFunc | None):
            raise ProgramError(
                f"the signature of {name!r} must be a PrimFunc, not {type(signature).__name__}"
            )
        self.declared[name] = GlobalVar(name, signature)
        return self.declared[name]

    def define(self, name: str, func: PrimFunc) -> None:
        if name not in self.declared:
            raise ProgramError(
                f"declare a function before defining it: {unknown('function', name, self.declared)}"
            )
        if name in self.functions:
            raise ProgramError(f"the function {name!r} is already defined")
        if not isinstance(func, PrimFunc):
            raise ProgramError(f"the definition of {name!r} must be a PrimFunc, not {type(func).__name__}")
        signature = self.declared[name].signature
        if signature and _signature(signature) != _signature(func):
            raise ProgramError(
                f"{name!r} is declared as {_signature(signature)} but defined as {_signature(func)}"
            )
        if not isinstance(func.attrs.get("vdevice"), VDevice | None):
            raise ProgramError(f"the vdevice of {name!r} must come from I.vdevice or I.lookup_vdevice")
        self.functions[name] = func if func.name == name else replace(func, name=name)

    def set_attrs(self, attrs: Mapping[str, Any], allow_overwrite: bool) -> None:
        if not isinstance(attrs, Mapping) or not all(isinstance(key, str) for key in attrs):
            raise ProgramError("a module's attributes must be a dict with strings for keys")
        if self.attrs and not allow_overwrite:
            raise ProgramError("the module already has attributes; pass allow_overwrite=True to replace them")
        self.attrs = dict(attrs)

    def set_attr(self, key: str, value: Any, allow_overwrite: bool) -> None:
        if key in self.attrs and not allow_overwrite:
            raise ProgramError(
                f"the attribute {key!r} is already set; pass allow_overwrite=True to replace it"
            )
        self.set_attrs({**self.attrs, key: value}, allow_overwrite=True)

    def set_global_infos(self, infos: Mapping[str, Sequence[GlobalInfo]]) -> None:
        if self.global_infos:
            raise ProgramError("the module's global infos are already set")
        if not isinstance(infos, Mapping) or not all(
            isinstance(key, str)
            and isinstance(group, list | tuple)
            and all(isinstance(i, GlobalInfo) for i in group)
            for key, group in infos.items()
        ):
            raise ProgramError(
                "global infos must map names to lists of I.vdevice(...) or I.dummy_global_info()"
            )
        self.global_infos = {key: tuple(group) for key, group in infos.items()}

    def lookup_vdevice(self, kind: str | None, index: int) -> VDevice:
        devices = [info for info in self.global_infos.get("vdevice", ()) if isinstance(info, VDevice)]
        if not devices:
            raise ProgramError(
                "the module has no virtual devices: list them in I.module_global_infos({'vdevice': ...})"
            )
        kinds = [device.target.partition(":")[0] for device in devices]
        if kind not in (None, "vdevice", *kinds):
            raise ProgramError(unknown("kind of virtual device", kind, set(kinds)))
        found = [device for device, its in zip(devices, kinds) if kind in (None, "vdevice", its)]
        if index not in range(len(found)):
            raise ProgramError(
                f"there is no virtual device {index!r} among the {len(found)} of kind {kind!r}"
            )
        return found[index]

    def finish(self) -> IRModule:
        if missing := [name for name in self.declared if name not in self.functions]:
            raise ProgramError(f"the function {missing[0]!r} is declared but never defined")
        verify.check_calls(self.functions)
        functions = {name: self.functions[name] for name in self.declared}
        self._module = IRModule(functions, self.attrs, self.global_infos)
        return self._module


def _signature(func: PrimFunc) -> str:
    parts = (f"{'out ' * (p in func.written)}{p.dtype}{list(p.shape)}" for p in func.params)
    return f"({', '.join(parts)})"


def _buffer(thing: Any) -> Buffer:
    found = getattr(thing, "buffer", thing)
    if not isinstance(found, Buffer):
        raise ProgramError(f"expected a buffer from I.buffer or tw.placeholder, not {type(thing).__name__}")
    return found


def _frame() -> ModuleFrame:
    if (frame := _open.get()) is None:
        raise ProgramError("no module is open: call this inside `with I.ir_module():`")
    return frame


@contextmanager
def ir_module() -> Iterator[ModuleFrame]:
    """Open a module. When the block ends, it is checked and becomes the frame's `module`."""
    if _open.get() is not None:
        raise ProgramError("a module is already open, and modules do not nest")
    frame = ModuleFrame()
    token = _open.set(frame)
    try:
        yield frame
    finally:
        _open.reset(token)
    frame.finish()


def decl_function(name: str, signature: PrimFunc | None = None) -> GlobalVar:
    """Reserve `name`. With a `signature`, of which only the parameters count, it can be called at once."""
    return _frame().declare(name, signature)


def def_function(name: str, func: PrimFunc, vdevice: VDevice | None = None) -> None:
    """Give a declared function its body, and place it on `vdevice` if one is given."""
    if vdevice is not None and isinstance(func, PrimFunc):
        func = replace(func, attrs={**func.attrs, "vdevice": vdevice})
    _frame().define(name, func)


def buffer(shape: int | Sequence[int], dtype: Any = "float32", name: str = "buffer") -> Buffer:
    """A parameter or an intermediate, for `function`."""
    extents = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not all(isinstance(n, int) and n > 0 for n in extents):
        raise ProgramError(f"the shape of {name} must be positive integers, not {shape!r}")
    return Buffer(name, extents, dtypes.checked(dtype))


def function(params: Sequence[Any], *calls: Call) -> PrimFunc:
    """A function that makes `calls` in order. Buffers that are not among `params` are its intermediates."""
    buffers = tuple(map(_buffer, params))
    if len(set(buffers)) < len(buffers):
        raise ProgramError("a buffer is given twice as a parameter")
    if not all(isinstance(call, Call) for call in calls):
        raise ProgramError("a body is made of calls of what I.decl_function returned")
    return verify.verified(PrimFunc(buffers, tuple(replace(call) for call in calls)))


def module_attrs(attrs: Mapping[str, Any], allow_overwrite: bool = False) -> None:
    _frame().set_attrs(attrs, allow_overwrite)


def module_get_attr(key: str) -> Any:
    """The attribute, or None if it is not set."""
    return _frame().attrs.get(key)


def module_set_attr(key: str, value: Any, allow_overwrite: bool = False) -> None:
    _frame().set_attr(key, value, allow_overwrite)


def module_global_infos(infos: Mapping[str, Sequence[GlobalInfo]]) -> None:
    _frame().set_global_infos(infos)


def dummy_global_info() -> DummyGlobalInfo:
    return DummyGlobalInfo()


def vdevice(target: Any = "llvm", vdevice_id: int = 0, memory_scope: str = "global") -> VDevice:
    """A place to run. `target` is a Target or its text; the device need not be present."""
    if not isinstance(vdevice_id, int) or vdevice_id < 0 or not isinstance(memory_scope, str):
        raise ProgramError("a virtual device takes a target, an id from 0 up, and the name of a memory scope")
    return VDevice(str(target), vdevice_id, memory_scope)


def lookup_vdevice(target_kind: str | None = None, device_index: int = 0) -> VDevice:
    """The module's virtual device number `device_index` among those of a kind, or among all."""
    return _frame().lookup_vdevice(target_kind, device_index)


def lookup_name(name: str) -> bool:
    """Whether a function of that name is declared."""
    return name in _frame().declared
