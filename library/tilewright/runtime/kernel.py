"""A compiled kernel that Python can call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NoReturn

from tilewright.codegen.binary import Binary, Param
from tilewright.errors import TargetError, unknown
from tilewright.runtime.arguments import ArgumentError, Array, Signature, aligned_empty, as_array, densify
from tilewright.runtime.device import Loaded, load
from tilewright.target import Target


class Kernel:
    """Call it with every parameter, or with the inputs alone to get new outputs; by position or by name.

    New outputs come as one array or a tuple, or with `named_outputs` as a dict. `constants` are bound as by
    `bind`. `origin` says where the schedule came from: "scheduled", "default", "tuned" or "adapted".
    Calls release the GIL, and any number of threads may call at once. The code is unloaded with the kernel.
    """

    # As a slot, `__call__` can hold a native function, so that a usual call runs no Python at all.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, **named: Any) -> Any: ...

    def __init__(
        self,
        binary: Binary,
        origin: str = "scheduled",
        *,
        constants: Mapping[str, Any] | None = None,
        named_outputs: bool = False,
    ) -> None:
        self.binary, self.origin, self.named_outputs = binary, origin, named_outputs
        self.target = Target.parse(binary.target)
        self.constants: Mapping[str, Array] = MappingProxyType(_copies(binary.params, constants or {}))
        self._signature = Signature([p for p in binary.params if p.name not in self.constants])
        call: Callable[..., Any]
        try:
            loaded = load(binary, self.constants)
        except TargetError as error:
            call = functools.partial(_refuse, str(error))
        else:
            call = functools.partial(_call, loaded, self._signature, named_outputs)
            call = call if named_outputs else loaded.shortcut(call)
        setattr(self, "__call__", call)  # noqa: B010

    @property
    def params(self) -> tuple[Param, ...]:
        """The parameters that are not bound, in call order."""
        return self._signature.params

    @property
    def source(self) -> str:
        return self.binary.source

    def bind(self, /, **values: Any) -> Kernel:
        """A kernel without these inputs, which keeps copies of them.

        Once every parameter declared constant is bound, the work that depends only on those, such as packing
        weights, is done here instead of in each call.
        """
        return _rebuild(self.binary, self.origin, {**self.constants, **values}, self.named_outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.binary, self.origin, dict(self.constants), self.named_outputs)

    def __repr__(self) -> str:
        return f"<Kernel {self._signature} for {self.target.kind}, {self.origin}>"


def _rebuild(binary: Binary, origin: str, constants: Mapping[str, Any], named_outputs: bool) -> Kernel:
    return Kernel(binary, origin, constants=constants, named_outputs=named_outputs)


def _copies(params: tuple[Param, ...], values: Mapping[str, Any]) -> dict[str, Array]:
    inputs = {p.name: p for p in params if not p.is_output}
    copies = {}
    for name, value in values.items():
        if name not in inputs:
            raise ArgumentError(unknown("input", name, inputs))
        array = as_array(inputs[name], value)
        copies[name] = copy = aligned_empty(array.shape, inputs[name].dtype)
        copy[...] = array
        copy.flags.writeable = False
    return copies


def _refuse(reason: str, /, *args: Any, **named: Any) -> NoReturn:
    raise TargetError(reason)


def _call(loaded: Loaded, signature: Signature, named_outputs: bool, /, *args: Any, **named: Any) -> Any:
    params, values = signature.order(args, named)
    if (result := loaded.call(*values)) is NotImplemented:
        arrays = [as_array(param, value) for param, value in zip(params, values)]
        dense = densify(params, arrays)
        result = loaded.call(*dense)
        assert result is not NotImplemented
        for param, array, used in zip(params, arrays, dense):
            if param.is_output and used is not array:
                array[...] = used
    if named_outputs and result is not None:
        results = result if isinstance(result, tuple) else (result,)
        return {param.name: array for param, array in zip(signature.outputs, results)}
    return result
