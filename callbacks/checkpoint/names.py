"""What checkpoint files are called."""

from __future__ import annotations

import re
from pathlib import Path

_EPOCH = re.compile(r"epoch_(\d+(?:\.\d+)?(?:e-?\d+)?)(?:(?:\.weights)?\.h5|\.hdf5|\.keras)$")
_OWN = re.compile(r"step_(\d{8,})(?:_epoch_[\d.]+)?(?:\.weights)?\.h5")


def checkpoint_name(step: int, epoch: float | None, suffix: str) -> str:
    """Return a name such as `step_00000120_epoch_1.5.weights.h5`."""
    if epoch is None:
        return f"step_{step:08d}{suffix}"
    return f"step_{step:08d}_epoch_{f'{epoch:.4f}'.rstrip('0').rstrip('.')}{suffix}"


def epoch_in_name(path: Path) -> float | None:
    match = _EPOCH.search(path.name)
    return float(match[1]) if match else None


def step_in_name(path: Path) -> int | None:
    """Return the step, if the name is one that fitrig gives."""
    match = _OWN.fullmatch(path.name)
    return int(match[1]) if match else None


def list_checkpoints(folder: Path) -> list[Path]:
    """Return the files in a folder that are named as fitrig names them, in order of step."""
    try:
        paths = list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    steps = ((step_in_name(path), path) for path in paths)
    return [path for _, path in sorted(pair for pair in steps if pair[0] is not None)]
