"""What tests share: finding optional tools and the folder of peer workloads."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"


def needs(condition, reason):
    """Skip the running test unless `condition` holds. In CI, fail instead."""
    if not condition:
        if os.environ.get("CI", "").lower() == "true":
            pytest.fail(f"CI must provide this: {reason}")
        pytest.skip(reason)
