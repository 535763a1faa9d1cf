"""Modules: named functions that may call each other."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from numpy.typing import NDArray

from tilewright.errors import ProgramError, unknown
from tilewright.ir.program import Annotations, PrimFunc
from tilewright.target import Target


@dataclass(frozen=True)
class VDevice:
    """Where a function runs. A function is placed by holding one in its `attrs`, under "vdevice"."""

    target: str
    vdevice_id: int = 0
    memory_scope: str = "global"


@dataclass(frozen=True)
class DummyGlobalInfo:
    """A placeholder among a module's global infos."""


@dataclass(frozen=True, eq=False)
class IRModule:
    """Functions by name. `constants` holds, by name, the values of the entry's constant parameters."""

    functions: Mapping[str, PrimFunc]
    attrs: Annotations = field(default_factory=dict)
    global_infos: Mapping[str, tuple[VDevice | DummyGlobalInfo, ...]] = field(default_factory=dict)
    constants: Mapping[str, NDArray[Any]] = field(default_factory=dict)

    def __getitem__(self, name: str) -> PrimFunc:
        if name not in self.functions:
            raise ProgramError(unknown("function", name, self.functions))
        return self.functions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.functions)

    def __len__(self) -> int:
        return len(self.functions)

    def __contains__(self, name: object) -> bool:
        return name in self.functions

    @property
    def entry(self) -> str:
        """The name of the function that a call of the built module runs: "main", or the only one."""
        if "main" not in self.functions and len(self.functions) == 1:
            return next(iter(self.functions))
        if "main" not in self.functions:
            raise ProgramError(f"no function is called 'main'; the module has {sorted(self.functions)}")
        return "main"

    def script(self) -> str:
        """TVMScript text that `tw.parse` reads back. Constants' values are not part of it."""
        from tilewright.ir.script import print_module

        return print_module(self)


def home(func: PrimFunc, otherwise: Target) -> Target:
    """The target of the virtual device that `func` is placed on, if it has one."""
    return Target.parse(func.attrs["vdevice"].target) if "vdevice" in func.attrs else otherwise


def unplaced(func: PrimFunc) -> PrimFunc:
    attrs = {key: value for key, value in func.attrs.items() if key != "vdevice"}
    return func if attrs == func.attrs else replace(func, attrs=attrs)


def as_module(program: PrimFunc | IRModule) -> IRModule:
    if isinstance(program, PrimFunc):
        return IRModule({"main": program})
    if not isinstance(program, IRModule):
        raise TypeError(f"expected a PrimFunc or an IRModule, not {type(program).__name__}")
    return program
