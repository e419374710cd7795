"""The versions and the hardware that a run's results depend on."""

from __future__ import annotations

import contextlib
import os
import platform
import sys
from importlib import metadata
from typing import Any

import psutil

from ..compat.version import BACKEND, KERAS_VERSION
from . import device


def describe_environment(workers: int) -> dict[str, Any]:
    """Return the `versions` and `hardware` of summary.json."""
    versions = {"python": platform.python_version(), "keras": KERAS_VERSION}
    versions.update({name: str(sys.modules[name].__version__) for name in (BACKEND, "numpy")})
    with contextlib.suppress(metadata.PackageNotFoundError):
        versions["fitrig"] = metadata.version("fitrig")
    hardware = {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu_cores": os.cpu_count(),
        "threads": device.threads(),
        "workers": workers,
        "memory_mb": psutil.virtual_memory().total // 2**20,
        "accelerators": device.accelerators(),
    }
    return {"versions": versions, "hardware": hardware}


def arithmetic(model: Any) -> dict[str, Any]:
    """Return what, beside the hardware, must stay the same for results to be the same."""
    version = str(sys.modules[BACKEND].__version__)
    return {
        "threads": device.threads(),
        "cpu_kernels": device.cpu_kernels(),
        "replicas": device.replicas(model),
        "keras": KERAS_VERSION,
        "backend": f"{BACKEND} {version}",
    }
