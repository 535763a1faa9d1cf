"""Calling kernels on this machine's CPU."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy._core import _multiarray_umath  # type: ignore[attr-defined, unused-ignore]

from tilewright.codegen.binary import Binary, Param
from tilewright.codegen.llvm import invoke, pool, shim
from tilewright.errors import TargetError
from tilewright.ir.dtypes import numpy_dtype
from tilewright.runtime.arguments import Array, KernelIndexError, aligned_empty, capsule_address
from tilewright.runtime.jit import Library, compile_quickly
from tilewright.target import Target
from tilewright.target.cpu import host_cpu

if TYPE_CHECKING:
    from tilewright.runtime.device import Stage

Entry = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_FASTCALL_WITH_KEYWORDS = 0x82
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", ctypes.CDLL(None)))
_starting = threading.Lock()


class _Method(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@functools.cache
def _compile_support() -> tuple[Library, _Method]:
    numpy_api = ctypes.cast(capsule_address(_multiarray_umath._ARRAY_API), ctypes.POINTER(ctypes.c_void_p))
    imports = {name: numpy_api[position] for name, position in shim.NUMPY_SYMBOLS.items()}
    for name in shim.PYTHON_SYMBOLS:
        imports[name] = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, name))
    code = compile_quickly(pool.pool_text(host_cpu()) + invoke.invoke_text(host_cpu()) + shim.shim_text())
    library = Library(code, (pool.LAUNCH, pool.RESET, shim.CALL), imports)
    os.register_at_fork(after_in_child=ctypes.PYFUNCTYPE(None)(library[pool.RESET]))
    support = library, _Method(b"kernel", library[shim.CALL], _FASTCALL_WITH_KEYWORDS, None)
    # Workers run this code, and kernels point to the method, until the process is gone.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(support))
    return support


def _support() -> tuple[Library, _Method]:
    with _starting:
        return _compile_support()


def launch_address() -> int:
    """The `launch` of this process's one thread pool."""
    return _support()[0][pool.LAUNCH]


def raise_status(status: int) -> NoReturn:
    if status == invoke.OUT_OF_MEMORY:
        raise MemoryError("there is no memory for the kernel's scratch")
    raise KernelIndexError("an index that the kernel read from its inputs is out of range")


@functools.lru_cache(maxsize=64)
def require_runnable(target: Target) -> None:
    host, wanted = host_cpu(), target.cpu
    if not host.runs(wanted):
        raise TargetError(
            f"code for {target} cannot run here: this CPU ({host.name}) {host.shortfall(wanted)}. "
            "Build for 'llvm' to run here, or export the kernel"
        )


class CpuDevice:
    def __init__(self, target: Target) -> None:
        require_runnable(target)

    def load(self, binary: Binary, bound: Mapping[str, Array]) -> CpuKernel:
        return CpuKernel(binary, bound)

    def stage(self, params: Sequence[Param], inputs: Sequence[Array]) -> Stage:
        from tilewright.runtime.cpu_stage import CpuStage

        return CpuStage(params, inputs)


class CpuKernel:
    """The tables that the native call reads. Each function made from them keeps all their memory alive.

    `allocate(bytes)` supplies the state and the scratch, for a caller that makes one call at a time.
    """

    def __init__(
        self, binary: Binary, bound: Mapping[str, Array], allocate: Callable[[int], Array] | None = None
    ) -> None:
        require_runnable(Target.parse(binary.target))
        symbols = [binary.symbol] + [f"{binary.symbol}_prepare"] * (binary.state_bytes > 0)
        library = Library(binary.code, symbols)
        prepare = library[symbols[-1]] if binary.state_bytes else 0
        args = np.array([bound[p.name].ctypes.data if p.name in bound else 0 for p in binary.params] + [0])
        state = None
        if prepare and all(p.name in bound for p in binary.params if p.constant):
            state, scratch = map(allocate or _bytes, (binary.state_bytes, binary.scratch_bytes))
            args[-1] = state.ctypes.data
            if status := Entry(prepare)(args.ctypes.data, scratch.ctypes.data, launch_address()):
                raise_status(status)
            prepare = 0
        size, offset = invoke.block_layout(binary.scratch_bytes, binary.state_bytes if prepare else 0)
        record = np.array([library[binary.symbol], prepare, size, offset, 0])
        if (block := allocate(size) if allocate else None) is not None:
            record[-1] = block.ctypes.data
        else:
            weakref.finalize(library, _free_spare, record).atexit = False

        free = [(slot, p) for slot, p in enumerate(binary.params) if p.name not in bound]
        shapes = [np.array(p.shape, np.int64) for _, p in free]
        words = [record.ctypes.data, args.ctypes.data, len(args), len(free)]
        words += [sum(not p.is_output for _, p in free), id(np.ndarray), id(np.dtype(np.uint8))]
        dtypes = [numpy_dtype(p.dtype) for _, p in free]
        for (slot, p), shape, dtype in zip(free, shapes, dtypes):
            flags = shim.C_CONTIGUOUS | shim.ALIGNED | shim.WRITEABLE * p.is_output
            words += [slot, p.is_output, id(dtype.type), id(dtype), len(shape), shape.ctypes.data]
            words += [p.nbytes, flags]
        self._table = np.array(words, np.int64).tobytes()
        self._memory = library, dict(bound), state, block, args, record, shapes, dtypes
        self.call = self.shortcut(lambda *values: NotImplemented)

    def shortcut(self, general: Callable[..., Any]) -> Callable[..., Any]:
        closure = self._table, general, raise_status, self._memory
        function: Callable[..., Any] = _new_function(ctypes.addressof(_support()[1]), closure, None)
        return function


def _bytes(size: int) -> Array:
    return aligned_empty((size,), "uint8")


def _free_spare(record: Array) -> None:
    _free(int(record[-1]))
