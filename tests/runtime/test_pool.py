import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from handwritten import load, loop_kernel, store
from support import ROOT, needs
from tilewright.codegen.binary import Param
from tilewright.runtime.kernel import Kernel


def counting(count, threads):
    """Counts the visits to each index, notes who made them, and counts clashes over a thread number."""
    sizes = {"visits": count, "who": count, "inside": threads + 1}
    params = [Param(name, (size,), "int64", True) for name, size in sizes.items()]
    body = f"""
        %mine = getelementptr i64, ptr %inside, i64 %thread
        %others = atomicrmw add ptr %mine, i64 1 seq_cst
        %clashes = getelementptr i64, ptr %inside, i64 {threads}
        %old = atomicrmw add ptr %mine, i64 0 seq_cst
        {load("seen", "visits", kind="i64")}
        %now = add i64 %seen, 1
        {store("now", "visits", kind="i64")}
        {store("thread", "who", kind="i64")}
        %left = atomicrmw sub ptr %mine, i64 1 seq_cst
        %clash = icmp ne i64 %others, 0
        br i1 %clash, label %note, label %fine
    note:
        store i64 1, ptr %clashes
        br label %fine
    fine:"""
    kernel = Kernel(loop_kernel(params, count, body, threads=threads))
    return kernel, lambda: [np.zeros(size, np.int64) for size in sizes.values()]


def hammer(kernel, arrays, calls):
    visits, who, inside = arrays
    for _ in range(calls):
        kernel(*arrays)
    assert (visits == calls).all()
    assert who.max() < len(inside) - 1 and not inside.any()


@pytest.mark.parametrize("count, threads", [(1, 4), (2, 2), (3, 2), (31, 2), (33, 3), (1009, 1), (1009, 64)])
def test_each_index_is_visited_once(count, threads):
    kernel, fresh = counting(count, threads)
    hammer(kernel, fresh(), 2000)


def test_python_threads_launch_at_once():
    kernel, fresh = counting(777, 4)
    with ThreadPoolExecutor(4) as threads:
        for job in [threads.submit(hammer, kernel, fresh(), 1000) for _ in range(4)]:
            job.result()


def in_new_process(script):
    needs(len(os.sched_getaffinity(0)) > 1, "two cores")
    prelude = f"""
        import os, sys, time
        sys.path += [{str(ROOT / "tests")!r}, {str(ROOT / "tests" / "runtime")!r}]
        from test_pool import counting, hammer
        kernel, fresh = counting(20000, 2)
        before = set(os.listdir("/proc/self/task"))
        def workers():
            return [int(task) for task in set(os.listdir("/proc/self/task")) - before]
        def until(condition):
            end = time.monotonic() + 60
            while not condition():
                assert time.monotonic() < end
        def shared():
            hammer(kernel, arrays := fresh(), 1)
            return arrays[1].any()
    """
    text = textwrap.dedent(prelude) + textwrap.dedent(script)
    done = subprocess.run([sys.executable, "-c", text], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def test_workers_start_lazily_keep_to_the_mask_sleep_and_come_back_after_fork():
    in_new_process("""
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {min(cores)})
        assert not shared() and not workers()
        os.sched_setaffinity(0, cores)
        until(shared)
        [worker] = workers()
        allowed = os.sched_getaffinity(worker)
        assert allowed < cores and len(allowed) == len(cores) - 1
        until(lambda: open(f"/proc/self/task/{worker}/stat").read().rpartition(")")[2].split()[0] == "S")
        until(shared)
        if not (pid := os.fork()):
            until(shared)
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
    """)
