"""A run records where it came from, with no secret."""

import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from tests.support.files import read_json
from tests.support.models import Raiser, constant_model, fit, on_one_backend
from tests.support.processes import run

SCRIPT = """
import os, signal
import numpy as np
from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import keras

model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
kill = keras.callbacks.Callback()
kill.on_checkpoint = lambda path: os.kill(os.getpid(), signal.SIGKILL)
callbacks = CallbackFactory.from_hyperparams({"run_dir": "run", "checkpoint_every": 2})
model.fit(np.ones((3, 1)), np.ones(3), 1, verbose=0, callbacks=[*callbacks, kill])
"""


@pytest.mark.slow
@on_one_backend
def test_a_killed_run_has_its_source_its_description_and_the_steps_on_the_disk():
    def git(*words):
        who = ("-c", "user.name=test", "-c", "user.email=test@localhost")
        return subprocess.check_output(["git", *who, *words], text=True).strip()

    Path("train.py").write_text(SCRIPT)
    for words in (["init", "-q"], ["add", "train.py"], ["commit", "-qm", "First"]):
        git(*words)
    Path("train.py").write_text(f'{SCRIPT}db_password = "hunter2hunter2"\nwidth = 77\n')
    assert run([sys.executable, "train.py", "--api_key", "hunter3hunter3"]).returncode == -9
    summary = read_json("run/summary.json")
    source = summary["source"]
    assert (source["commit"], source["dirty"]) == (git("rev-parse", "HEAD"), True)
    assert (source["host"], source["command"][1:3]) == (
        socket.gethostname(),
        ["train.py", "--api_key"],
    )
    assert "+width = 77" in Path("run/source/changes.diff").read_text()
    assert f"numpy=={np.__version__}" in Path("run/source/packages.txt").read_text().split()
    assert [p for p in Path("run").rglob("*") if p.is_file() and b"hunter" in p.read_bytes()] == []
    assert (summary["status"], summary["steps"]) == ("running", 2)
    assert summary["description"]["model"]["parameters"] == 2


def test_a_failure_leaves_its_traceback_without_secrets_until_the_run_goes_on():
    settings = {"run_dir": "run", "resume": True, "db_password": "hunter2hunter2"}
    failure = Raiser(OSError("cannot log in with hunter2hunter2"))
    with pytest.raises(OSError, match="cannot log in"):
        fit(constant_model(), [1, 2], [failure, *CallbackFactory.from_hyperparams(settings)])
    error = read_json("run/summary.json")["error"]
    assert ("raise self.error" in error, error.splitlines()[-1]) == (
        True,
        "OSError: cannot log in with (hidden)",
    )
    fit(constant_model(), [1, 2], CallbackFactory.from_hyperparams(settings))
    assert read_json("run/summary.json")["error"] is None
