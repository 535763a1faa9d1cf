"""Loading objects into this process."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterable, Mapping

from llvmlite import binding

from tilewright.errors import BuildError

# A JIT never forgets a library's name and tables, so each serves only so many and is freed with the last.
_LIBRARIES_PER_JIT = 128
_serials = itertools.count()


@functools.lru_cache(maxsize=1)
def _jit(generation: int) -> binding.LLJIT:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def compile_quickly(text: str) -> bytes:
    """An object for this machine, unoptimised: for glue, where compiling takes longer than all its runs."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    with (
        target.create_target_machine(opt=0, reloc="pic", codemodel="small") as machine,
        binding.create_context() as context,
        binding.parse_assembly(text, context) as module,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        return bytes(machine.emit_object(module))


class Library:
    """Linked code, and the addresses of its `exports`. They are valid for as long as this object lives."""

    def __init__(self, code: bytes, exports: Iterable[str], imports: Mapping[str, int] | None = None) -> None:
        builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        serial = next(_serials)
        jit = _jit(serial // _LIBRARIES_PER_JIT)
        try:
            self._tracker = builder.link(jit, f"library{serial}")
        except RuntimeError as error:
            raise BuildError(f"the kernel's code cannot be loaded: {error}") from None
        weakref.finalize(self, _unload, self._tracker, jit).atexit = False

    def __getitem__(self, name: str) -> int:
        return int(self._tracker[name])


def _unload(tracker: binding.ResourceTracker, jit: binding.LLJIT) -> None:
    """Takes `jit` so that it outlives the tracker."""
    tracker.close()
