"""What scripts mean, and what is refused."""

import random

import numpy as np
import pytest

import support
import tilewright as tw
from ir import literal, samples
from ir.samples import script
from tilewright.ir.key import workload_key

SCRIPTS = samples.PLAIN | samples.FORMS


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_means_what_running_it_would(name):
    func = tw.parse(SCRIPTS[name])
    inputs = samples.inputs(func)
    expected = literal.run(SCRIPTS[name], *inputs)
    np.testing.assert_array_equal(tw.reference(func, *inputs), expected)
    np.testing.assert_array_equal(literal.run(func.script(), *inputs), expected)
    assert tw.parse(func.script()).script() == func.script()


@pytest.mark.parametrize("name", SCRIPTS)
def test_generated_code_agrees_with_the_reference(name):
    func = tw.parse(SCRIPTS[name])
    inputs = samples.inputs(func)
    for program in (tw.Schedule(func), func):
        np.testing.assert_array_equal(tw.build(program, "llvm")(*inputs), tw.reference(func, *inputs))


def test_a_damaged_script_is_refused_or_means_what_running_it_would():
    rng, outcomes = random.Random(0), []
    texts = [samples.scheduled(tw.parse(text), rng, 4).script() for text in [*samples.PLAIN.values()] * 4]
    for text in [*texts, *SCRIPTS.values()] * 5:
        text = samples.damaged(text, rng)
        try:
            func = tw.parse(text)
            result = tw.reference(func, *samples.inputs(func))
        except (tw.ProgramError, IndexError):
            outcomes.append("refused")
            continue
        np.testing.assert_allclose(result, literal.run(text, *samples.inputs(func)), 1e-5, err_msg=text)
        outcomes.append("accepted")
    assert min(outcomes.count("refused"), outcomes.count("accepted")) > 40


def test_every_peer_script_parses_in_both_spellings():
    support.needs((support.SHARED / "peer").is_dir(), "../shared/peer is absent")
    paths = sorted(support.SHARED.glob("peer/*/*.py"))
    assert paths
    for path in paths:
        text = path.read_text()
        old = text.replace("(s_tir=True)", "").replace("sblock_alloc", "alloc").replace("sblock", "block")
        printed = tw.parse(text).script()
        assert tw.parse(old).script() == tw.parse(printed).script() == printed


def test_the_older_spelling():
    func = tw.parse(samples.OLD_SPELLING)
    assert [(p.name, p.shape) for p in func.params] == [("A", (3, 4)), ("B", (3, 4))]
    assert (func.name, func.attrs, func.annotations) == ("scale", {"level": 2}, {"unroll": 16})
    outer, inner = func.paths["B"]
    assert (outer.annotations, inner.thread) == ({"hint": [1, "a"]}, "threadIdx.x")
    (a,) = samples.inputs(func)
    np.testing.assert_array_equal(tw.reference(func, a), 2 * abs(a))


def test_plain_loops_become_one_nest_for_each_buffer():
    func = tw.parse(samples.PLAIN["row maximum"])
    assert {name: len(path) for name, path in func.paths.items()} == {"M": 2, "S": 2, "Y": 2}
    assert func.blocks["M"].definition.reducer == "max" and len(func.body) == 3


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\n\n"),
        lambda text: "# note\n" + "".join("    " + line for line in text.splitlines(keepends=True)),
        lambda text: text.replace("    ", "\t").rstrip(),
    ],
)
def test_text_as_people_save_it(saved):
    text = samples.PLAIN["matmul and relu"]
    assert workload_key(tw.parse(saved(text))) == workload_key(tw.parse(text))


def test_nothing_is_executed(tmp_path):
    target = tmp_path / "made"
    call = f"open({str(target)!r}, 'w')"
    for text in (f"{call}\n", f"N = {call}\n", script("A 1", call), script("A 1", f"A[0] = {call}")):
        with pytest.raises(tw.ProgramError):
            tw.parse(text)
    assert not target.exists()


