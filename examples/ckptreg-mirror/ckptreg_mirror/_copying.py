"""The copy that both plugins make."""

from __future__ import annotations

import ckptreg


def copy(checkpoint: ckptreg.Checkpoint, destination: str) -> None:
    """Make a verified copy that stands alone, and that appears whole or not at all."""
    data = ckptreg.read(checkpoint.path)
    if data.get("ckptreg", {}).get("files"):  # `read` has given only the folder's manifest.
        raise ValueError(
            f"{checkpoint.path} is a folder from save_folder(), which this plugin cannot copy. "
            "Leave the plugin out, and copy the run's directory with a tool such as rclone."
        )
    ckptreg.write(data, destination)
