"""The search against made-up timings, so that nothing is compiled and nothing is noisy unless it is meant."""

import gc
import json
import statistics
import sys

import pytest

import tilewright as tw
from tilewright.search import CostModel, RandomSampling, SearchStrategy
from tilewright.search.generator import Generator, SearchParts
from tilewright.search.trial import Built, Trial
from tilewright.space import Mutator, Postproc, ScheduleRule

FUNC = tw.ops.matmul(m=16, n=16, k=16)
IDEAL = (1, 6, 2, 7, 4, 5)


class Knobs(ScheduleRule):
    whole_function = True

    def __init__(self, count=6, options=8):
        self.count, self.options = count, options

    def apply(self, sch, block):
        sch.annotate(block, "knobs", [sch.choose(f"k{n}", range(self.options)) for n in range(self.count)])
        return [sch]


def latency(decisions):
    return 1 + sum(abs(decisions.get(f"k{n}", 0) - ideal) for n, ideal in enumerate(IDEAL)) / 5


def make(rule=None, seed=0, history=(), neighbours=(), **parts):
    parts = SearchParts(**{"rules": [rule or Knobs()], "postprocs": [], "baseline": False} | parts)
    return Generator(FUNC, "llvm", parts, seed, history, neighbours)


def run(generator, count, timing=latency):
    candidates, trials = [], []
    while len(trials) < count and (
        batch := generator.ask(min(8, count - len(trials)), None, len(trials) / count)
    ):
        told = [
            Built(c, None).trial("rule_error", error=c.error)
            if c.error
            else Built(c, None).trial("ok", timing(c.decisions))
            for c in batch
        ]
        generator.tell(told)
        candidates, trials = candidates + batch, trials + told
    return candidates, trials


def best_after(count, seeds, **parts):
    found = []
    for seed in range(seeds):
        with make(seed=seed, **parts) as generator:
            run(generator, count)
            found.append(generator.best_s)
    return statistics.mean(found)


def test_the_default_schedule_comes_first_then_the_neighbours():
    [near] = make(seed=5).ask(2)[1:]
    generator = make(neighbours=[near.trace, {"k0": 100, "gone": 1}], baseline=True)
    default, first, second = generator.ask(3)
    replayed = tw.Trace.from_json(json.loads(default.trace)).apply(tw.Schedule(FUNC))
    assert default.origin == "default"
    assert tw.build(replayed).source == tw.build(FUNC).source
    assert (first.origin, first.decisions) == ("warm", near.decisions)
    assert second.decisions["k0"] == 7


def test_a_seed_fixes_the_search():
    first, again, other = ([c.trace for c in run(make(seed=seed), 40)[0]] for seed in (1, 1, 2))
    assert first == again != other
    assert len(set(first)) == 40


def test_evolution_beats_random_sampling():
    assert best_after(120, 4) + 0.3 < best_after(120, 4, strategy=RandomSampling)


def test_a_cost_model_steers_what_is_built_and_can_see_schedules():
    class Oracle(CostModel):
        oversample = 6

        def predict(self, proposals):
            return [latency(proposal.schedule.trace.named_decisions()) for proposal in proposals]

    assert best_after(48, 3, cost_model=Oracle) + 0.2 < best_after(48, 3)


def test_a_lucky_timing_loses_the_lead_when_timed_again():
    generator = make()
    candidates, _ = run(generator, 16)
    [lucky] = generator.ask(1)
    generator.tell([Built(lucky, None).trial("ok", generator.best_s * 0.9)])
    assert generator.doubtful(1) == [lucky]
    generator.tell([Built(lucky, None).trial("ok", generator.best_s * 1.5)])
    assert generator.finalists(1) == [min(candidates, key=lambda c: latency(c.decisions))]
    generator.tell([Built(lucky, None).trial("wrong_result")])
    assert lucky not in generator.finalists(100)


@pytest.mark.parametrize("seed", range(3))
def test_a_small_space_is_covered_then_exhausted_whatever_its_weights(seed):
    def skewed(sch):
        first = sch.choose("first", range(4), [1, 1e-3, 1e-6, 1e-9])
        rest = [sch.choose(f"then{n}", ["a", "b"], [1, 1e-6]) for n in range(first)]
        sch.annotate("root", "knobs", [first, *rest])

    generator = make(rules=None, space=skewed, seed=seed)
    assert len(run(generator, 1000)[0]) == 1 + 2 + 4 + 8
    assert "has been tried" in generator.exhausted


def test_decisions_that_change_nothing_and_equal_binaries_are_no_trials():
    generator = make(rules=None, space=lambda sch: [sch] * bool(sch.choose("idle", range(1, 50))))
    assert len(run(generator, 100)[0]) == 1
    generator = make(history=[Trial("[[],[]]", "ok", 1.0, digest="old")])
    kept = generator.screen(
        Built(c, None, digest=d) for c, d in zip(generator.ask(4), ("x", "x", "old", None))
    )
    assert [item.digest for item in kept] == ["x", None]
    assert generator.screen(Built(c, None, digest="x") for c in generator.ask(60)) == []
    assert "compiled to code already tried" in generator.exhausted


