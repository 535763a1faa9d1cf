"""Modules on a device, and across several."""

import numpy as np
import pytest

import tilewright as tw
from frontend.graphs import Graph
from gpu.checks import OPENCL
from tilewright.codegen.plan import Copy, HostCall, Launch
from tilewright.ir import builder as I
from tilewright.runtime.devices import accelerators
from tilewright.runtime.export import export
from tilewright.runtime.opencl import OpenCl

SHAPE = (2, 2, 3, 4)


def chain(*devices):
    """x + 1, then + 2, and so on, each on its device."""
    with I.ir_module() as frame:
        values, calls = [I.buffer(SHAPE, name=f"v{n}") for n in range(len(devices) + 1)], []
        for n, device in enumerate(devices):
            x = tw.placeholder(SHAPE, name="x")
            func = tw.prim_func([x, tw.compute(SHAPE, lambda *i: x[i] + (n + 1), name="y")])  # noqa: B023
            calls.append(I.decl_function(f"f{n}", func)(values[n], values[n + 1]))
            I.def_function(f"f{n}", func, device)
        I.decl_function("main")
        I.def_function("main", I.function([values[0], values[-1]], *calls))
    kernel, x = tw.build(frame.module, "llvm"), np.arange(48, dtype="float32").reshape(SHAPE)
    for _ in range(2):
        np.testing.assert_array_equal(*kernel(x).values(), x + sum(range(len(devices) + 1)))
    return kernel


def test_copies_are_inserted_where_the_device_or_the_memory_scope_changes(opencl, tmp_path):
    host, device, image = I.vdevice("llvm"), I.vdevice("opencl"), I.vdevice("opencl", 1, "global.texture")
    kernel = chain(host, device, device, image, I.vdevice("opencl", 2, "global.texture-weight"), None)
    kinds = [HostCall, Copy, Launch, Launch, Copy, Launch, Copy, Launch, Copy, HostCall]
    assert list(map(type, kernel.binary.plan.steps)) == kinds and "read_imagef" in kernel.source
    with pytest.raises(tw.BuildError, match="several devices"):
        export(kernel, "mixed", tmp_path)
    with pytest.raises(tw.BuildError, match="unknown memory scope of opencl 'texture'"):
        chain(I.vdevice("opencl", 0, "texture"))


def test_each_cpu_function_is_built_for_its_own_virtual_device():
    steps = chain(I.vdevice("llvm:threads=1"), I.vdevice("llvm:threads=3", 1)).binary.plan.steps
    assert [step.binary.threads for step in steps] == [1, 3]


def test_intermediates_whose_lives_are_apart_share_memory(opencl):
    assert len(chain(*[I.vdevice("opencl")] * 4).binary.plan.slots) == 4


def test_a_whole_model_runs_with_its_weights_uploaded_once(opencl, monkeypatch):
    g = Graph()
    x = g("Gather", g.random(9, 48), g.input(g.rng.integers(0, 9, (2,))))
    x = g("Relu", g("Conv", g("Reshape", x, [2, 3, 4, 4]), g.random(8, 3, 3, 3), g.random(8), pads=[1] * 4))
    x = g("Flatten", g("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]))
    y = g("Softmax", g("Gemm", x, g.random(5, 32), g.random(5), transB=1))
    kernel, moved = tw.build(tw.load_onnx(g.model(y)), OPENCL), []
    upload = OpenCl.upload
    monkeypatch.setattr(OpenCl, "upload", lambda *args: moved.append(args[2].nbytes) or upload(*args))
    np.testing.assert_allclose(*kernel(**g.feeds).values(), *g.expected(y), rtol=1e-4, atol=1e-5)
    assert moved == [16] and {type(step) for step in kernel.binary.plan.steps} == {Launch}


def test_identical_devices_resolve_alike_and_each_can_be_selected(opencl):
    device = accelerators("opencl")[0]
    assert device.resolved == tw.Target.parse("opencl").resolved() == device.resolved.resolved()
    assert dict(device.local.options) == dict(device.resolved.options) | {"device": "0"}
