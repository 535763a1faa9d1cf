"""Textures on real OpenCL images, and changes of layout."""

import numpy as np
import pytest

import tilewright as tw
from gpu.checks import ADRENO, assert_computes, assert_right, blocked_conv, blocked_pool, sampled
from tilewright.ir import builder as I
from tilewright.space import LayoutTransform

pytestmark = pytest.mark.usefixtures("opencl")


def copy(shape, result, index, dtype="float32", into=None, name="te_layout_transform"):
    x = tw.placeholder(shape, dtype, name="x")
    return tw.prim_func([x, tw.compute(result, lambda *i: x[index(*i)].astype(into or dtype), name=name)])


def placed(func, scope):
    with I.ir_module() as frame:
        I.decl_function("main", func)
        I.def_function("main", func, I.vdevice(ADRENO, 0, scope))
    return frame.module


def in_images(func, scope):
    kernel = tw.build(placed(func, scope), ADRENO)
    assert_computes(lambda *inputs: tuple(kernel(*inputs).values()), func)
    return kernel


relayout = tw.ops.layout_transform
COPIES = {
    "to_blocked": (relayout((1, 8, 6, 8), "NCHW", "NCHW4c"), "global.texture", "write_imagef"),
    "from_blocked": (relayout((1, 2, 6, 8, 4), "NCHW4c", "NCHW"), "global.texture", "read_imagef"),
    "odd_channels": (relayout((1, 6, 5, 7), "NCHW", "NCHW4c"), "global.texture", "write_imagef"),
    "nhwc": (relayout((2, 3, 5, 8), "NHWC", "NHWC4c"), "global.texture-nhwc", "write_imagef"),
    "weights": (relayout((8, 3, 2, 4), "OIHW", "OIHW4o"), "global.texture-weight", "write_imagef"),
}


@pytest.mark.parametrize("name", COPIES)
def test_layouts_in_buffers_and_in_images(name):
    func, scope, access = COPIES[name]
    source = assert_right(LayoutTransform(use_op_name=False).apply(func, ADRENO), ADRENO).source
    assert "vload4" in source and "vstore4" in source
    assert access in in_images(func, scope).source


@pytest.mark.parametrize(
    ("func", "load", "store"),
    [
        (copy((3, 32), (3, 32), lambda i, j: (i, j), "float16", "float32"), "vload8", "vstore4"),
        (copy((3, 32), (3, 32), lambda i, j: (i, j), "float32", "float16"), "vload4", "vstore8"),
        (
            copy((2, 5, 8), (4, 5, 4), lambda c, i, v: (c // 2, i, c % 2 * 4 + v), "float16"),
            "vload4",
            "vstore4",
        ),
        (copy((1, 8, 3, 12), (1, 3, 12, 8), lambda n, h, w, c: (n, c, h, w)), "vload4", "vstore4"),
    ],
)
def test_each_side_has_its_own_width(func, load, store):
    source = assert_right(LayoutTransform().apply(tw.Schedule(func), ADRENO), ADRENO).source
    assert load in source and store in source


def test_it_declines_other_names_other_work_and_other_targets():
    unnamed = copy((8, 8), (8, 8), lambda i, j: (j, i), name="other")
    assert LayoutTransform().apply(unnamed, "adreno") is None
    assert LayoutTransform(use_op_name=False).apply(unnamed, "adreno") is not None
    for target in ("opencl", "llvm", "cuda"):
        assert LayoutTransform(use_op_name=False).apply(unnamed, target) is None
    for func in (tw.ops.add((8, 8)), tw.ops.softmax(4, 4), tw.ops.reduce((4, 4), 0)):
        assert LayoutTransform(use_op_name=False).apply(sch := tw.Schedule(func), "adreno") is None
        assert not sch.trace.instructions


def test_its_threads_fit_the_work_and_the_device_and_can_be_tuned():
    def threads(sch, target=ADRENO):
        return tw.build(sch, target).binary.plan.steps[0].block[0]

    small, large = (relayout((1, 4, n, n), "NCHW", "NCHW4c") for n in (4, 128))
    rule, narrow = LayoutTransform(use_op_name=False), "adreno:threads=64"
    assert [threads(rule.apply(func, ADRENO)) for func in (small, large)] == [4, 256]
    assert threads(rule.apply(large, narrow), narrow) == 64
    assert threads(sampled(large, ADRENO, s0_threads=32)) == 32


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_convolution_stages_its_operands_in_images(dtype):
    plan = assert_right(blocked_conv(dtype=dtype), ADRENO).binary.plan
    shapes = {(slot.image.layers, slot.image.height, slot.image.width) for slot in plan.slots if slot.image}
    assert shapes == {(2, 8, 8), (1, 2, 72)} and len(plan.steps) == 3


@pytest.mark.parametrize("func", [blocked_conv(size=5), blocked_pool()], ids=["conv", "pool"])
def test_convolution_and_pooling_from_image_to_image(func):
    kernel = in_images(func, "global.texture")
    assert len(kernel.binary.plan.steps) == 1 and "__global" not in kernel.source


def test_a_texture_is_written_in_whole_texels_or_not_at_all():
    sch = tw.Schedule(blocked_pool())
    sch.cache_read(*sch.func.blocks, 0, "global.texture")
    with pytest.raises(tw.BuildError, match="under a vector loop"):
        tw.build(sch, "adreno")


def test_other_work_falls_to_the_opencl_rules():
    func = tw.ops.matmul(m=32, n=32, k=32)
    sources = [tw.build(func, ADRENO.replace("adreno", kind)).source for kind in ("adreno", "opencl")]
    assert sources[0] == sources[1] and np.char.count(sources[0], "barrier")
