import gc
import os
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.register_assert_rewrite("support")
torch.set_num_threads(1)


def pytest_configure():
    """Keep temporary folders in memory where there is room, since every save waits for fsync."""
    if os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 2**31:
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector away from what the imports make, which takes it seconds."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def tmp_path(tmp_path, request):
    """A folder on a real disk for tests of the disk itself, and for those that may need room."""
    if any(map(request.node.get_closest_marker, ("disk", "slow", "install"))):
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder).resolve()
    else:
        yield tmp_path


@pytest.fixture(autouse=True)
def _seeded():
    """Every file holds these generators, so even its size depends on them."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def s3():
    pytest.importorskip("s3fs")  # The oldest environment has no drivers for stores.
    from support.s3 import ENVIRONMENT, S3Server

    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        with S3Server() as server:
            yield server
