import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest

from tilewright.worker import Worker, WorkerCrash, WorkerTimeout, wait

SERVED = """
import ctypes, os, sys, time

class Served:
    def __init__(self, greeting="hello"):
        if greeting is None:
            raise KeyError("no greeting")
        self.greeting, self.kept = greeting, []
    def echo(self, value): return self.greeting, value
    def pid(self): return os.getpid()
    def fail(self): raise ValueError("refused")
    def fail_oddly(self): raise ValueError(lambda: 0)
    def crash(self):
        print("last words", file=sys.stderr, flush=True)
        ctypes.string_at(0)
    def hang(self, flag=None):
        if flag:
            open(flag, "w").close()
        ctypes.PyDLL(None).sleep(1000)  # holds the GIL
    def leak(self, size): self.kept.append(b"x" * size)
"""


@pytest.fixture
def served(tmp_path, monkeypatch):
    (tmp_path / "served.py").write_text(SERVED)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "served", raising=False)
    return __import__("served").Served


def eventually(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_results_come_in_order_even_when_messages_outgrow_the_socket(served):
    with Worker(served, "hi") as worker:
        values = [bytes([i]) * (3 << 20 if i % 2 else 5) for i in range(6)]
        for value in values:
            worker.submit("echo", value)
        assert wait([worker], 60) == [worker]
        assert [worker.collect(60) for _ in values] == [("hi", value) for value in values]
        assert not worker.ready()
        pid = worker.pid
    assert gone(pid)


def test_exceptions_travel_and_leave_the_child_alive(served):
    with Worker(served) as worker:
        with pytest.raises(ValueError, match="refused"):
            worker.call("fail")
        with pytest.raises(RuntimeError, match="ValueError"):
            worker.call("fail_oddly")
        assert worker.generation == 1
    with Worker(served, None) as worker, pytest.raises(KeyError, match="no greeting"):
        worker.call("echo", 1)


def test_a_crash_and_a_hang_differ_and_cost_one_call_each(served):
    with Worker(served) as worker:
        for call in (["crash"], ["hang"], ["echo", 3]):
            worker.submit(*call)
        with pytest.raises(WorkerCrash, match=r"SIGSEGV.*last words"):
            worker.collect(60)
        hung = worker.pid
        with pytest.raises(WorkerTimeout):
            worker.collect(0.05)
        assert gone(hung)
        assert worker.collect(60) == ("hello", 3)


def test_a_child_that_grows_is_replaced(served):
    with Worker(served, max_growth_bytes=20 << 20) as worker:
        first = worker.call("pid")
        worker.call("leak", 1 << 20)
        assert worker.call("pid") == first
        worker.call("leak", 40 << 20)
        assert worker.call("pid") != first


def test_the_child_ignores_ctrl_c_and_outlives_the_thread_that_started_it(served):
    made = []
    thread = threading.Thread(target=lambda: made.append(w := Worker(served)) or w.call("pid"))
    thread.start()
    thread.join()
    with made[0] as worker:
        os.kill(worker.pid, signal.SIGINT)
        assert worker.call("echo", 1) == ("hello", 1)
        assert worker.generation == 1


def test_a_dropped_worker_ends_its_child(served):
    pid = Worker(served).pid
    assert gone(pid)


def test_a_hung_child_dies_with_a_killed_parent_whose_fork_lives_on(served, tmp_path):
    script = """
        import os, sys, time, served
        from tilewright.worker import Worker
        worker = Worker(served.Served)
        worker.submit("hang", "hanging")
        if not os.fork():
            sys.stdin.read()
            os._exit(0)
        print(worker.pid, flush=True)
        time.sleep(1000)
    """
    (tmp_path / "unguarded.py").write_text(textwrap.dedent(script))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "unguarded.py"], cwd=tmp_path, **pipes) as parent:
        try:
            child = int(parent.stdout.readline())
            eventually((tmp_path / "hanging").exists)
        finally:
            parent.kill()
        eventually(lambda: gone(child))
