"""Job files and the command line: everything that is checked before Ray starts."""

import json
import subprocess
import sys

import pytest

import tilewright as tw
from support import ROOT
from tilewright_pipeline.cli import COMMANDS, main
from tilewright_pipeline.cluster import session
from tilewright_pipeline.job.load import load_job
from tilewright_pipeline.job.plugins import load_plugins
from tilewright_pipeline.job.spec import JobSpec

MATMUL = "matmul:m=8,n=8,k=8"
JOB = f"""
name = "mine"
targets = ["llvm:threads=1"]
trials = 7

[[workloads]]
op = "matmul:k=8"
name = "mm"
weight = 2
sweep = {{ "m,n" = [4, 8], transpose_b = [false, true] }}

[[workloads]]
script = "kernels/square.py"

[[workloads]]
op = "{MATMUL}"
"""


@pytest.fixture(autouse=True)
def no_ray(monkeypatch, tmp_path):
    monkeypatch.setattr(session, "session", lambda *_: pytest.fail("Ray was started"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def job_file(tmp_path):
    (tmp_path / "jobs/kernels").mkdir(parents=True)
    (tmp_path / "jobs/kernels/square.py").write_text(tw.ops.softmax(m=4, n=8).script())
    (tmp_path / "jobs/job.toml").write_text(JOB)
    return tmp_path / "jobs/job.toml"


def test_a_job_file_sweeps_shapes_and_merges_equal_workloads(job_file):
    job = load_job([job_file])
    assert (job.name, job.targets, job.trials, job.seconds) == ("mine", ["llvm:threads=1"], 7, None)
    assert {w.name: (w.weight, w.func.params[-1].shape) for w in job.workloads} == {
        "mm_m4_n4_transpose_bfalse": (2, (4, 4)),
        "mm_m4_n4_transpose_btrue": (2, (4, 4)),
        "mm_m8_n8_transpose_bfalse": (3, (8, 8)),
        "mm_m8_n8_transpose_btrue": (2, (8, 8)),
        "square": (1, (4, 8)),
    }


def test_options_override_the_file_and_a_budget_is_replaced_whole(job_file):
    job = load_job([job_file, "softmax:m=2,n=3"], targets="LLVM", seconds=5, seed=3, store="there")
    assert (job.targets, job.seconds, job.trials, job.seed, job.store) == (["llvm"], 5, None, 3, "there")
    assert job.workloads[-1].name == "softmax_m2_n3"
    assert load_job([MATMUL]).seconds == 15


def test_a_file_as_windows_saves_it_is_the_same_job(job_file):
    clean = load_job([job_file]).to_data()
    for path in (job_file, job_file.parent / "kernels/square.py"):
        text = path.read_text().replace("trials", "Trials").replace("\n", "\r\n")
        path.write_bytes(text.encode("utf-8-sig"))
    assert load_job([job_file]).to_data() == clean


def test_a_job_as_data_needs_none_of_its_files(job_file):
    job = load_job([job_file])
    (job_file.parent / "kernels/square.py").unlink()
    again = JobSpec.from_data(json.loads(json.dumps(job.to_data())))
    assert [w.key for w in again.workloads] == [w.key for w in job.workloads]
    assert again.to_data() == job.to_data()


def test_different_workloads_never_share_a_name(tmp_path):
    for folder, n in (("a", 4), ("b", 8)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "k.py").write_text(tw.ops.softmax(m=4, n=n).script())
    assert [w.name for w in load_job(["a/k.py", "b/k.py"]).workloads] == ["k", "k_2"]


@pytest.mark.parametrize("path", sorted((ROOT / "conf").glob("*.toml")), ids=lambda path: path.name)
def test_the_shipped_job_files_load(path):
    assert len(load_job([path]).workloads) >= 3


def test_own_parts_are_found_beside_the_job_file_with_what_they_import(project):
    job = load_job([project.job_file(f'workloads = ["{MATMUL}"]')])
    assert load_plugins(job) == [str(project.folder / name) for name in ("own_helper.py", "own_rules.py")]


ONE = f'[[workloads]]\nop = "{MATMUL}"\n'


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f"secnds = 5\n{ONE}", "did you mean 'seconds'"),
        (f"{ONE}wieght = 2", "workload 1: unknown key 'wieght'; did you mean 'weight'"),
        (f"{ONE}seconds = 2", "goes above the first [table]"),
        (f"{ONE}weight = nan", "weight must be a positive number"),
        (f"trials = 2.5\n{ONE}", "trials must be a whole number"),
        (f"trials = true\n{ONE}", "trials must be a whole number"),
        (f"seconds = -1\n{ONE}", "seconds must be a positive number"),
        (f'targets = ["lvm"]\n{ONE}', "did you mean 'llvm'"),
        (f"targets = []\n{ONE}", "targets is empty"),
        (f'{ONE}script = "a.py"', "exactly one of"),
        (f"{ONE}sweep = {{ dtype = [] }}", "one value or more"),
        (f"{ONE}sweep = {{ m = [1] }}", "m is given twice"),
        (f"{ONE}sweep = {{ a = {list(range(200))}, b = {list(range(200))} }}", "40000 points"),
        (f'{ONE}[search]\nrule = ["a:B"]', "did you mean 'rules'"),
        (f'{ONE}[search]\nrules = ["nowhere:Rule"]', "cannot import 'nowhere:Rule'"),
        (f'{ONE}[search]\nrules = ["json:loads"]', "expected a ScheduleRule"),
        (f"{ONE}[cluster]\nlabels = {{ zone = 1 }}", "zone must be text"),
        ('workloads = ["matmull:m=1"]', "did you mean 'matmul'"),
        ('workloads = ["gone.py"]', "gone.py does not exist"),
        ("seconds = 5", "nothing to tune"),
        ("seconds = ", "not valid TOML"),
        ("a = " + "[" * 100_000, "not valid TOML"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_mistake_in_a_job_file_is_one_message(tmp_path, capsys, text, said):
    (tmp_path / "job.toml").write_text(text)
    assert main(["tune", "job.toml"]) == 1
    [message] = capsys.readouterr().err.splitlines()
    assert said in message
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["tune"], "nothing to tune"),
        (["tun"], "did you mean 'tune'"),
        (["tune", MATMUL, "--trails", "3"], "did you mean '--trials'"),
        (["tune", MATMUL, "--trials", "0"], "trials must be a positive"),
        (["tune", "--trials", "3", MATMUL, "--seed", "1", "matmul:mm=1"], "did you mean 'm'"),
        (["tune", "notes.txt"], "no job file"),
        (["tune", "kernal.py"], "did you mean 'kernel.py'"),
        (["tune", "kernel.py"], "kernel.py"),
        (["tune", MATMUL, "--shape", "x=1x2"], "this job has none"),
        (["tune", "model.onnx", "--shape", "x=1xN"], "like 1x128"),
        (["tune", MATMUL, "--target", "llvm:threads=1000"], "for 1000 threads"),
        (["tune", MATMUL, "--target", "hexagon"], "this machine cannot run hexagon"),
        (["tune", MATMUL, "--store", "kernel.py/runs"], "kernel.py"),
        (["tune", MATMUL, "--resume", "abc"], "keeps its workloads"),
        (["tune", "--resume", "abc"], "abc"),
        (["tune", MATMUL, "--address", "127.0.0.1:1"], "cannot reach a Ray cluster"),
        (["targets", "--address", "http://127.0.0.1:1"], "is for `submit`"),
        (["submit", MATMUL, "--address", "http://127.0.0.1:1"], "vanish"),
        (["submit", MATMUL, "--address", "http://127.0.0.1:1", "--store", "~/runs"], "vanish"),
        (["submit", MATMUL, "--address", "x", "--store", "/tmp/ray/session_latest/runs"], "vanish"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_mistake_on_the_command_line_is_one_message(tmp_path, capsys, words, said):
    (tmp_path / "kernel.py").write_text("open('ran', 'w')")
    with pytest.raises(SystemExit) as ended:
        sys.exit(main(words))
    error = capsys.readouterr().err
    assert ended.value.code in (1, 2)
    assert said in error and error.count("error: ") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["kernel.py"]


def test_help_lists_every_command_and_imports_nothing_heavy():
    words = [sys.executable, "-X", "importtime", "-m", "tilewright_pipeline", "--help"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert all(f"    {name} " in done.stdout for name in COMMANDS)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"numpy", "ray", "mlflow", "pyarrow", "pandas", "llvmlite", "rich"}
