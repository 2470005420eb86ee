import gc
import os

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"  # Every model here is built from a config.


@pytest.fixture(autouse=True)
def _quick_collections():
    """Both frameworks collect garbage at each start, which is slow among all that they import."""
    gc.freeze()
