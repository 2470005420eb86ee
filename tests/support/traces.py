"""A run directory in the terms of the recorded traces."""

import os

import torch

from support import reference
from support.runs import names


def look(trace, directory, seen):
    files = {}
    for name in names(directory):
        path = directory / name
        if path.is_symlink():
            files[name] = {"symlink": os.readlink(path)}
            continue
        identity = (name, path.stat().st_ino, path.stat().st_ctime_ns)
        if identity not in seen:
            assert path.stat().st_nlink == 1
            payload = torch.load(path, weights_only=True)
            assert set(payload) == {*trace["payload_keys"], "ckptreg"}
            weights = payload[trace["payload_keys"][0]]
            assert weights[trace["key_prefix_in_file"] + "0.bias"][0] == payload["epoch"]
            seen[identity] = {k: v for k, v in payload.items() if k == "epoch" or "max_" in k}
            if "metrics" in payload:
                assert {**payload["metrics"], "epoch": payload["epoch"]} == seen[identity]
        files[name] = seen[identity]
    return files


def recorded_listings(case):
    return [row["files"] for row in reference.recorded("traces", case)["rows"]]
