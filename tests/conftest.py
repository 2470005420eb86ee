import random

import numpy as np
import pytest
import torch

pytest.register_assert_rewrite("support")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    """Every file holds these generators, so even its size depends on them."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def s3():
    from support.s3 import ENVIRONMENT, S3Server

    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        with S3Server() as server:
            yield server
