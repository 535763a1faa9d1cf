"""Stores for tests: real schedules, with the latencies that a test dictates."""

import contextlib
import re
import socket
import time

import numpy as np

import tilewright as tw
from support import ROOT
from tilewright_pipeline.cli import main
from tilewright_pipeline.store.recorder import Recorder

FIXTURE = ROOT / "tests" / "store" / "version_1"


def examples(page):
    return re.findall(r"^```py\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


def row_squares(rows=24, columns=40, names="xky"):
    x = tw.placeholder((rows, columns), "float32", name=names[0])
    k = tw.reduce_axis(columns, name=names[1])
    return tw.prim_func([x, tw.compute((rows,), lambda i: tw.sum(x[i, k] * x[i, k], axis=k), name=names[2])])


def tiled(func, tile):
    """A trace that shows `tile`, both as a decision and in the loops."""
    sch = tw.Schedule(func, decisions={"tile": tile})
    loop = sch.get_loops(sch.get_block(list(func.blocks)[-1]))[0]
    sch.split(loop, [None, sch.choose("tile", list(range(1, 25)))])
    return sch.trace


def add(recorder, func, first, second=None, name="squares", target="llvm", hardware="test chip"):
    """`first` and `second` map a tile to a latency, or to the status of a failure. Tile 1 is the default."""
    task = recorder.add_task(func, name, target, tw.Target.parse(target).resolved(), hardware)
    ids = {}

    def outcome(tile, value):
        failed = isinstance(value, str)
        columns = {"error": f"tile {tile} failed"} if failed else {"latency_s": value, "spread": 0.01}
        return columns | {"status": value if failed else "ok", "is_default": tile == 1}

    for tile, value in first.items():
        ids[tile] = recorder.add_trial(task, tiled(func, tile), **outcome(tile, value))
    for tile, value in (second or {}).items():
        recorder.add_final(task, ids.get(tile, "earlier"), tiled(func, tile), **outcome(tile, value))
    return task


def job(store, first, second=None, func=None, **where):
    """A finished job that MLflow has not heard of. Returns its id."""
    with recording(store) as recorder:
        add(recorder, func or row_squares(), first, second, **where)
    return recorder.job_id


@contextlib.contextmanager
def recording(store, track=False, status="finished"):
    recorder = Recorder.start(store, "test", {"budget": 9}, {"seed": 0}, track=track)
    recorder.start_clock()
    try:
        yield recorder
    finally:
        recorder.close(status, seconds=180)


def assert_right(kernel, func):
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(p.shape).astype(p.dtype) for p in func.inputs]
    np.testing.assert_allclose(kernel(*inputs), tw.reference(func, *inputs), rtol=1e-3, atol=1e-3)


def command(capsys, store, *words):
    """A command's status, and what it printed to either stream."""
    status = main([*map(str, words), "--store", store.uri])
    return status, "".join(capsys.readouterr())


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def eventually(attempt, seconds=120):
    """The first true result of `attempt`, which may raise OSError until then."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if result := attempt():
                return result
        time.sleep(0.05)
    raise AssertionError(f"not within {seconds} s")
