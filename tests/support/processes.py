"""Real processes."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FITRIG = [sys.executable, "-m", "fitrig.training"]


def environment(**changes):
    """Returns this process's environment with the tests importable. None removes a variable."""
    own = [str(ROOT), str(ROOT / "tests/support/startup")]
    paths = os.pathsep.join(filter(None, [*own, os.environ.get("PYTHONPATH")]))
    merged = {**os.environ, "PYTHONPATH": paths, "WANDB_SERVICE": None, **changes}
    return {key: value for key, value in merged.items() if value is not None}


def run(command, cwd=None, **variables):
    return subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env=environment(**variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


def run_python(code, **variables):
    return run([sys.executable, "-c", code], **variables)


def fitrig(*arguments, cwd=None, **variables):
    return run([*FITRIG, *arguments], cwd, TF_CPP_MIN_LOG_LEVEL=None, **variables)
