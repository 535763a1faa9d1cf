"""The examples of docs/results.md, on the real trials of the version 1 store."""

import ast
import shutil

from store.making import FIXTURE, examples


def test_every_example_runs_and_answers(tmp_path, monkeypatch):
    shutil.copytree(FIXTURE, tmp_path / "runs")
    monkeypatch.chdir(tmp_path)
    names, answers = {}, []
    for code in examples("results.md"):
        *steps, last = ast.parse(code).body
        exec(ast.unparse(steps), names)
        if isinstance(last, ast.Expr):
            answers.append(eval(ast.unparse(last), names))
        else:
            exec(ast.unparse(last), names)
    assert (names["c"] == 59).all()
    best, failures, *others = answers[1:]
    assert list(best.workload_name) == ["matmul", "softmax"]
    assert failures["size"].sum() == (names["trials"].status != "ok").sum()
    assert len(others) == 8 and all(len(answer) for answer in others)
