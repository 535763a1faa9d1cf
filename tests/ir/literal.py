"""An oracle that shares nothing with the library: run a test's script as Python, element by element."""

import ast
import builtins
import itertools
import math
import textwrap
from types import SimpleNamespace

import numpy as np


class Memory:
    """A buffer that starts as NaN, and for which a negative index is an error."""

    def __init__(self, shape, dtype="float32", **_):
        self.dtype, self.shape = dtype, shape if isinstance(shape, tuple) else (shape,)
        self.array = np.full(self.shape, np.nan)

    def __getitem__(self, at):
        assert np.all(np.asarray(at) >= 0), at
        value = self.array[at]
        return int(value) if "int" in self.dtype else value

    def __setitem__(self, at, value):
        assert np.all(np.asarray(at) >= 0), at
        self.array[at] = value


class _Plain(ast.NodeTransformer):
    """Turns blocks into `if` statements, and selects into Python's lazy ones."""

    def visit_With(self, node):
        self.generic_visit(node)
        if ast.unparse(node.items[0]) == "T.init()":
            return ast.If(ast.parse("not any(_terms)", mode="eval").body, node.body, [])
        tests = [s.value.args[0] for s in node.body if ast.unparse(s).startswith("T.where(")]
        start = ast.parse("_terms.clear()").body
        return ast.If(tests[0] if tests else ast.Constant(True), start + node.body, [])

    def visit_Call(self, node):
        self.generic_visit(node)
        return ast.IfExp(*node.args) if ast.unparse(node.func) in ("T.if_then_else", "T.Select") else node


def run(text, *inputs):
    """The last parameter of the script's function, after a call with `inputs` for the others."""
    terms = []

    def reduce(_, value):
        terms.append(value)
        return value

    def remap(kinds, values):
        terms.extend(value for kind, value in zip(kinds, values) if kind == "R")
        return values if len(values) > 1 else values[0]

    def loop(*bounds, **_):
        return range(*bounds)

    def grid(*extents):
        return itertools.product(*map(range, extents))

    def nothing(*_, **__):
        return None

    T = SimpleNamespace(
        prim_func=lambda f=None, **_: f or (lambda f: f),
        axis=SimpleNamespace(spatial=lambda _, v: v, S=lambda _, v: v, reduce=reduce, R=reduce, remap=remap),
        grid=grid,
        Cast=lambda dtype, x: int(x) if "int" in dtype else float(x),
        min_value=lambda _: -3.4e38,
        checked_index=lambda value, _: value,
        exp=math.exp,
        **dict.fromkeys(("Buffer", "alloc_buffer", "sblock_alloc_buffer"), Memory),
        **dict.fromkeys(("serial", "parallel", "vectorized", "unroll", "thread_binding"), loop),
        **dict.fromkeys(("func_attr", "sblock_attr", "where", "reads", "writes"), nothing),
        **{name: getattr(builtins, name) for name in ("min", "max", "abs")},
        **{"float32": float, "int32": int, "int64": int},
    )
    scope = {"T": T, "_terms": terms}
    tree = ast.fix_missing_locations(_Plain().visit(ast.parse(textwrap.dedent(text))))
    exec(compile(tree, "<test script>", "exec"), scope)
    function = scope[tree.body[-1].name]
    buffers = list(function.__annotations__.values())
    for buffer, array in zip(buffers, inputs):
        buffer.array[...] = array
    function(*buffers)
    return buffers[-1].array
