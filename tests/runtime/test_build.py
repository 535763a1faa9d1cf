"""The runtime together with the compiler."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

import tilewright as tw
from support import needs
from tilewright.runtime.bench import Bench
from tilewright.runtime.export import export

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((33, 70), np.float32), RNG.standard_normal((70, 50), np.float32)


def layer():
    x, w = tw.placeholder(X.shape, name="x"), tw.placeholder(W.shape, name="w", constant=True)
    k = tw.reduce_axis(70, name="k")
    return tw.prim_func(
        [x, w, tw.compute((33, 50), lambda i, j: tw.sum(x[i, k] * w[k, j], axis=k), name="y")]
    )


def model():
    return tw.IRModule({"main": layer()}, constants={"w": W})


def test_a_function_a_schedule_and_a_module():
    default, scheduled, whole = tw.build(layer()), tw.build(tw.Schedule(layer())), tw.build(model())
    assert (default.origin, scheduled.origin) == ("default", "scheduled")
    assert default.source != scheduled.source
    results = [default(X, W), default.bind(w=W)(X), scheduled(X, W), whole(x=X)["y"]]
    for result in [*results, tw.build(tw.Schedule(model()))(X)["y"]]:
        np.testing.assert_allclose(result, X @ W, atol=1e-4)
    with pytest.raises(TypeError, match="not str"):
        tw.build("matmul")


def test_an_exported_model_holds_its_weights(tmp_path):
    needs(shutil.which("cc"), "a C compiler")
    made = export(tw.build(model()), "tw_kernel", tmp_path)
    subprocess.run(["cc", "-shared", made.paths[0], "-pthread", "-lm", "-o", tmp_path / "m.so"], check=True)
    y = np.empty((33, 50), np.float32)
    assert getattr(ctypes.CDLL(str(tmp_path / "m.so")), made.symbol)(X.ctypes, y.ctypes) == 0
    np.testing.assert_allclose(y, X @ W, atol=1e-4)


def test_constants_reach_candidates_in_the_runner():
    bench = Bench("llvm", 0)
    bench.prepare(layer().script())
    assert bench.measure([tw.build(layer()).binary], None)[0].ok
