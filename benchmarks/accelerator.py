"""What `make test-gpu` runs: the main paths and two benchmarks, on whatever accelerator is there.

It needs Keras, psutil, and JAX or PyTorch. fitrig itself need not be installed. It tries each back
end that is installed, or the one that KERAS_BACKEND names.
"""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SECONDS = 570  # For everything, so that it ends within ten minutes.
DESCRIBE = """
from fitrig.callbacks.backends import device
from fitrig.callbacks.compat.version import BACKEND, keras
names = ", ".join(device.accelerators()) or "no accelerator, so on the CPU"
print(f"## Keras {keras.__version__} on {BACKEND} {__import__(BACKEND).__version__}: {names}")
"""
DETERMINISTIC = {
    "XLA_FLAGS": "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
}


def run(arguments: list[str], seconds: float, variables: dict[str, str]) -> str | None:
    """Print what a Python process prints, and return it; None if the process has failed."""
    command, environment = [sys.executable, *arguments], {**os.environ, **variables}
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=seconds, check=False
        )
    except subprocess.TimeoutExpired:
        print(f"FAILED: {Path(arguments[0]).name} took over {seconds:.0f} s.\n", flush=True)
        return None
    print(done.stdout + done.stderr[-3000:] * bool(done.returncode), flush=True)
    return None if done.returncode else done.stdout


def try_backend(backend: str, seconds: float, package_folder: str) -> bool:
    paths = os.pathsep.join(filter(None, [package_folder, os.environ.get("PYTHONPATH")]))
    variables = {"KERAS_BACKEND": backend, "PYTHONPATH": paths}
    described = run(["-c", DESCRIBE], 0.1 * seconds, variables)
    if described is None:
        return False
    model = "transformer" if "no accelerator" in described else "large"
    jobs = [
        (["main_paths.py"], 0.25, DETERMINISTIC),
        (["every_step.py", model], 0.35, {"ROUNDS": "5", "QUICK": "1"}),
        (["checkpoints.py", model], 0.3, {"ROUNDS": "2"}),
    ]
    results = [
        run([str(HERE / script), *rest], share * seconds, {**variables, **more})
        for (script, *rest), share, more in jobs
    ]
    return None not in results


def main() -> bool:
    wanted = [os.environ["KERAS_BACKEND"]] if "KERAS_BACKEND" in os.environ else ["jax", "torch"]
    backends = [each for each in wanted if importlib.util.find_spec(each)]
    if not backends or not all(map(importlib.util.find_spec, ("keras", "psutil"))):
        sys.exit(f"{sys.executable} needs keras, psutil, and {' or '.join(wanted)}.")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "fitrig").symlink_to(HERE.parent)
        results = [try_backend(each, SECONDS / len(backends), folder) for each in backends]
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
