import json
import random
from dataclasses import dataclass, replace
from itertools import permutations

import pytest

import tilewright as tw
from tilewright.space import (
    Context,
    Mutator,
    PostOrderApply,
    Postproc,
    ScheduleFn,
    ScheduleRule,
    SpaceUnion,
)
from tilewright.space.mutators import MutateComputeLocation, MutateNeighbour, MutateRedraw, MutateTileSize


def chain(names="abc", size=64):
    first = last = tw.placeholder((size, size), "float32", name="x")
    for name in names:
        last = tw.compute((size, size), lambda i, j, source=last: source[i, j] + 1.0, name=name)
    return tw.prim_func([first, last])


class Logs(ScheduleRule):
    def __init__(self, log, tag=""):
        self.log, self.tag = log, tag

    def apply(self, sch, block):
        self.log.append(f"{self.tag}{block.function}.{block.name}")
        return [sch]


class Forks(ScheduleRule):
    def apply(self, sch, block):
        other = sch.copy()
        other.split(other.get_loops(block)[0], [None, 4])
        return [sch, other]


class Tiles(ScheduleRule):
    def apply(self, sch, block):
        loop = sch.get_loops(block)[0]
        sch.split(loop, sch.sample_perfect_tile(loop, 3))
        return [sch]


def scripts(schedules):
    return [sch.func.script() for sch in schedules]


def test_blocks_are_visited_consumers_first_one_rule_after_another():
    log = []
    module = tw.IRModule({"main": chain("ab"), "other": chain("c")})
    [sch] = PostOrderApply([Logs(log, "1:"), Logs(log, "2:")]).generate(module, "llvm")
    assert log == ["1:main.b", "1:main.a", "1:other.c", "2:main.b", "2:main.a", "2:other.c"]
    assert sch.func is module["main"]


def test_a_whole_function_rule_gets_each_root_once():
    log = []
    rule = Logs(log)
    rule.whole_function = True
    PostOrderApply([rule]).generate(tw.IRModule({"main": chain(), "other": chain()}), "llvm")
    assert log == ["main.root", "other.root"]


def test_removed_blocks_are_skipped_and_new_ones_are_not_visited():
    class Changes(ScheduleRule):
        def apply(self, sch, block):
            assert block.name != "b"
            if block.name == "c":
                sch.compute_inline("b")
                sch.cache_write(block, 0, "global")
            return [sch]

    log = []
    [sch] = PostOrderApply([Changes(), Logs(log)]).generate(chain(), "llvm")
    assert log == ["main.c", "main.a"]
    assert len(sch.func.blocks) == 3


def test_forks_multiply_and_each_is_reached_by_its_decisions():
    space, func = PostOrderApply([Forks(), Tiles()]), chain()
    schedules = space.generate(func, "llvm")
    assert len(set(scripts(schedules))) == 8
    for sch in schedules:
        again = space.sample(func, "llvm", seed=99, decisions=sch.trace.named_decisions())
        replayed = tw.Trace.from_json(json.loads(json.dumps(sch.trace.to_json()))).apply(tw.Schedule(func))
        assert scripts([again, replayed]) == scripts([sch, sch])


def test_sampling_follows_one_branch_and_reaches_them_all():
    log, func = [], chain()
    space = PostOrderApply([Forks(), Logs(log)])
    assert len(set(scripts(space.sample(func, "llvm", seed) for seed in range(60)))) == 8
    assert len(log) == 60 * 3
    assert space.sample(func, "llvm", greedy=True).func is func


def test_decisions_are_blind_to_block_names():
    space = PostOrderApply([Forks(), Tiles()])
    one, other = (space.sample(chain(names), "llvm", 3).trace.named_decisions() for names in ("abc", "pqr"))
    assert one == other


@pytest.mark.parametrize("nothing", [[], None])
def test_a_rule_prunes_by_returning_nothing(nothing):
    class PrunesUnsplit(ScheduleRule):
        def apply(self, sch, block):
            return [sch] if len(sch.get_loops(block)) == 3 else nothing

    space = PostOrderApply([Forks(), PrunesUnsplit()])
    assert len(space.generate(chain(), "llvm")) == 1
    assert space.sample(chain(), "llvm", greedy=True) is None


