"""Printed programs read back as they were."""

import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from ir import samples
from tilewright.ir import expr
from tilewright.ir.expr import Buffer, Load
from tilewright.ir.index import Var, lookup
from tilewright.ir.key import workload_key
from tilewright.ir.program import Definition, PrimFunc, nest
from tilewright.ir.script import print_func

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)
AXIS = Var("i", 4)
INPUTS = {
    dtype: Buffer(f"x_{dtype}", (4,), dtype) for dtype in ("float32", "float16", "int8", "uint64", "bool")
}


def function(value):
    out = Buffer("out", (4,), value.dtype)
    return PrimFunc((*INPUTS.values(), out), (nest("out", Definition(out, (AXIS,), (AXIS,), value)),))


@st.composite
def values(draw, dtype, depth=3):
    kind = "f" if "float" in dtype else "b" if dtype == "bool" else "i"
    form = draw(
        st.sampled_from(["constant", "load", "index"] + ["op", "op", "cast", "select", "gather"] * depth)
    )
    other = draw(st.sampled_from(list(INPUTS)))

    def below(of=dtype):
        return draw(values(of, depth - 1))

    if form == "op":
        name = draw(st.sampled_from([name for name, (_, kinds) in expr.OPS.items() if kind in kinds]))
        of = other if name in expr.COMPARISONS and kind == "b" else dtype
        return expr.cast(expr.op(name, *(below(of) for _ in range(expr.OPS[name][0]))), dtype)
    if form == "cast":
        return expr.cast(below(other), dtype)
    if form == "select":
        return expr.select(below("bool"), below(), below())
    if form == "gather":
        return Load(INPUTS[dtype], (lookup(below("int8"), 2) * draw(st.integers(1, 2)),))
    if form == "constant":
        return expr.const(draw(st.floats() if kind == "f" else st.integers(0, 127)), dtype)
    if form == "index" and kind != "f":
        index = AXIS.index * draw(st.integers(-2, 2)) // 2 + draw(st.integers(-1, 1))
        return expr.holds(index) if kind == "b" else expr.IndexValue(index, dtype)
    return Load(INPUTS[dtype], (AXIS.index,))


@quick
@given(st.sampled_from(list(INPUTS)).flatmap(values))
def test_any_value_reads_back_as_itself(value):
    func = function(value)
    assert workload_key(tw.parse(func.script())) == workload_key(func)


@quick
@given(
    st.lists(
        st.text("a1_ .\\'\"\n\r\0#{é名\u2028😀", max_size=4)
        | st.sampled_from(["T", "for", "range", '"""', "ﬁ", "a/b", "a_b"]),
        min_size=5,
        max_size=5,
    )
)
def test_any_name_stays_text(names):
    a, b, axis = Buffer(names[0], (4,), constant=True), Buffer(names[1], (4,)), Var(names[2], 4)
    body = nest(names[3] + "!", Definition(b, (axis,), (axis,), Load(a, (axis.index,))))
    func = tw.parse(PrimFunc((a, b), (body,), names[4] or "f", attrs={"note": names[0]}).script())
    assert [(p.name, p.constant) for p in func.params] == [(names[0], True), (names[1], False)]
    assert (list(func.blocks), func.name, func.attrs) == (
        [names[3] + "!"],
        names[4] or "f",
        {"note": names[0]},
    )


def test_scheduled_programs_read_back_exactly():
    refused = 0
    for seed, text in enumerate([*samples.PLAIN.values()] * 20):
        plain = tw.parse(text)
        func, inputs = samples.scheduled(plain, random.Random(seed)), samples.inputs(plain)
        try:
            back = tw.parse(func.script())
        except tw.ProgramError:  # such as a tile whose unused margin reads unwritten elements
            refused += 1
            continue
        assert back.script() == func.script()
        for program in (func, back):
            np.testing.assert_array_equal(tw.reference(program, *inputs), tw.reference(plain, *inputs))
    assert refused <= 5


def test_what_the_text_leaves_out_is_worked_out_again():
    sch = tw.Schedule(tw.parse(samples.PLAIN["padded convolution"]))
    _, i, r, _ = sch.get_loops(sch.get_block("Y"))
    sch.compute_at("P", i)
    sch.decompose_padding("P", sch.get_loops(sch.get_block("P"))[2])
    sch.decompose_reduction("Y", r)
    back = tw.parse(sch.func.script())
    found = {name: (b.initialises, [var.name for var in b.repeats]) for name, b in back.blocks.items()}
    assert found == {
        "P_pad_const": (True, ["i"]),
        "P": (False, ["i"]),
        "Y_init": (True, []),
        "Y": (False, []),
    }
    assert back.blocks["Y"].definition.init == expr.const(0, "float32")


def test_shared_values_are_printed_once():
    value = Load(INPUTS["float32"], (AXIS.index,))
    for _ in range(80):
        value = expr.op("max", value, expr.op("neg", value))
    text = function(value).script()
    assert len(text) < 10_000
    func = tw.parse(text)
    assert func.script() == text and workload_key(func) == workload_key(function(value))
    inputs = [np.arange(-2, 2).astype(dtype) for dtype in INPUTS]
    assert tw.reference(func, *inputs).tolist() == [2, 1, 0, 1]


def test_pointing_at_loops_and_blocks():
    func = tw.parse(samples.PLAIN["matmul and relu"])
    lines = print_func(func, [func.paths["C"][1].var, "D"]).splitlines()
    marked = [(above, line) for above, line in zip(lines, lines[1:]) if "^" in line]  # noqa: RUF007
    assert [above.strip() for above, _ in marked] == ["for j in range(5):", 'with T.sblock("D"):']
    assert all(len(above) == len(line) for above, line in marked)


def test_an_attribute_that_text_cannot_hold_is_refused():
    with pytest.raises(tw.ProgramError, match="type object"):
        replace(tw.parse(samples.PLAIN["stencils"]), attrs={"x": object()}).script()