def block(loops, axes, *lines, name="B"):
    return f"for {loops}:\n with T.block({name!r}):\n  {axes}\n" + "".join(f"  {line}\n" for line in lines)


EACH = "i in range(4)", "v = T.axis.S(4, i)"
SUM = "with T.init(): B[v] = 0", "B[v] += A[r]"
TEMP = "C = T.alloc_buffer((4,))\n"
REFUSALS = [
    (3, "invalid syntax", "B[0] = = 1"),
    (4, "unknown function 'sqr'; did you mean 'sqrt'", "for i in range(4):\n B[i] = T.sqr(A[i])"),
    (4, "unknown name 'j'", "for i in range(4):\n B[i] = A[j]"),
    (4, "wrong arguments for max", "for i in range(4):\n B[i] = T.max(A[i])"),
    (4, "2 indices", "for i in range(4):\n B[i] = A[i, 0]"),
    (4, "index must be an integer", "for i in range(4):\n B[i] = A[A[i]]"),
    (4, "ambiguous", "for i in range(4):\n B[i] = A[i / 2]"),
    (4, "divided by zero", "for i in range(4):\n B[i] = A[i // 0]"),
    (3, "While statement", "while True:\n pass"),
    (3, "symbolic sizes", "n = T.int64()"),
    (3, "at least 1", "for i in range(0):\n B[i] = 0"),
    (4, "out of bounds", "for i in range(4):\n B[i] = A[i + 1]"),
    (4, "stay in range", "for i in range(5):\n B[i] = 0"),
    (4, "only 3 of the 4", "for i in range(3):\n B[i] = A[i]"),
    (4, "in place", "for i in range(4):\n B[i] = B[i] + A[i]"),
    (4, "scans", "for i in range(1, 4):\n B[i] = B[i - 1] + A[i]"),
    (4, "scatters", "for i in range(4):\n B[T.int32(A[i])] = 1"),
    (4, "once only", "for i, j in T.grid(2, 3):\n B[i + j] = A[i]"),
    (4, "overwrites the same element", "for i, j in T.grid(4, 4):\n B[i] = A[j]"),
    (4, "no start value", "for i, j in T.grid(4, 4):\n B[i] += A[j]"),
    (6, "accumulate in a buffer", "for i in range(4):\n s = 0.0\n for j in range(4):\n  s = s + A[j]"),
    (7, "holds one of", "for i in range(4):\n B[i] = 0\n s = B[i]\n for j in range(4):\n  B[i] = s + A[j]"),
    (5, "never written", TEMP + "for i in range(4):\n B[i] = C[i]"),
    (5, "before it is written", TEMP + "for i in range(4):\n B[i] = C[i]\n C[i] = A[i]"),
    (6, "same iteration", TEMP + "for i in range(4):\n C[i] = A[i]\n B[i] = C[3 - i]"),
    (7, "not written earlier", TEMP + "for i in range(3):\n C[i] = A[i]\nfor i in range(4):\n B[i] = C[i]"),
    (6, "before 'C_1' has finished", TEMP + "for i in range(4):\n C[i] = 0\n B[i] = C[i]\n C[i] = A[i]"),
    (8, "still reducing", TEMP + "for i in range(4):\n C[i] = 0\n for k in range(4):\n  C[i] += A[k]\n"
        "  with T.block('B'): v = T.axis.S(4, i); B[v] = C[v]"),
    (8, "two blocks are called 'B'", block(*EACH, "B[v] = 0") * 2),
    (6, "do not nest", block(*EACH, "with T.block('inner'): B[v] = 0")),
    (5, "unknown kind of axis", block(EACH[0], "v = T.axis.scan(4, i)", "B[v] = 0")),
    (7, "3 of the 4 terms", block("i, k in T.grid(4, 3)", "v = T.axis.S(4, i); r = T.axis.R(4, k)", *SUM)),
    (7, "more than once", block("i, k, n in T.grid(4, 4, 2)", "v, r = T.axis.remap('SR', [i, k])", *SUM)),
    (6, "cannot be parallel", "for i in range(4):\n B[i] = 0\n for k in T.parallel(4):\n  B[i] += A[k]"),
    (6, "write the same elements", block("i in T.parallel(8)", "v = T.axis.S(4, i % 4)", "B[v] = A[v]")),
    (3, "two elements in one place", "C = T.alloc_buffer((4,), index_map=lambda i: (i // 2,))"),
    (3, "cannot hold a Lambda", "T.func_attr({'f': lambda: 0})"),
    (2, "writes none", "pass"),
]  # fmt: skip


