"""MetaSchedule's own traces, as it saved them."""

import json

import numpy as np
import pytest

import tilewright as tw
from support import SHARED

SCRIPTS = sorted(SHARED.glob("peer/*/*.py"))
CHECKED = {
    "dep": [0, 5],
    "layer_norm": [0, 7],
    "nrm": [0, 3],
    "t2d": [0],
    "to_nhwc": [1],
    "grp": [2],
    "tbg": [4],
}


@pytest.mark.skipif(not SCRIPTS, reason=f"the peer's workloads are not in {SHARED}")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_all_replay_and_a_sample_is_run(path):
    func, traces = tw.parse(path.read_text()), json.loads(path.with_suffix(".json").read_text())["traces"]
    schedules = [tw.Trace.from_json(data).apply(tw.Schedule(func)) for data in traces]
    for sch, (steps, decisions) in zip(schedules, traces):
        assert [[row[0], row[3]] for row in sch.trace.to_json()[0]] == [[row[0], row[3]] for row in steps]
        assert sch.trace.to_json()[1] == decisions
    if path.stem in CHECKED:
        inputs = [np.random.default_rng(0).standard_normal(p.shape, p.dtype) for p in func.inputs]
        right = tw.reference(func, *inputs)
        for n in CHECKED[path.stem]:
            np.testing.assert_allclose(tw.build(schedules[n])(*inputs), right, atol=1e-3 * abs(right).max())
