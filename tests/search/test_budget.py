from collections import Counter

import pytest

from tilewright.search.budget import Budget
from tilewright.search.trial import TuneError


def spend(budget, latency, cost=lambda task: 0.01, most=8, clock=None):
    made = Counter()
    while grant := budget.grant(most):
        made[grant.task] += grant.trials
        seconds = grant.trials * cost(grant.task)
        if clock is not None:
            clock[0] += seconds
        budget.report(grant, grant.trials, seconds, latency(grant.task, made[grant.task]))
    assert budget.done
    return made


@pytest.mark.parametrize("trials", [1, 3, 4, 5, 11, 100])
def test_exactly_the_trials_are_shared_and_every_task_gets_one(trials):
    made = spend(Budget(dict(zip("abcd", (1, 2, 3, 1000))), trials=trials), lambda task, n: 1.0)
    assert made.total() == trials
    assert len(made) == min(4, trials) and "d" in made


def test_the_budget_follows_weight_times_latency_unless_relative():
    def latency(task, n):
        return {"slow": 10.0, "often": 1.0, "minor": 1.0}[task]

    weights = {"slow": 1, "often": 10, "minor": 1}
    made = spend(Budget(weights, trials=1000), latency)
    assert min(made["slow"], made["often"]) > 5 * made["minor"]
    made = spend(Budget(weights, trials=1000, relative=True), latency)
    assert abs(made["slow"] - made["minor"]) <= 8


def test_a_task_that_keeps_improving_gets_more():
    made = spend(
        Budget({"flat": 1, "gaining": 1}, trials=300), lambda t, n: 0.997**n if t == "gaining" else 0.7
    )
    assert made["gaining"] > 1.3 * made["flat"]


def test_seconds_go_by_gain_per_second_and_end_on_time():
    clock = [0.0]
    budget = Budget({"dear": 1, "cheap": 1}, seconds=20, clock=lambda: clock[0])
    made = spend(budget, lambda task, n: 1.0, {"dear": 0.1, "cheap": 0.01}.get, clock=clock)
    assert made["cheap"] > 5 * made["dear"]
    assert 20 <= clock[0] <= 20.11


def test_open_grants_never_exceed_the_budget_and_unused_trials_come_back():
    budget = Budget({"a": 1, "b": 1}, trials=10)
    first, second = budget.grant(8), budget.grant(8)
    assert first.trials + second.trials == 10 and budget.grant(8) is None and not budget.done
    budget.report(first, 1, 0.1, None)
    budget.retire(first.task)
    assert budget.grant(8, among=[first.task]) is None
    third = budget.grant(8)
    assert (third.task, third.trials) == (second.task, first.trials - 1)


@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"trials": 0},
        {"trials": 2.5},
        {"trials": True},
        {"seconds": -1},
        {"seconds": "5"},
        {"seconds": float("nan")},
    ],
)
def test_a_bad_budget_is_refused(limits):
    with pytest.raises(TuneError, match=next(iter(limits), "give a budget")):
        Budget({"a": 1}, **limits)
