"""An object that lives in a child process, so that a crash or a hang costs one call and nothing more.

    with Worker(Builder, "llvm") as worker:      # returns at once; the child runs Builder("llvm")
        worker.submit("build", text)             # any number of calls may be queued
        binary = worker.collect(timeout_s=10)    # their results come back in order

Arguments and results are pickled. The child imports no `__main__`, so the factory must be importable.
"""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import pickle
import resource
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from tilewright.errors import TilewrightError

_START_TIMEOUT_S = 300.0
_BOOT = "import sys; sys.path[:] = sys.argv[3:]; from tilewright.worker import serve; serve()"
# A BLAS or OpenMP pool would spin on the cores that a kernel is being timed on.
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_children: weakref.WeakSet[_Child] = weakref.WeakSet()


class WorkerError(TilewrightError):
    """The child was lost. The next call gets a new one."""


class WorkerTimeout(WorkerError):
    """A call ran past its deadline, and the child was killed."""


class WorkerCrash(WorkerError):
    """The child died during a call."""


class Worker:
    """`factory(*args)` in a child process that dies with this one. For use by one thread at a time.

    After a crash or a timeout, or once the child has grown by `max_growth_bytes` since its first call, a new
    child is made from the same arguments and takes over the calls still queued. The object may have a
    `held_bytes` attribute, for memory that is not growth, and may set `spent` to ask to be replaced.
    """

    def __init__(
        self,
        factory: Callable[..., object],
        *args: object,
        max_growth_bytes: int = 512 << 20,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._recipe = _frame((factory, args))
        self._max_growth = max_growth_bytes
        self._env = {**_ONE_THREAD, **(env or {})}
        self._queue: deque[bytes] = deque()
        self._child: _Child | None = None
        self.generation = 0
        """How many children have been started. When it changes, the object's state is new."""
        self._current()

    @property
    def pending(self) -> int:
        """Calls submitted and not yet collected."""
        return len(self._queue)

    @property
    def pid(self) -> int:
        return self._current().process.pid

    def submit(self, method: str, *args: object) -> None:
        """Queue a call. Never blocks."""
        message, child = _frame((method, args)), self._current()
        self._queue.append(message)
        child.send(message)

    def ready(self, timeout_s: float = 0.0) -> bool:
        """Whether `collect` has something to return or raise, waiting up to `timeout_s` for that."""
        return bool(wait([self], timeout_s))

    def collect(self, timeout_s: float | None = None) -> Any:
        """The result of the oldest call, or its exception. The deadline leaves out the child's start."""
        if not self._queue:
            raise RuntimeError("no call is waiting to be collected")
        child = self._current()
        try:
            child.await_start()
            failed, value, memory, spent = child.receive(timeout_s)
        except BaseException as error:
            self._queue.popleft()
            self._retire()
            if isinstance(error, WorkerError):
                self._current()
            raise
        self._queue.popleft()
        child.baseline = min(child.baseline, memory)
        if spent or memory - child.baseline > self._max_growth:
            self._retire()
            self._current()
        if failed:
            raise value
        return value

    def call(self, method: str, *args: object, timeout_s: float | None = None) -> Any:
        if self._queue:
            raise RuntimeError("collect the submitted calls first")
        self.submit(method, *args)
        return self.collect(timeout_s)

    def close(self) -> None:
        """End the child and forget the queued calls. A later call starts a new child."""
        self._queue.clear()
        self._retire()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _retire(self) -> None:
        if self._child is not None:
            self._child.stop()
            self._child = None

    def _current(self) -> _Child:
        if self._child is None or not self._child.stop.alive:
            self._child = _Child(self._env)
            self.generation += 1
            for message in (self._recipe, *self._queue):
                self._child.send(message)
        return self._child


def wait(workers: Iterable[Worker], timeout_s: float | None = None) -> list[Worker]:
    """The workers that have a call to collect, once there is one or `timeout_s` has passed."""
    end = None if timeout_s is None else time.monotonic() + timeout_s
    busy = {worker._current(): worker for worker in workers if worker.pending}
    while busy and (readable := _readable(busy, end)):
        if ready := [busy[child] for child in readable if child.started or not child.greet()]:
            return ready
    return []


class _Child:
    """One process and the stream to it."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.stream, theirs = socket.socketpair()
        watched, self.lifeline = map(io.FileIO, os.pipe(), "rw")
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.started = False
        self.failure: BaseException | None = None
        self.baseline = sys.maxsize
        self._sender: threading.Thread | None = None
        with theirs, watched:
            fds = theirs.fileno(), watched.fileno()
            # Its own process group keeps the terminal's Ctrl-C away from it.
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, *map(str, fds), *map(os.path.abspath, sys.path)],
                stdin=subprocess.DEVNULL,
                stderr=self.log,
                pass_fds=fds,
                env={**os.environ, **env},
                process_group=0,
            )
        self.stop = weakref.finalize(self, _stop, self.process, (self.stream, self.lifeline, self.log))
        _children.add(self)

    def send(self, message: bytes) -> None:
        """What the socket cannot take now goes out from a thread, in order."""
        rest, earlier, stream = memoryview(message), self._sender, self.stream
        if earlier is None or not earlier.is_alive():
            with contextlib.suppress(OSError):
                rest = rest[stream.send(rest, socket.MSG_DONTWAIT) :]

        def finish() -> None:
            if earlier is not None:
                earlier.join()
            with contextlib.suppress(OSError):
                stream.sendall(rest)

        if rest:
            self._sender = threading.Thread(target=finish, daemon=True)
            self._sender.start()

    def greet(self) -> bool:
        """Read the child's first message. Whether the object was made."""
        if not self.started and self.failure is None:
            try:
                failed, value, _, _ = self.receive(_START_TIMEOUT_S)
            except WorkerError as error:
                failed, value = True, error
            self.started, self.failure = not failed, value if failed else None
        return self.started

    def await_start(self) -> None:
        if not self.greet():
            assert self.failure is not None
            raise self.failure

    def receive(self, timeout_s: float | None) -> Any:
        if not _readable([self], None if timeout_s is None else time.monotonic() + timeout_s):
            raise WorkerTimeout(f"no result within {timeout_s:.3g} s")
        if (message := _read(self.stream)) is not None:
            return pickle.loads(message)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        code = self.process.returncode or 0
        how = f"was killed by {signal.Signals(-code).name}" if -32 < code < 0 else f"exited with {code}"
        size = os.fstat(self.log.fileno()).st_size
        said = os.pread(self.log.fileno(), 1000, max(0, size - 1000)).decode(errors="replace").strip()
        raise WorkerCrash(f"the child process {how}" + (f": {said}" if said else ""))


def _stop(process: subprocess.Popen[bytes], files: Iterable[Any]) -> None:
    process.kill()
    process.wait()
    for file in files:
        file.close()


def _disown() -> None:
    """A fork of the parent must neither use its children nor keep them alive."""
    for child in list(_children):
        if child.stop.detach():
            child.process.returncode = 0
            child.stream.close()
            child.lifeline.close()


os.register_at_fork(after_in_child=_disown)


def _readable(children: Iterable[_Child], end: float | None) -> list[_Child]:
    by_fd = {child.stream.fileno(): child for child in children}
    poll = select.poll()
    for fd in by_fd:
        poll.register(fd, select.POLLIN)
    wait_ms = None if end is None else min(max(0.0, end - time.monotonic()) * 1000, 2e9)
    return [by_fd[fd] for fd, _ in poll.poll(wait_ms)]


def _frame(value: object) -> bytes:
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(8, "little") + data


def _read(stream: socket.socket) -> bytearray | None:
    """The next message, or None if the other side is gone."""

    def exactly(size: int) -> bytearray | None:
        rest = memoryview(data := bytearray(size))
        while rest and (count := stream.recv_into(rest)):
            rest = rest[count:]
        return None if rest else data

    try:
        return (header := exactly(8)) and exactly(int.from_bytes(header, "little"))
    except ConnectionError:
        return None


def _resident_bytes() -> int:
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read().split()[1]) * resource.getpagesize()
    except OSError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _die_with_parent(lifeline: int) -> None:
    """The parent's end of `lifeline` closes however it ends. On Linux the kernel then kills this process."""
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _portable(error: Exception) -> Exception:
    """`error` with its traceback as a note, or a stand-in if it would not survive pickling."""
    where = "In the child process:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip()
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, TilewrightError):
        error.add_note(where)
    return error


def serve() -> None:
    """The child's main loop."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    stream, lifeline = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    stream.set_inheritable(False)
    os.set_inheritable(lifeline, False)
    _die_with_parent(lifeline)
    served: Any = None

    def reply(failed: bool, value: object) -> bytes:
        memory = _resident_bytes() - getattr(served, "held_bytes", 0)
        return _frame((failed, value, memory, getattr(served, "spent", False)))

    while (message := _read(stream)) is not None:
        try:
            what, args = pickle.loads(message)
            if served is None:
                served = what(*args)
                answer = reply(False, None)
            else:
                answer = reply(False, getattr(served, what)(*args))
        except Exception as error:
            answer = reply(True, _portable(error))
        sys.stdout.flush()
        stream.sendall(answer)
        if served is None:
            break
    os._exit(0)
