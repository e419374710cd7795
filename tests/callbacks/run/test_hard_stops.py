"""Stopping a real process whose input hangs, or whose output goes nowhere."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks.compat.version import BACKEND, keras
from tests.support import inputs
from tests.support.files import list_checkpoints, read_json, step_in_name
from tests.support.models import keras_3_only
from tests.support.processes import environment
from tests.support.resuming import Script, dropout_model, outcome
from tests.support.webhook import webhook

pytestmark = pytest.mark.slow


def hang():
    time.sleep(2)  # TensorFlow reads ahead. Its loop is to use up the batches before this one.
    Path("ready").touch()
    while True:
        time.sleep(100)


def hanging_at(read, batches):
    """Hangs in the middle of a read, which has drawn its random numbers, if a file says so."""
    for number, batch in enumerate(batches, 1):
        if number == read and Path("hangs").exists():
            hang()
        yield batch


class HangingBatches(inputs.Batches):
    """Hangs at a batch of the second epoch."""

    def __init__(self, at):
        super().__init__(augments=True)
        self.at, self.epochs = at, 0

    def __getitem__(self, index):
        batch = super().__getitem__(index)
        if self.epochs and index == self.at and Path("hangs").exists():
            hang()
        return batch


def py_dataset(at, key="x", **more):
    data = HangingBatches(at)
    count = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(data, "epochs", 1))
    return {key: data, "shuffle": False, "callbacks": [count], **more}


def generator(read):
    return {"x": hanging_at(read, inputs.stream(augments=True)), "steps_per_epoch": 6}


# The arguments of `fit`, and the last step that ends before the input hangs.
HANGS = {
    "generator": (lambda: generator(10), 9),
    "PyDataset": (lambda: py_dataset(2), 8),
    "first batch of an epoch": (lambda: py_dataset(0), 6),
    "validation": (lambda: py_dataset(3, "validation_data", **inputs.arrays()), 12),
}


def script(name, **settings):
    return Script(lambda: (dropout_model(), HANGS[name][0]()), checkpoint_every=0, **settings)


def train_with_a_step_that_hangs():
    hook = keras.callbacks.Callback()
    hook.on_train_batch_end = lambda batch, logs=None: batch == 2 and hang()
    Script(lambda: (dropout_model(), inputs.arrays()), seeded=False).run("run", hook)


def train_and_talk(characters):
    """Once the file `broken` is there, it writes in every way for 20 steps, and awaits a signal."""
    held, steps = sys.stdout, []

    def talk(batch, logs=None):
        Path("ready").touch()
        while not Path("broken").exists():
            time.sleep(0.01)
        print("." * characters, flush=True)
        print("held since before the call", file=held, flush=True)
        sys.stderr.write("error\n")
        steps.append(batch)
        if len(steps) == 20:
            Path("has written").touch()

    data = {"x": np.zeros((10**6, 4)), "y": np.zeros(10**6), "batch_size": 1, "verbose": 1}
    hook = keras.callbacks.Callback()
    hook.on_train_batch_end = talk
    Script(lambda: (dropout_model(), data), seeded=False, log_every=1).run("run", hook)


@contextlib.contextmanager
def started(call, hangup="SIG_DFL", **streams):
    code = (
        f"import signal; signal.signal(signal.SIGHUP, signal.{hangup})\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"from {__name__} import *\n{call}"
    )
    with open("errors", "w") as errors:
        streams = {"stdout": subprocess.DEVNULL, "stderr": errors, **streams}
        env = environment(PYTHONUNBUFFERED=None)
        process = subprocess.Popen([sys.executable, "-c", code], env=env, **streams)
    try:
        wait_for("ready", process)
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for(name, process, text=""):
    while not (Path(name).exists() and text in Path(name).read_text()):
        assert process.poll() is None, Path("errors").read_text()
        time.sleep(0.02)


def saved_steps():
    return [step_in_name(path) for path in list_checkpoints(Path("run/checkpoints"))]


@keras_3_only
@pytest.mark.parametrize("name", HANGS)
def test_one_signal_saves_the_last_step_while_the_input_hangs_and_the_resume_is_exact(name):
    Path("hangs").touch()
    with started(f"script({name!r}).run('run')") as process:
        process.terminate()
        assert process.wait(60) == 143, Path("errors").read_text()
    summary, step = read_json("run/summary.json"), HANGS[name][1]
    assert (saved_steps(), summary["status"], summary["steps"]) == ([step], "interrupted", step)
    Path("hangs").unlink()
    resumed = outcome(script(name).run("run"), "run")
    assert resumed == outcome(script(name).run("unbroken"), "unbroken")


@keras_3_only
def test_the_stall_timeout_saves_the_last_step_and_fails_the_run():
    Path("hangs").touch()
    with webhook() as server:
        call = f"script('generator', stall_timeout_seconds=4, notify_url={server.url!r}).run('run')"
        with started(call) as process:
            assert process.wait(60) == 1, Path("errors").read_text()
    summary, said = read_json("run/summary.json"), Path("errors").read_text()
    assert (saved_steps(), summary["status"], summary["steps"]) == ([9], "failed", 9)
    assert "StalledError: No step has ended for" in summary["error"]
    assert ("since step 9" in said, "in hang\n" in said) == (True, True)
    assert [title for title, *_ in server.messages] == ["run: failed"]
    Path("hangs").unlink()
    resumed = outcome(script("generator").run("run"), "run")
    assert resumed == outcome(script("generator").run("unbroken"), "unbroken")


def test_a_second_signal_ends_a_process_whose_step_hangs():
    with started("train_with_a_step_that_hangs()") as process:
        process.terminate()
        wait_for("errors", process, "a second signal ends the process")
        process.terminate()
        assert process.wait(60) == 143


@pytest.mark.tf_data
@pytest.mark.skipif(BACKEND != "tensorflow", reason="only there does the graph read the batches")
def test_a_second_signal_ends_a_process_that_hangs_inside_a_graph():
    call = """
import tensorflow as tf
kinds = (tf.TensorSpec((4, 4)), tf.TensorSpec((4,), tf.int64))
data = tf.data.Dataset.from_generator(lambda: generator(5)["x"], output_signature=kinds)
Script(lambda: (dropout_model(), {"x": data}), seeded=False).run("run")
"""
    Path("hangs").touch()
    with started(call) as process:
        process.send_signal(signal.SIGINT)
        wait_for("errors", process, "a second signal ends the process")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130


@pytest.mark.parametrize("output", ["pipe", "terminal", "full disk"])
def test_output_that_fails_neither_ends_the_run_nor_prevents_the_save(output):
    reading, writing = pty.openpty() if output == "terminal" else os.pipe()
    if output == "full disk":
        os.dup2(os.open("/dev/full", os.O_WRONLY), writing)
    with started("train_and_talk(10)", stdout=writing, stderr=writing) as process:
        os.close(reading)
        os.close(writing)
        Path("broken").touch()
        wait_for("has written", process)
        number = signal.SIGHUP if output == "terminal" else signal.SIGTERM
        process.send_signal(number)
        process.send_signal(number)  # A shell passes on what the terminal has sent already.
        assert process.wait(60) == 128 + number
    summary = read_json("run/summary.json")
    assert (saved_steps(), summary["status"]) == ([summary["steps"]], "interrupted")
    assert summary["steps"] >= 20


def test_a_pipe_that_nobody_reads_does_not_prevent_the_save():
    Path("broken").touch()
    with started("train_and_talk(10**6)", stdout=subprocess.PIPE) as process:
        process.terminate()
        assert process.wait(60) == 143
        process.stdout.close()
    assert saved_steps() == [1]