@pytest.mark.parametrize(("line", "cause", "body"), REFUSALS, ids=[row[1] for row in REFUSALS])
def test_refusals_name_file_line_and_cause(line, cause, body):
    with pytest.raises(tw.ProgramError, match=rf"^kernel\.py:{line}: .*{cause}"):
        tw.parse(script("A 4, B 4", body), "kernel.py")


def chain(start, step, count):
    return "for i in range(4):\n " + f"x = {start}\n " + f"x = {step}\n " * count + "B[i] = A[x]"


LIMITS = {
    "characters": "# " + "x" * 1_000_000,
    "nested parentheses": "B[0] = " + "(" * 5000 + "1" + ")" * 5000,
    "levels in an expression": "B[0] = " + " + ".join(["A[0]"] * 300),
    "nested too deeply": "B[0] = " + "-" * 50_000 + "1",
    "200 levels": chain("A[i]", "x + 1", 300),
    "terms in an index": chain("i", "T.min(x * 3 % 7, x * 5 % 11)", 50),
    "operations in a computed index": chain("T.int32(A[i])", "x * x", 50),
    "items in a tuple": chain("(1, 1)", "(x, x)", 50),
    "64 bits": chain("3", "x ** 60", 50),
    "unrolled copies": "for i in T.unroll(10**9):\n B[0] = 0",
    "dimensions": f"C = T.alloc_buffer({(1,) * 17})",
    "elements in a buffer": "C = T.alloc_buffer((2**30, 2**30))",
    "nested loops": f"for {', '.join(f'i{n}' for n in range(200))} in T.grid{(1,) * 200}:\n B[0] = 0",
    "points": block("i, j in T.grid(2**20, 2**20)", "v = T.axis.S(4, (i * 3 + j) % 4)", "B[v] = 0"),
}


@pytest.mark.parametrize("cause", LIMITS)
def test_limits(cause):
    with pytest.raises(tw.ProgramError, match=cause):
        tw.parse(script("A 4, B 4", LIMITS[cause]))


def test_an_index_that_a_select_does_not_keep_in_range_is_checked_at_run_time():
    func = tw.parse(script("A 4, B 4", "for i in range(4):\n B[i] = T.if_then_else(A[i] > 0, A[i + 1], 0)"))
    assert "T.checked_index" in func.script()
    assert tw.reference(func, np.float32([1, 2, 3, -1])).tolist() == [2, 3, -1, 0]
    with pytest.raises(IndexError, match=r"into A is outside range\(4\)"):
        tw.reference(func, np.float32([1, 2, 3, 4]))


def test_huge_tiled_programs_are_verified_without_visiting_their_points():
    sch = tw.Schedule(tw.ops.matmul(m=50_001, n=50_001, k=50_001))
    (name,) = sch.func.blocks
    i, j, _ = sch.get_loops(sch.get_block(name))
    (io, ii), (jo, ji) = sch.split(i, [None, 8]), sch.split(j, [None, 32])
    sch.reorder(io, jo, ii, ji)
    sch.reverse_compute_at(sch.cache_write(name, 0, "local"), jo)
    sch.parallel(sch.fuse(io, jo))
    sch.decompose_reduction(name, ii)
    assert tw.parse(sch.func.script()).script() == sch.func.script()
