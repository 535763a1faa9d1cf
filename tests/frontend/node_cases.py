"""The onnx package's node tests, for every operator that Tilewright converts.

`python tests/frontend/node_cases.py [TARGET | reference] [NAME_PART]` runs them all and prints the counts.
"""

import collections
import functools
import re
import sys
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import tilewright as tw
from tilewright.frontend.onnx.convert import EXPANDED, OPERATORS

CLAIMED = {*OPERATORS, *EXPANDED, "Constant", "ConstantOfShape", "Range", "Shape", "Size"}


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        found = load_model_tests(kind="node")
    return [case for case in found if {node.op_type for node in case.model.graph.node} <= CLAIMED]


def as_array(x):
    return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def load(case, feeds):
    """The cases pass shapes, axes and the like as inputs. Those that must be constants are made so."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    frozen = list(feeds) if case.model.graph.node[-1].op_type in ("ConstantOfShape", "Range") else []
    while True:
        for name in frozen:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(feeds.pop(name)), name))
        try:
            return tw.load_onnx(
                model, {name: np.shape(x) for name, x in feeds.items() if hasattr(x, "shape")}
            )
        except tw.ProgramError as error:
            found = re.search(r"input '(.*)' must be a constant", str(error))
            if not found or found[1] not in feeds:
                raise
            frozen = [found[1]]


def outcome(case, target):
    """Either "passed" or the reason for refusing the case. A wrong result raises."""
    for inputs, expected in case.data_sets:
        feeds = {info.name: as_array(x) for info, x in zip(case.model.graph.input, inputs)}
        try:
            module = load(case, feeds)
        except tw.ProgramError as error:
            return str(error)
        arrays = [np.asarray(x) for x in feeds.values() if x.size]
        got = tw.reference(module, *arrays) if target == "reference" else tw.build(module, target)(*arrays)
        got = list(got.values()) if isinstance(got, dict) else got if isinstance(got, tuple | list) else [got]
        for ours, theirs in zip(got, map(as_array, expected), strict=True):
            theirs = np.asarray(theirs)
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            if ours.dtype.kind in "iub":
                np.testing.assert_array_equal(ours, theirs)
            else:
                # The cases' half results are rounded after every step, ours only once.
                step = {"float16": 2e-3, "bfloat16": 2e-2}.get(ours.dtype.name, 0)
                rtol, atol = max(case.rtol, step), max(case.atol, step, 1e-6)
                np.testing.assert_allclose(ours.astype("f8"), theirs.astype("f8"), rtol=rtol, atol=atol)
    return "passed"


def main(target="llvm", part=""):
    counts = collections.Counter()
    for case in (case for case in cases() if re.search(part, case.name)):
        try:
            result = outcome(case, target)
            kind = "passed" if result == "passed" else "refused"
        except Exception as error:
            kind, result = "FAILED", f"{type(error).__name__}: {error}"
        counts[kind] += 1
        if kind != "passed":
            print(f"{kind} {case.name}: {' '.join(result.split())[:240]}", flush=True)
    print(f"onnx {onnx.__version__}, {len(CLAIMED)} operators, {counts.total()} cases: {dict(counts)}")
    return bool(counts["FAILED"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
