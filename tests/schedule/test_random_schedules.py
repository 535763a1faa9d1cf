"""The schedule fuzzer under Hypothesis, in a child process because a stray access ends it."""

import subprocess
import sys

from support import ROOT


def test_random_steps_are_refused_or_keep_the_result():
    command = [sys.executable, "-X", "faulthandler", ROOT / "fuzz" / "schedules.py", "--hypothesis", "300"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-6000:]
