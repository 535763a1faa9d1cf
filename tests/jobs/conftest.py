import os
import subprocess
import sys
import time
import uuid

import psutil
import pytest

from tilewright_pipeline.cluster import locks

RULES = """
import os
from pathlib import Path

from tilewright.search.cost_model import CostModel
from tilewright.search.strategy import Evolution
from tilewright.space import Mutator, Postproc, ScheduleRule

from own_helper import mark


class Picky(ScheduleRule):
    whole_function = True

    def apply(self, sch, block):
        mark("rule")
        if sch.choose("mood", ["good", "bad"], [3, 1]) == "bad":
            raise RuntimeError("not in the mood")
        return [sch]


class Vet(Postproc):
    def apply(self, sch):
        return mark("postproc")


class Never(Postproc):
    def apply(self, sch):
        return False


class Idle(Mutator):
    def initialize(self, context):
        mark("mutator")

    def apply(self, trace):
        return None


class Blind(CostModel):
    def update(self, proposals, latencies_s):
        mark("cost_model")


class Own(Evolution):
    def propose(self, search):
        mark("strategy")
        return super().propose(search)
"""
HELPER = """
import os
from pathlib import Path


def mark(part):
    Path({marks!r}, f"{{part}}-{{os.getpid()}}").touch()
    return True
"""
SEARCH = """
[search]
rules = ["own_rules:Picky", "default"]
postprocs = ["default", "own_rules:Vet"]
mutators = ["default", "own_rules:Idle"]
cost_model = "own_rules:Blind"
strategy = "own_rules:Own"
"""


class Project:
    """A user's folder, with search parts that leave a mark in each process that uses them."""

    def __init__(self, folder):
        self.folder, self.marks = folder, folder / "marks"
        self.marks.mkdir()
        (folder / "own_rules.py").write_text(RULES)
        (folder / "own_helper.py").write_text(HELPER.format(marks=str(self.marks)))

    def job_file(self, text):
        (self.folder / "job.toml").write_text(text + SEARCH)
        return self.folder / "job.toml"

    def parts_used_outside(self, pid):
        return {
            part for part, _, by in (p.name.partition("-") for p in self.marks.iterdir()) if int(by) != pid
        }


class Command(subprocess.Popen):
    """`tilewright ARGS` in a session of its own. All that it starts carries a mark in its environment."""

    def __init__(self, args, cwd, env=None, before=(), stdout=None):
        self.mark, self.log = uuid.uuid4().hex, cwd / f"{uuid.uuid4().hex}.log"
        command = [*before, sys.executable, "-m", "tilewright_pipeline", *map(str, args)]
        env = {**os.environ, **(env or {}), "TEST_MARK": self.mark, "SPT_NOENV": "1"}
        with self.log.open("wb") as log:
            super().__init__(
                command, cwd=cwd, env=env, stdout=stdout or log, stderr=log, start_new_session=True
            )
        self.seen = set()

    def processes(self):
        """Those alive, by their mark or because they were once seen among the descendants."""
        if self.poll() is None:
            self.seen.update(psutil.Process(self.pid).children(recursive=True))
        marked = {
            p for p in psutil.process_iter(["environ"]) if self.mark in (p.info["environ"] or {}).values()
        }
        alive = []
        for process in self.seen | marked:
            try:
                alive += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
            except psutil.NoSuchProcess:
                continue
        return alive

    def finish(self):
        self.wait(400)
        return self.log.read_text()


def _until(condition, seconds=300):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.1)
    return found


@pytest.fixture(scope="session")
def until():
    return _until


@pytest.fixture(scope="module", autouse=True)
def own_locks(tmp_path_factory):
    """So that tests neither wait for real jobs on this machine nor hold them up."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(locks.FOLDER, str(tmp_path_factory.mktemp("locks")))
        for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "project").mkdir()
    yield Project(tmp_path / "project")
    for name in ("own_rules", "own_helper"):
        sys.modules.pop(name, None)


@pytest.fixture
def command(tmp_path):
    started = []

    def start(*args, **options):
        started.append(Command(args, tmp_path, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def mlflow_runs():
    """A store's runs, read from its database without the seconds that importing MLflow takes."""
    import sqlite3
    from contextlib import closing

    def read(store):
        with closing(sqlite3.connect(store / "mlflow.db")) as db:
            runs = {
                run: {"status": status} for run, status in db.execute("select run_uuid, status from runs")
            }
            for table in ("tags", "params", "latest_metrics"):
                for run, key, value in db.execute(f"select run_uuid, key, value from {table}"):
                    runs[run][key] = value
        return runs

    return read
