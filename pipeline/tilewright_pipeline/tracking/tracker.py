"""A job's handle on the process that talks to MLflow.

MLflow takes seconds to load and may hang or be down, so it lives in a process of its own. That process reads
the store and is idle unless asked; it ends when its pipe closes, so also when the driver is killed.
"""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import threading
import time

RETRY_S = 30.0


class Tracker:
    """`run_ids` maps a task's key to its run, and "job" to the parent. `problem` is why MLflow is behind."""

    def __init__(self, store: str, job_id: str, enabled: bool = True) -> None:
        self.run_ids: dict[str, str] = {}
        self.uri: str | None = None
        self.problem: str | None = None
        self._store = store
        self._changed = threading.Condition()
        self._asked = self._answered = 0
        self._complete = False
        self._failed_at = 0.0
        self._alive = enabled
        self._process: subprocess.Popen[bytes] | None = None
        if enabled:
            command = [sys.executable, "-P", "-m", "tilewright_pipeline.tracking.helper", store, job_id]
            pipe = subprocess.PIPE  # in its own session, so that Ctrl-C leaves it to end the runs
            self._process = subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, start_new_session=True)
            threading.Thread(target=self._listen, name="tilewright-tracker", daemon=True).start()
            self.open_runs()

    @property
    def busy(self) -> bool:
        """Whether MLflow, as far as is known, is reachable and at work."""
        return self._alive and self._answered < self._asked and not self.problem

    @property
    def warning(self) -> str | None:
        """What to tell the user after `close`, if anything."""
        if not self.problem:
            return None
        return f"MLflow is behind ({self.problem}). To catch up: tilewright sync --store {self._store}"

    def open_runs(self) -> None:
        """Start making the runs that the job's record calls for."""
        self._ask({"rows": False})

    def sync(self, seconds: float) -> bool:
        if self.problem:
            if self._answered == self._asked and time.monotonic() - self._failed_at > RETRY_S:
                self._ask({"rows": False})
            return False
        if seconds or not self.busy:
            self._ask({"rows": True, "until": time.time() + seconds if seconds else None})
        return self._wait(seconds, or_problem=True)

    def close(self, seconds: float) -> None:
        if self._process is None:
            return
        try:
            self._ask({"rows": True})
            if not self._wait(min(seconds, 10.0) if self.problem else seconds, or_problem=False):
                self.problem = self.problem or "it did not answer in time"
        finally:
            self._alive = False
            self._process.kill()
            self._process.wait()
            assert self._process.stdin
            self._process.stdin.close()

    def _ask(self, request: dict[str, object]) -> None:
        if self._alive and self._process and self._process.stdin:
            with self._changed, contextlib.suppress(OSError):
                self._asked += 1
                self._process.stdin.write(json.dumps(request | {"number": self._asked}).encode() + b"\n")

    def _wait(self, seconds: float, or_problem: bool) -> bool:
        def settled() -> bool:
            return not self._alive or self._answered == self._asked or (or_problem and bool(self.problem))

        with self._changed:
            self._changed.wait_for(settled, seconds)
            return self._answered == self._asked and self._complete

    def _listen(self) -> None:
        assert self._process and self._process.stdout
        with open(self._process.stdout.fileno(), "rb", closefd=False) as answers, self._process.stdout:
            for line in answers:
                answer = json.loads(line)
                with self._changed:
                    self._answered, self._complete = answer["number"], answer["complete"]
                    self.run_ids, self.uri, self.problem = answer["run_ids"], answer["uri"], answer["problem"]
                    self._failed_at = time.monotonic()
                    self._changed.notify_all()
        with self._changed:
            if self._alive:
                self._alive, self.problem = False, "its process ended"
            self._changed.notify_all()