def test_stored_trials_are_learnt_from_and_never_repeated():
    before, stored = run(make(Knobs(2, 6)), 20)
    rows = [Trial(json.dumps(json.loads(t.trace)), t.status, t.latency_s) for t in stored] + [
        Trial("[1]", "crash")
    ]
    generator = make(Knobs(2, 6), history=rows)
    assert generator.best_s == pytest.approx(min(t.latency_s for t in stored))
    after, _ = run(generator, 100)
    assert len({c.trace for c in before + after}) == len(before + after) == 36


def test_a_small_space_ends_as_soon_as_its_options_are_taken():
    class Counted(Knobs):
        calls = 0

        def apply(self, sch, block):
            Counted.calls += 1
            return super().apply(sch, block)

    generator = make(Counted(1, 3))
    assert len(run(generator, 100)[0]) == 3
    assert generator.exhausted and Counted.calls < 50


def test_a_step_that_opens_further_decisions_is_not_made_again_and_again():
    class Nested(Knobs):
        calls = 0

        def apply(self, sch, block):
            Nested.calls += 1
            super().apply(sch, block)
            for name, value in sch.trace.named_decisions().items():
                sch.choose(f"after {name}={value}", [0])
            return [sch]

    generator = make(Nested())
    for _ in range(50):
        generator.tell(Built(c, None).trial("ok", 1 + c.decisions["k0"]) for c in generator.ask(8))
    assert Nested.calls < 1.25 * 400


def test_a_postproc_that_rejects_everything_is_named():
    class Never(Postproc):
        def apply(self, sch):
            return False

    generator = make(postprocs=[Never()], baseline=True)
    assert generator.ask(1000) == []
    assert "postproc Never discarded" in generator.exhausted
    assert 0 < generator.discarded["postproc Never"] <= 300


def test_a_rule_that_raises_gives_failed_candidates_and_the_rest_go_on():
    class Fussy(Knobs):
        def apply(self, sch, block):
            if sch.choose("k0", range(8)) == 3:
                raise KeyError("three")
            return super().apply(sch, block)

    generator = make(Fussy(1))
    candidates, _ = run(generator, 100)
    [failed] = [c for c in candidates if c.error]
    assert failed.decisions == {"k0": 3} and "rule Fussy raised KeyError: 'three'" in failed.error
    assert {c.decisions["k0"] for c in candidates} == set(range(8))


def broken(base, method):
    return type("Broken", (base,), {method: lambda *args: 1 / 0})


@pytest.mark.parametrize(
    "parts",
    [
        {"mutators": [broken(Mutator, "apply")]},
        {"cost_model": broken(CostModel, "predict")},
        {"cost_model": broken(CostModel, "update")},
        {"strategy": broken(SearchStrategy, "propose")},
    ],
)
def test_any_other_part_that_raises_is_reported_once(parts):
    candidates, _ = run(make(**parts), 40)
    [error] = [c.error for c in candidates if c.error]
    assert len(candidates) == 40 and "ZeroDivisionError" in error


def test_a_finite_strategy_ends_the_search():
    class Diagonal(SearchStrategy):
        def propose(self, search):
            return ({"k0": n, "k1": n} for n in range(4))

    generator = make(Knobs(2), strategy=Diagonal)
    assert [c.decisions for c in run(generator, 100)[0]] == [{"k0": n, "k1": n} for n in range(4)]
    assert generator.exhausted


def test_parts_load_by_import_path(monkeypatch):
    monkeypatch.setitem(sys.modules, "my_parts", sys.modules[__name__])
    parts = SearchParts(["my_parts:Knobs"], strategy="tilewright.search:RandomSampling")
    assert Generator(FUNC.script(), "llvm", parts).ask(3)[-1].decisions.keys() == {f"k{n}" for n in range(6)}


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"rules": []}, "empty"),
        ({"rules": ["no_such_module:Rule"]}, "cannot import 'no_such_module:Rule'"),
        ({"rules": [Mutator()]}, "expected a ScheduleRule"),
        ({"space": print}, "not both"),
        ({"cost_model": 3}, "expected a CostModel"),
        ({"neighbours": ["{"]}, "not the JSON of a trace"),
    ],
)
def test_wrong_parts_are_refused(parts, message):
    with pytest.raises(tw.TilewrightError, match=message):
        make(**parts)


def test_what_is_kept_does_not_grow_with_the_trials():
    def schedules_alive():
        gc.collect()
        return sum(isinstance(thing, tw.Schedule | tw.Trace) for thing in gc.get_objects())

    generator = make()
    run(generator, 130)
    early = schedules_alive()
    run(generator, 300)
    assert schedules_alive() <= early + 50