def test_the_same_seed_gives_the_same_space():
    space = PostOrderApply([Forks(), Tiles()])
    first, again, other = (scripts(space.generate(chain(), "llvm", seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_a_plain_function_and_a_union_are_generators():
    def in_place(sch):
        sch.compute_inline("a")

    def forked(sch):
        return [sch, sch.copy()]

    func = chain("ab")
    assert [list(sch.func.blocks) for sch in ScheduleFn(in_place).generate(func)] == [["b"]]
    union = SpaceUnion([in_place, [forked, PostOrderApply([Forks()])]])
    schedules = union.generate(func)
    assert len(schedules) == 1 + 2 + 4
    for sch in schedules:
        assert scripts([union.sample(func, decisions=sch.trace.named_decisions())]) == scripts([sch])


def test_rules_get_a_resolved_context_and_clones_keep_their_own():
    space, one, other = PostOrderApply([Tiles()]), chain(), chain("z")
    space.generate(one, "llvm:threads=3")
    twin = space.clone()
    twin.generate(other, "llvm")
    assert space.rules[0].context.func is one and twin.rules[0].context.func is other
    assert {"cpu", "triple", "l1"} <= dict(space.rules[0].context.target.options).keys()
    assert space.rules[0].context.target.cpu.threads == 3


def test_a_frozen_dataclass_can_be_a_rule():
    @dataclass(frozen=True)
    class Split(ScheduleRule):
        name: str
        factor: int

        def apply(self, sch, block):
            sch.split(sch.get_loops(block)[0], [None, self.factor])
            return [sch]

    [sch] = PostOrderApply([Split("eights", 8)]).clone().generate(chain("a"))
    assert [loop.extent for loop in sch.func.paths["a"]] == [8, 8, 64]


def test_misuse_is_refused():
    class Answers(ScheduleRule):
        def apply(self, sch, block):
            return True

    func = chain("ab")
    with pytest.raises(ValueError, match="empty"):
        PostOrderApply([])
    with pytest.raises(ValueError, match="at least one"):
        SpaceUnion([])
    with pytest.raises(ValueError, match="expected a ScheduleRule"):
        PostOrderApply([Postproc()])
    with pytest.raises(ValueError, match="Answers must return a list of schedules"):
        PostOrderApply([Answers()]).generate(func)
    with pytest.raises(ValueError, match="two blocks called 'a'"):
        PostOrderApply([Tiles()]).generate(replace(func, body=func.body[:1] + func.body))


@pytest.mark.parametrize("base", [ScheduleRule, Postproc, Mutator])
def test_create_gives_the_default_list_of_a_known_kind(base):
    for kind in ("llvm", "hexagon", "llvm:threads=1"):
        parts = base.create(kind)
        assert parts and all(isinstance(part.clone(), base) for part in parts)
    with pytest.raises(ValueError, match=r"'lvm'.*hexagon, llvm"):
        base.create("lvm")


def sampled():
    sch = tw.Schedule(chain("ab"), seed=0, decisions={"width": 8})
    sch.choose("width", [1, 2, 4, 8, 16, 32, 64, 128, 256], [1, 1, 1, 1, 1, 1, 1, 1, 0])
    sch.choose("only", ["this"])
    sch.sample_perfect_tile(sch.get_loops("b")[0], 3, decision=[4, 4, 4])
    sch.sample_compute_location("a", decision=-1)
    return sch.trace


@pytest.mark.parametrize(
    ("mutator", "name", "values"),
    [
        (MutateNeighbour, "width", {2, 4, 16, 32}),
        (MutateRedraw, "width", {1, 2, 4, 16, 32, 64, 128}),
        (MutateComputeLocation, "SampleComputeLocation#3", {-2, 0, 1}),
        (MutateTileSize, "SamplePerfectTile#2", {*permutations((2, 4, 8)), *permutations((1, 4, 16))}),
    ],
)
def test_a_mutator_changes_one_decision(mutator, name, values):
    trace, part = sampled(), mutator()
    before = trace.named_decisions()
    part.initialize(Context(chain(), tw.Target("llvm"), random.Random(0)))
    results = [part.apply(trace).named_decisions() for _ in range(200)]
    assert {result[name] for result in results} == values
    assert all({**result, name: before[name]} == before for result in results)
    assert trace.named_decisions() == before
    assert mutator().apply(tw.Trace()) is None
