"""An OpenCL device, through pyopencl."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilewright.codegen.plan import Launch, Slot, Unit
from tilewright.errors import BuildError, TargetError
from tilewright.runtime.arguments import Array
from tilewright.runtime.driver import Launcher, Memory
from tilewright.target.gpu import pyopencl

MAX_QUEUED = 64
KEPT_PROGRAMS = 8  # a candidate is loaded once for each set of inputs, and again as a finalist


class OpenCl:
    dlpack_device: tuple[int, int] | None = None

    def __init__(self, device: Any) -> None:
        self.cl = cl = pyopencl()
        self.device, self.context = device, cl.Context([device])
        self.queue = cl.CommandQueue(self.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self._lock, self._process = threading.RLock(), os.getpid()
        self._built = functools.lru_cache(maxsize=KEPT_PROGRAMS)(self._build)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise TargetError("OpenCL cannot be used after a fork; start the process with spawn")
        with self._lock:
            yield

    def allocate(self, slot: Slot) -> Memory:
        cl, image = self.cl, slot.image
        if slot.nbytes > self.device.max_mem_alloc_size:
            raise TargetError(
                f"a tensor has {slot.nbytes} bytes; the device allows {self.device.max_mem_alloc_size}"
            )
        if image is None:
            return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, slot.nbytes)
        kind = cl.channel_type.FLOAT if image.dtype == "float32" else cl.channel_type.HALF_FLOAT
        description = cl.ImageDescriptor()
        description.image_type = cl.mem_object_type.IMAGE2D_ARRAY
        description.shape, description.pitches = (image.width, image.height, image.layers), (0, 0)
        description.num_mip_levels, description.num_samples, description.buffer = 0, 0, None
        form = cl.ImageFormat(cl.channel_order.RGBA, kind)
        return cl.Image(self.context, cl.mem_flags.READ_WRITE, form, desc=description)

    def part(self, memory: Memory, offset: int, nbytes: int) -> Memory:
        return memory.get_sub_region(offset, nbytes)

    def _whole(self, memory: Memory) -> dict[str, Any]:
        if not isinstance(memory, self.cl.Image):
            return {}
        return {"origin": (0, 0, 0), "region": (memory.width, memory.height, memory.array_size)}

    def upload(self, memory: Memory, array: Array) -> None:
        self.cl.enqueue_copy(self.queue, memory, array, **self._whole(memory))

    def download(self, memory: Memory, array: Array) -> None:
        self.cl.enqueue_copy(self.queue, array, memory, **self._whole(memory))

    def copy(self, source: Memory, target: Memory, nbytes: int) -> None:
        """At most one of them is an image, unless they pass through a buffer."""
        if self._whole(source) and self._whole(target):
            self.copy(source, between := self.allocate(Slot(0, nbytes)), nbytes)
            source = between
        whole = self._whole(source) or self._whole(target)
        self.cl.enqueue_copy(
            self.queue, target, source, **(whole | {"offset": 0} if whole else {"byte_count": nbytes})
        )

    def _build(self, source: str) -> Any:
        cl = self.cl
        exact = self.device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        options = ["-w"] + ["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(exact)
        try:
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                return cl.Program(self.context, source).build(options)
        except cl.Error as error:
            raise BuildError(f"the OpenCL driver refused the kernel: {str(error)[:2000]}") from None

    def load(self, unit: Unit, launches: Sequence[Launch]) -> Launcher:
        cl, program = self.cl, self._built(unit.source)
        kernels = {name: cl.Kernel(program, name) for name in {launch.kernel for launch in launches}}
        for launch in launches:
            most = kernels[launch.kernel].get_work_group_info(
                cl.kernel_work_group_info.WORK_GROUP_SIZE, self.device
            )
            if (threads := launch.block[0] * launch.block[1] * launch.block[2]) > most:
                raise TargetError(
                    f"a kernel has {threads} threads in a block; {self.device.name} can give it {most}"
                )

        def run(launch: Launch, args: Sequence[Memory]) -> Any:
            kernel = kernels[launch.kernel]
            for n, memory in enumerate(args):
                kernel.set_arg(n, memory)
            return cl.enqueue_nd_range_kernel(self.queue, kernel, launch.grid, launch.block, g_times_l=True)

        return run

    def finish(self) -> None:
        self.queue.finish()

    def time(self, call: Callable[[], list[Any]], calls: int, flush: bool) -> float:
        nanoseconds, events = 0, []
        for left in reversed(range(calls)):
            events += call()
            if len(events) >= MAX_QUEUED or not left:
                self.finish()
                nanoseconds += sum(event.profile.end - event.profile.start for event in events)
                events = []
        return max(nanoseconds, calls) * 1e-9
