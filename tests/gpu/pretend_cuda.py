"""A stand-in for pycuda.driver, whose device is the CPU: a cubin stands for its CUDA C."""

import ctypes
import re
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tilewright.codegen.c import dialects, nvrtc
from tilewright.runtime import driver
from tilewright.runtime.arguments import aligned_empty
from tilewright.target import gpu

HEADER = Path(__file__).with_name("cuda_on_cpu.h")
FLAGS = ["-std=c++17", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-fsanitize=alignment"]


class Memory:
    def __init__(self, size):
        self.array = aligned_empty((size,), "uint8")

    def __int__(self):
        return self.array.ctypes.data


class Event:
    def record(self):
        self.at = time.perf_counter()

    def synchronize(self):
        pass

    def time_since(self, start):
        return (self.at - start.at) * 1e3


class Function:
    def __init__(self, cuda, entry):
        self.cuda, self.entry, self.most_shared = cuda, entry, 48 << 10
        entry.restype = ctypes.c_char_p

    def prepare(self, types):
        self.count = len(types)

    def set_attribute(self, attribute, value):
        self.most_shared = value

    def prepared_call(self, grid, block, *args, shared_size):
        assert self.cuda.depth and len(args) == self.count and shared_size <= self.most_shared
        self.cuda.log.append("launch")
        shape, pointers = np.array([*grid, *block, shared_size], np.int32), np.array(args, np.uint64)
        if fault := self.entry(*(ctypes.c_void_p(array.ctypes.data) for array in (shape, pointers))):
            raise RuntimeError(fault.decode())


class PretendCuda:
    Event = Event
    function_attribute = SimpleNamespace(MAX_DYNAMIC_SHARED_SIZE_BYTES=8)

    def __init__(self, patch, folder):
        self.folder, self.sources, self.libraries, self.depth, self.log = Path(folder), {}, {}, 0, []
        self.Context = self
        real = nvrtc.compile_cuda

        def remembered(source, arch):
            self.sources[(cubin := real(source, arch)).code] = source
            return cubin

        device = gpu.Attached(0, "pretend", gpu.describe_gpu("cuda", {"arch": "sm_90", "units": "2"}))
        patch.setattr(nvrtc, "compile_cuda", remembered)
        patch.setattr(gpu, "_cuda_devices", lambda: [device])
        patch.setattr("tilewright.runtime.cuda._FLUSH_BYTES", 64)
        patch.setitem(sys.modules, "pycuda.driver", self)
        driver._driver.cache_clear()

    def init(self):
        pass

    def Device(self, number):
        return SimpleNamespace(retain_primary_context=lambda: self)

    def push(self):
        self.depth += 1

    def pop(self):
        self.depth -= 1

    def synchronize(self):
        assert self.depth

    def mem_alloc(self, size):
        assert self.depth
        return Memory(size)

    def memcpy_htod(self, address, array):
        self.log.append("upload")
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def memcpy_dtoh(self, array, address):
        self.log.append("download")
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def memset_d8(self, address, value, count):
        self.log.append("flush")
        ctypes.memset(address, value, count)

    def module_from_buffer(self, code):
        if code not in self.libraries:
            self.libraries[code] = self._compile(self.sources[code])
        library = self.libraries[code]
        return SimpleNamespace(get_function=lambda name: Function(self, library[f"run_{name}"]))

    def _compile(self, source):
        for helper in (*dialects.PTX.values(), dialects.CUDA.helpers["tw_shared"]):
            source = source.replace(helper, "")
        for name, params in re.findall(r"^(tw_kernel_\d+)\((.*)\) \{", source, re.MULTILINE):
            kinds = [param.partition("*")[0] + "*" for param in params.split(", ")]
            args = ", ".join(f"({kind})a[{n}]" for n, kind in enumerate(kinds))
            source += f'extern "C" const char* run_{name}(const int* shape, void** args) '
            source += f"{{ return launch([](void** a) {{ {name}({args}); }}, shape, args); }}\n"
        path = self.folder / f"{len(self.libraries)}.so"
        command = ["g++", *FLAGS, "-fno-sanitize-recover", "-include", HEADER, "-x", "c++", "-", "-o", path]
        subprocess.run(command, input=source.encode(), check=True)
        return ctypes.CDLL(str(path))
