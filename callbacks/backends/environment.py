"""The versions and the hardware that a run's results depend on."""

from __future__ import annotations

import math
import os
import platform
import sys
from typing import Any

import psutil

from ..compat.version import BACKEND, IS_KERAS_2, KERAS_VERSION, keras
from ..core.installation import installed_version
from . import device


def describe_environment(model: Any, workers: int) -> dict[str, Any]:
    """Return the `versions` and `hardware` of summary.json."""
    versions = {"python": platform.python_version(), "keras": KERAS_VERSION}
    versions.update({name: str(sys.modules[name].__version__) for name in (BACKEND, "numpy")})
    if version := installed_version():
        versions["fitrig"] = version
    mesh = _mesh()
    hardware = {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu_cores": os.cpu_count(),
        "threads": device.threads(),
        "workers": workers,
        "devices": math.prod(mesh.values()) if mesh else max(workers, device.replicas(model)),
        "mesh": mesh,
        "memory_mb": psutil.virtual_memory().total // 2**20,
        "accelerators": device.accelerators(),
        "deterministic_kernels": device.is_deterministic(),
    }
    return {"versions": versions, "hardware": hardware}


def arithmetic(model: Any, workers: int) -> dict[str, Any]:
    """Return the versions and settings on which the last bits of a result depend."""
    version = str(sys.modules[BACKEND].__version__)
    return {
        "threads": device.threads(),
        "cpu_kernels": device.cpu_kernels(),
        "deterministic_kernels": device.is_deterministic(),
        "replicas": device.replicas(model),
        "workers": workers,
        "mesh": " x ".join(f"{size} {axis}" for axis, size in (_mesh() or {}).items()) or "none",
        "keras": KERAS_VERSION,
        "backend": f"{BACKEND} {version}",
    }


def _mesh() -> dict[str, int] | None:
    """Return how many devices lie along each axis of Keras's distribution, if there is one."""
    distribution = None if IS_KERAS_2 else keras.distribution.distribution()
    if distribution is None:
        return None
    return dict(zip(distribution.device_mesh.axis_names, map(int, distribution.device_mesh.shape)))
