"""What a machine offers, and the locks on it."""

import json
import threading

from support import needs
from tilewright.target import Target
from tilewright_pipeline.cli import main
from tilewright_pipeline.cluster import devices, locks


def test_a_runner_gets_whole_cores_and_builders_get_the_others(monkeypatch):
    monkeypatch.setattr(devices, "allowed_cores", lambda: tuple(range(8)))
    monkeypatch.setattr(devices, "_physical", lambda core: core % 4)
    machine = devices.survey(["llvm:threads=2"])
    assert (machine.devices[0].cores, machine.spare, machine.pinned) == ((2, 3), (0, 1, 4, 5), True)
    assert devices.survey(["llvm:threads=2", "llvm"]).spare == ()


def test_a_node_with_a_share_of_a_machine_compiles_for_that_share():
    needs(len(devices.allowed_cores()) > 1, "two cores")
    machine = devices.survey(["llvm", "llvm:threads=2", "hexagon"], cpus=1)
    assert [Target.parse(device.resolved).cpu.threads for device in machine.devices] == [1]
    assert machine.refusals.keys() == {"llvm:threads=2", "hexagon"}
    assert not machine.pinned


def test_targets_lists_this_cpu(capsys):
    assert main(["targets", "--json"]) == 0
    [cpu] = [row for row in json.loads(capsys.readouterr().out) if row["target"] == "llvm"]
    assert cpu["resolved"] == str(Target.parse("llvm").resolved())


def test_a_waiting_runner_goes_before_later_builders_and_after_earlier_ones(until):
    order = []

    def take(name, names, alone):
        def hold():
            with locks.holding(names, alone=alone):
                order.append(name)

        (thread := threading.Thread(target=hold)).start()
        return thread

    with locks.holding(["cpu0", "cpu1"], alone=False):
        take("sharer", ["cpu0"], alone=False).join()
        take("elsewhere", ["cpu2"], alone=True).join()
        runner = take("runner", ["cpu0", "cpu1"], alone=True)
        until(lambda: _gate_is_held("cpu0"))
        late = take("late", ["cpu0"], alone=False)
        late.join(0.1)
        order.append("early")
    runner.join()
    late.join()
    assert order == ["sharer", "elsewhere", "early", "runner", "late"]


def _gate_is_held(name):
    import fcntl
    import os

    with open(f"{os.environ[locks.FOLDER]}/{name}.gate") as gate:
        try:
            fcntl.flock(gate, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
