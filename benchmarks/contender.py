"""A rival's kernel in a process of its own, timed on request. Imports nothing of Tilewright's."""

from __future__ import annotations

import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Call = Callable[[], Any]


def seconds_per_call(call: Call, seconds: float) -> float:
    """The median of several batches, after a warm-up that is a third as long."""
    began, calls = time.perf_counter(), 0
    while calls < 2 or time.perf_counter() - began < seconds / 3:
        call()
        calls += 1
    batches, count = [], max(1, calls * 3 // 7)
    for _ in range(7 if calls > 2 else 3):
        began = time.perf_counter()
        for _ in range(count):
            call()
        batches.append((time.perf_counter() - began) / count)
    return statistics.median(batches)


def serve(load: Callable[[dict[str, Any], list[np.ndarray]], tuple[Call, Call]]) -> None:
    """Answer requests. `load(request, arrays)` gives the call to time, and one that returns the output."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        request, reply = json.loads(line), {}
        try:
            if "arrays" in request:
                *inputs, expected = np.load(request["arrays"]).values()
                call, result = load(request, [*inputs, np.empty_like(expected)])
                call()
                error = np.abs(np.asarray(result()).reshape(expected.shape) - expected).max()
                if not error <= 2e-3 * np.abs(expected).max():
                    raise ValueError(f"its output is off by {error}")
            else:
                reply["seconds"] = seconds_per_call(call, request["seconds"])
        except Exception as error:
            reply["error"] = f"{type(error).__name__}: {error}"[:200]
        print(json.dumps(reply), file=replies, flush=True)


class Contender:
    """Stopped between its turns, so that its spinning threads take nothing from the others."""

    def __init__(self, command: list[str], env: dict[str, str]) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True, env=os.environ | env
        )

    def ask(self, **request: Any) -> dict[str, Any]:
        self.process.send_signal(signal.SIGCONT)
        print(json.dumps(request), file=self.process.stdin, flush=True)
        reply = self.process.stdout.readline()
        self.process.send_signal(signal.SIGSTOP)
        if not reply:
            raise SystemExit(f"`{' '.join(self.process.args)}` ended; run it alone to see why")
        return json.loads(reply)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
