import shutil

import pytest

import tilewright as tw
from gpu.checks import needs_opencl
from gpu.pretend_cuda import PretendCuda
from support import needs
from tilewright.codegen.c import nvrtc
from tilewright.runtime import driver


@pytest.fixture
def opencl():
    needs_opencl()


@pytest.fixture
def compiler():
    try:
        nvrtc.library()
    except tw.TargetError as error:
        needs(False, str(error))


@pytest.fixture
def cuda(compiler, monkeypatch, tmp_path):
    """Makes `cuda` targets run on the CPU."""
    needs(shutil.which("g++"), "g++, to run CUDA C on the CPU")
    yield (pretend := PretendCuda(monkeypatch, tmp_path))
    driver._driver.cache_clear()
    assert pretend.depth == 0
