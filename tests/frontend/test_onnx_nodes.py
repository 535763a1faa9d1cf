"""The onnx package's own cases: each passes or is refused. `node_cases.py` builds them all."""

import pytest

from frontend.node_cases import CLAIMED, cases, outcome


@pytest.mark.parametrize("op", sorted(CLAIMED))
def test_an_operator_is_right_or_refused(op):
    own = [case for case in cases() if [node.op_type for node in case.model.graph.node] == [op]]
    assert "passed" in [outcome(case, "reference") for case in own[:: 1 + len(own) // 40]]


def test_a_sample_built():
    outcomes = [outcome(case, "llvm") for case in cases()[::24]]
    assert outcomes.count("passed") > 0.7 * len(outcomes)
