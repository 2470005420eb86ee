import importlib.util

import pytest

import ckptreg


@pytest.mark.skipif(importlib.util.find_spec("mmcv") is not None, reason="mmcv is installed")
def test_the_error_names_the_extra():
    with pytest.raises(ImportError, match=r"ckptreg\[mmcv\]"):
        ckptreg.MMCVHook  # noqa: B018
