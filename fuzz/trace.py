"""Fuzz the trace reader and replay: `python fuzz/trace.py -max_total_time=120`, after `pip install atheris`.

A trace is either refused with a ScheduleError, or replays, and saves and prints as steps that replay too.
"""

from __future__ import annotations

import json
import random
import sys
import warnings
from collections import Counter
from typing import Any

import atheris

with atheris.instrument_imports(include=["tilewright.schedule"]):
    from tilewright.schedule import InstructionKind

from schedules import Case

import tilewright as tw
from tilewright.ir.key import workload_key

CASES = [Case(random.Random(n)) for n in range(40)]
VALUES = [
    None,
    True,
    0,
    1,
    2,
    3,
    -1,
    -2,
    64,
    10**9,
    2**63,
    10**400,
    0.5,
    float("nan"),
    float("inf"),
    [],
    [[]],
]
VALUES += ["", "None", '"S0"', "S0", "root", "main", "local", "{", '"lambda i: i"', ["read", 0], [2, 2], {}]
VALUES += [f"{prefix}{n}" for prefix in "blv" for n in range(6)] + list(InstructionKind.registry)
COUNTS = Counter[str]()


def seed_trace(rng: random.Random) -> list[Any]:
    case = CASES[n := rng.randrange(len(CASES))]
    sch = case.schedule(rng)
    block = rng.choice(list(sch.func.blocks))
    for loop in sch.get_loops(block)[-1:]:
        sch.annotate(
            loop, "hint", [*sch.sample_perfect_tile(loop, 2), sch.sample_categorical([1, 4], [1, 2])]
        )
    sch.sample_compute_location(block)
    sch.choose("tile", [(1, 2), (4, 4)])
    return [n, sch.trace.to_json()]


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    """Change values and lists, since few changes of single bytes leave valid JSON."""
    rng = random.Random(seed)
    try:
        given = json.loads(data) if rng.random() < 0.97 else seed_trace(rng)
    except ValueError:
        given = seed_trace(rng)
    lists = [given[1]]
    for node in lists:
        lists += [item for item in node if isinstance(item, list)]
    for _ in range(rng.randrange(3)):
        node, other = rng.choice(lists), json.loads(json.dumps(rng.choice(rng.choice(lists) or VALUES)))
        at = rng.randrange(len(node) + 1)
        node[at : at + (rng.random() < 0.85)] = rng.choice([[rng.choice(VALUES)]] * 3 + [[other], []])
    text = json.dumps(given).encode()
    return text if len(text) <= max_size else data


def replay(data: bytes) -> None:
    try:
        n, steps = json.loads(data)
    except ValueError:
        return
    sch = tw.Schedule(func := CASES[n].func, seed=0)
    try:
        trace = tw.Trace.from_json(steps)
        str(trace.simplified().renamed({})), trace.choices, trace.to_json()
        trace.apply(sch)
    except tw.ScheduleError as error:
        assert str(error) and sch.func is func and not sch.trace.instructions
        COUNTS["refused"] += 1
        return
    COUNTS["accepted"] += 1
    again = tw.Trace.from_json(json.loads(json.dumps(sch.trace.to_json()))).apply(tw.Schedule(func))
    exec(sch.trace.as_python(), {"sch": (printed := tw.Schedule(func))})
    assert workload_key(again.func) == workload_key(printed.func) == workload_key(sch.func)
    if COUNTS["accepted"] % 500 == 0:
        print(dict(COUNTS), flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    atheris.Setup(
        [sys.argv[0], "-max_len=20000", "-len_control=0", *sys.argv[1:]], replay, custom_mutator=mutate
    )
    atheris.Fuzz()
