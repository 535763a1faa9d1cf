"""What code generation needs to know about a CUDA or OpenCL device: from options, or from the device."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tilewright.errors import TargetError, unknown

CUDA_KEYS = ("arch", "device", "units", "shared", "l2")
OPENCL_KEYS = ("arch", "device", "units", "shared", "threads", "type", "fp64", "image", "layers")
# Shared memory that a block may opt in to, in KiB. Other architectures get what all of them have.
_CUDA_SHARED = {70: 96, 72: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}
_WORDS = {"l2": ("warm", "flush"), "type": ("gpu", "cpu")}
_MULTIPROCESSORS, _MAJOR, _MINOR, _SHARED_OPT_IN = 16, 75, 76, 97


@dataclass(frozen=True)
class Gpu:
    """`threads` and `shared` (bytes) are the most that one block may use; `units` run blocks side by side.

    `image` is the most texels along a side of an image, and 0 without images. The defaults are modest.
    """

    api: str
    arch: str
    units: int = 16
    shared: int = 16384
    threads: int = 256
    type: str = "gpu"
    fp64: int = 0
    image: int = 8192
    layers: int = 2048
    l2: str = "warm"

    @property
    def capability(self) -> int:
        """90 for sm_90, and 0 on OpenCL."""
        return int(re.sub(r"\D", "", self.arch)) if self.api == "cuda" else 0

    def options(self) -> dict[str, str]:
        keys = CUDA_KEYS if self.api == "cuda" else OPENCL_KEYS
        return {key: str(getattr(self, key)) for key in keys if key != "device"}


@dataclass(frozen=True)
class Attached:
    """A device of this machine. `number` selects it, as `device=NUMBER`."""

    number: int
    name: str
    gpu: Gpu
    handle: Any = None


def api_of(kind: str) -> str:
    return "cuda" if kind.startswith("cuda") else "opencl"


def describe_gpu(kind: str, options: Mapping[str, str]) -> Gpu:
    """With `arch`, no device is needed. Without it, what the options leave out is read from the device."""
    given = {key: _checked(key, value) for key, value in options.items()}
    given.pop("device", None)
    if "arch" not in given:
        base = choose(kind, options).gpu
    elif api_of(kind) == "cuda":
        if not re.fullmatch(r"sm_[1-9]\d{1,2}[af]?", arch := options["arch"]):
            raise TargetError(f"arch must be like sm_90, not {arch!r}")
        base = _cuda(arch, 80, 0)
        base = replace(base, shared=_CUDA_SHARED.get(base.capability, 48) << 10)
    else:
        base = Gpu("opencl", options["arch"])
    return replace(base, **given)


def _checked(key: str, value: str) -> Any:
    if key in _WORDS and value not in _WORDS[key]:
        raise TargetError(unknown(f"value of {key}", value, _WORDS[key]))
    if key == "arch" or key in _WORDS:
        return value
    least = int(key in ("units", "threads"))
    if not re.fullmatch(r"\d{1,12}", value) or int(value) < least:
        raise TargetError(f"{key} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def choose(kind: str, options: Mapping[str, str]) -> Attached:
    """The device that `device=` names; otherwise the first of that `arch`, or the first of all."""
    found = attached(kind)
    if "device" not in options:
        return min(found, key=lambda device: device.gpu.arch != options.get("arch"))
    for device in found:
        if device.number == _checked("device", options["device"]):
            return device
    listed = ", ".join(f"{device.number} ({device.name})" for device in found)
    raise TargetError(f"there is no {kind} device {options['device']}; this machine has {listed}")


def attached(kind: str) -> list[Attached]:
    """The devices that can run this kind, GPUs first. With none, the error says what to install."""
    found = _cuda_devices() if api_of(kind) == "cuda" else _opencl_devices()
    if not (found := [device for device in found if kind != "adreno" or device.gpu.image]):
        raise TargetError("adreno needs an OpenCL device with images, and none here has them; use opencl")
    return found


def _cuda(arch: str, units: int, shared: int) -> Gpu:
    return Gpu("cuda", arch, units, shared, threads=1024, fp64=1, image=0, layers=0)


@functools.cache
def _cuda_devices() -> list[Attached]:
    advice = "To build without one, name its architecture, as in cuda:arch=sm_90"
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        raise TargetError(
            f"there is no CUDA device: install NVIDIA's driver, and Tilewright's extra `cuda`. {advice}"
        ) from None
    count, found = ctypes.c_int(), []
    if (code := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) or not count.value:
        raise TargetError(f"NVIDIA's driver finds no CUDA device (its status is {code}). {advice}")
    for number in range(count.value):
        device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
        driver.cuDeviceGet(ctypes.byref(device), number)
        driver.cuDeviceGetName(name, len(name), device)
        values = {key: ctypes.c_int() for key in (_MAJOR, _MINOR, _MULTIPROCESSORS, _SHARED_OPT_IN)}
        for key, value in values.items():
            driver.cuDeviceGetAttribute(ctypes.byref(value), key, device)
        major, minor, units, shared = (value.value for value in values.values())
        found.append(Attached(number, name.value.decode(), _cuda(f"sm_{major}{minor}", units, shared)))
    return found


def pyopencl() -> Any:
    os.environ.setdefault("PYOPENCL_NO_CACHE", "1")  # candidates are built once, and would fill its cache
    try:
        import pyopencl
    except ImportError:
        raise TargetError("OpenCL needs pyopencl: pip install pyopencl") from None
    return pyopencl


@functools.cache
def _opencl_devices() -> list[Attached]:
    cl, devices = pyopencl(), []
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    for platform in platforms:
        try:
            devices += platform.get_devices()
        except cl.Error:  # a driver whose hardware is absent
            continue
    if not devices:
        raise TargetError(
            "there is no OpenCL device: install your GPU's OpenCL driver, or pocl-opencl-icd to use the CPU. "
            "To build without one, use opencl:arch=generic"
        )
    devices.sort(key=lambda device: not device.type & cl.device_type.GPU)
    return [Attached(n, d.name.strip(), _opencl(d, cl), d) for n, d in enumerate(devices)]


def _opencl(device: Any, cl: Any) -> Gpu:
    images = bool(device.image_support)
    return Gpu(
        "opencl",
        arch=re.sub(r"[^a-z0-9]+", "-", device.name.lower()).strip("-") or "generic",
        units=device.max_compute_units,
        shared=device.local_mem_size,
        threads=min(device.max_work_group_size, *device.max_work_item_sizes[:2]),
        type="gpu" if device.type & cl.device_type.GPU else "cpu",
        fp64=int("cl_khr_fp64" in device.extensions),
        image=min(device.image2d_max_width, device.image2d_max_height) if images else 0,
        layers=device.image_max_array_size if images else 0,
    )
