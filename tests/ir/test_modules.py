"""The module builder, and modules as text."""

import numpy as np
import pytest

import tilewright as tw
from ir import samples
from tilewright.ir import builder as I
from tilewright.ir.module import VDevice

SQUARE = tw.parse(samples.script("A 6, B 6", "for i in range(6):\n B[i] = A[i] * A[i]"))
X, H, Y = (I.buffer(shape, name=name) for name, shape in [("x", (2, 3)), ("h", 6), ("y", 6)])
DATA = np.arange(6, dtype="float32").reshape(2, 3)


def test_a_function_calls_one_that_is_defined_later():
    with I.ir_module() as frame:
        I.module_global_infos(
            {"vdevice": [I.vdevice("cuda"), I.vdevice("llvm")], "x": [I.dummy_global_info()]}
        )
        square = I.decl_function("a/square", SQUARE)
        I.decl_function("main")
        assert I.lookup_name("main") and not I.lookup_name("other")
        I.def_function("main", I.function([tw_x := tw.placeholder((2, 3)), Y], square(tw_x, H), square(H, Y)))
        I.def_function("a/square", SQUARE, vdevice=I.lookup_vdevice("llvm", 0))
    back = tw.parse(frame.module.script())
    assert back.script() == frame.module.script()
    for module in (frame.module, back):
        assert module["a/square"].attrs["vdevice"] == VDevice("llvm")
        np.testing.assert_array_equal(tw.reference(module, DATA), DATA.ravel() ** 4)


def test_a_module_script():
    module = tw.parse(samples.MODULE)
    assert (list(module), module.attrs) == (["main", "square"], {"version": 3})
    assert module["square"].attrs["vdevice"] == VDevice("llvm:threads=1", 1, "local")
    assert tw.parse(module.script()).script() == module.script()
    np.testing.assert_array_equal(tw.build(module, "llvm")(DATA)["Y"], DATA.ravel() ** 4)
    np.testing.assert_array_equal(tw.reference(module, DATA), DATA.ravel() ** 4)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("cls.square", "cls.main", ":11: recursion is not supported: main -> main"),
        ("cls.square", "cls.sqare", ":11: .*did you mean 'square'"),
        ("(X, H)", "(X)", ":11: square takes 2"),
        ("(X, H)", "(H, H)", ":11: .*another argument"),
        ("(X, H)", "(X, Y)", ":12: .*nothing else may write it"),
        ("(3, 2)", "(3, 2), index_map=lambda i, j: (j, i)", ":11: .*own layout"),
        ("(3, 2)", "(3, 3)", ":11: B of square is float32"),
        ('"llvm", 1)', '"cuda", 0)', ":16: unknown kind of virtual device 'cuda'"),
    ],
)
def test_faults_in_a_module_script(old, new, cause):
    with pytest.raises(tw.ProgramError, match=cause):
        tw.parse(samples.MODULE.replace(old, new))


def test_attributes_are_overwritten_only_when_allowed():
    with I.ir_module() as frame:
        I.module_attrs({"a": 1})
        for overwrite in (
            lambda **how: I.module_attrs({"a": 2}, **how),
            lambda **how: I.module_set_attr("a", 3, **how),
        ):
            with pytest.raises(tw.ProgramError, match="allow_overwrite"):
                overwrite()
            overwrite(allow_overwrite=True)
        I.module_set_attr("b", 4)
        assert (I.module_get_attr("a"), I.module_get_attr("missing")) == (3, None)
    assert frame.module.attrs == {"a": 3, "b": 4}


def mutual():
    f, g = I.decl_function("f", SQUARE), I.decl_function("g", SQUARE)
    I.def_function("f", I.function([H, Y], g(H, Y)))
    I.def_function("g", I.function([H, Y], f(H, Y)))


MISUSES = {
    "already declared": lambda: [I.decl_function("f"), I.decl_function("f")],
    "must be a PrimFunc": lambda: I.decl_function("f", print),
    "declare a function before": lambda: I.def_function("f", SQUARE),
    "already defined": lambda: [
        I.decl_function("f"),
        I.def_function("f", SQUARE),
        I.def_function("f", SQUARE),
    ],
    "never defined": lambda: I.decl_function("f"),
    "but defined as": lambda: [
        I.decl_function("f", SQUARE),
        I.def_function("f", tw.ops.matmul(m=1, n=1, k=1)),
    ],
    "without a signature": lambda: I.decl_function("f")(X, Y),
    "never written": lambda: I.function([X, Y], I.decl_function("f", SQUARE)(H, Y)),
    "is int8": lambda: I.decl_function("f", SQUARE)(I.buffer(6, "int8"), Y),
    "recursion": mutual,
    "do not nest": lambda: I.ir_module().__enter__(),
    "already set": lambda: [I.module_global_infos({"x": []}), I.module_global_infos({})],
    "must map names": lambda: I.module_global_infos({"vdevice": ["llvm"]}),
    "no virtual devices": lambda: I.lookup_vdevice("llvm", 0),
    "no virtual device 1": lambda: [
        I.module_global_infos({"vdevice": [I.vdevice()]}),
        I.lookup_vdevice("llvm", 1),
    ],
}


@pytest.mark.parametrize("cause", MISUSES)
def test_misuse(cause):
    with pytest.raises(tw.ProgramError, match=cause), I.ir_module() as frame:
        MISUSES[cause]()
    with pytest.raises(tw.ProgramError, match="no module is open"):
        I.lookup_name("f")
    with pytest.raises(tw.ProgramError, match="without error"):
        _ = frame.module
