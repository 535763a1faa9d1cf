import os
from unittest import mock

import pytest

from tilewright_pipeline import Store
from tilewright_pipeline.tracking.connection import QUIET


@pytest.fixture(autouse=True, scope="module")
def private_environment():
    """No telemetry, no MLflow or AWS of the user's, and nothing left in the environment afterwards."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_", "AWS_"))}
    with mock.patch.dict(os.environ, kept | QUIET | {"AWS_EC2_METADATA_DISABLED": "true"}, clear=True):
        yield


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "my runs")
