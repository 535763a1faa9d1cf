"""TVM MetaSchedule, run by the Python of its own environment.

peer.py tune FOLDER NAME THREADS    tunes FOLDER/NAME.py for 256 trials, and writes FOLDER/NAME.json
peer.py serve THREADS               times such winners
"""

from __future__ import annotations

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import tvm
from contender import Call, serve
from tvm.s_tir import meta_schedule

TRIALS = 256


def target() -> tvm.target.Target:
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    return tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": int(sys.argv[-1])})


def tune(script: Path) -> None:
    func = tvm.script.from_source(script.read_text())
    with tempfile.TemporaryDirectory() as folder:
        began = time.time()
        meta_schedule.tune_tir(func, target(), work_dir=folder, max_trials_global=TRIALS, seed=0)
        tuning_s = time.time() - began
        lines = Path(folder, "database_tuning_record.json").read_text().splitlines()
    records = [json.loads(line)[1] for line in lines]
    latencies = [sum(record[1]) / len(record[1]) for record in records]
    result = {
        "cpu": str(tvm.target.codegen.llvm_get_system_cpu()),
        "threads": int(sys.argv[-1]),
        "trials": len(records),
        "tuning_s": tuning_s,
        "best_s": min(latencies),
        "latencies_s": latencies,
        "traces": [records[latencies.index(min(latencies))][0]],
    }
    script.with_suffix(".json").write_text(json.dumps(result))


def load(request: dict[str, Any], arrays: list[Any]) -> tuple[Call, Call]:
    sch = tvm.s_tir.Schedule(tvm.script.from_source(request["script"]))
    arrays = [array.reshape(shape) for array, shape in zip(arrays, request["shapes"])]
    tvm.s_tir.schedule.Trace.apply_json_to_schedule(request["trace"], sch)
    function = tvm.tirx.build(sch.mod, target()).main
    tensors = [tvm.runtime.tensor(array) for array in arrays]
    return lambda: function(*tensors), tensors[-1].numpy


if __name__ == "__main__":
    if sys.argv[1] == "tune":
        tune(Path(sys.argv[2], sys.argv[3] + ".py"))
    else:
        serve(load)
