"""`fitrig train` on real worker processes."""

import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest

from fitrig.training import find_checkpoint
from tests.support.command_line import run_here
from tests.support.datasets import write_npz
from tests.support.files import read_json, read_rows
from tests.support.network import loopback_only
from tests.support.processes import FITRIG, environment
from tests.support.wandb_files import offline_runs
from tests.training.distributed.jobs import by_tf_config, run_job

# Worker 1 sends itself the signal in the file `fate`, before the 10th step. With 0, Python hangs.
MODEL = """
import ctypes, json, os, pathlib
import keras, tensorflow as tf

def meet_fate(step):
    fate = pathlib.Path("fate")
    if step == 9 and fate.exists() and json.loads(os.environ["TF_CONFIG"])["task"]["index"]:
        number = int(fate.read_text())
        fate.unlink()
        os.kill(os.getpid(), number) if number else ctypes.PyDLL(None).sleep(999)

class Mortal(keras.Sequential):
    def train_step(self, data):
        tf.numpy_function(meet_fate, [self.optimizer._iterations.value], [])
        return super().train_step(data)

def build(shape, classes):
    hidden = [keras.layers.Dense(8, use_bias=False), keras.layers.BatchNormalization(momentum=0.5)]
    return Mortal([keras.Input(shape), *hidden, keras.layers.ReLU(), keras.layers.Dense(classes)])
"""
pytestmark = pytest.mark.slow

TRAIN = [*FITRIG, "train", "job.yml"]


@pytest.fixture(autouse=True)
def _job():
    """Four steps an epoch, the last of one sample. 19 samples to validate, and one to test."""
    write_npz("job.npz", train=50, test=1)
    Path("mortal.py").write_text(MODEL)
    Path("job.yml").write_text("""
        epochs: 4
        batch_size: 10
        data: {name: npz, path: job.npz, validation_split: 0.38}
        model: {name: "mortal:build"}
        optimizer:
          learning_rate: 0.02
          gradient_accumulation_steps: 2
          params: {global_clipnorm: 0.5}
        callbacks: {checkpoint_every: 3}
    """)


def weights(run):
    with h5py.File(find_checkpoint(run, "last")) as file:
        found = []
        file["layers"].visititems(lambda _, item: found.append(item))
        return np.concatenate([item[()].ravel() for item in found if hasattr(item, "shape")])


def assert_close(run, other):
    np.testing.assert_allclose(weights(run), weights(other), atol=1e-5)
    for file, key in (("steps.jsonl", "loss"), ("validation.jsonl", "metrics")):
        rows, expected = read_rows(f"{run}/{file}"), read_rows(f"{other}/{file}")
        assert [row["step"] for row in rows] == [row["step"] for row in expected]
        for row, same in zip(rows, expected, strict=True):
            assert row[key] == pytest.approx(same[key], abs=1e-5)
    tests = [read_json(f"{each}/summary.json")["test"] for each in (run, other)]
    assert tests[0] == pytest.approx(tests[1], abs=1e-5)


def launch(*flags, fate=None, meanwhile=None):
    """Returns the exit code and the errors of `--workers 2`, once none of its processes is left."""
    if fate is not None:
        Path("fate").write_text(str(int(fate)))
    command = [*loopback_only(), *TRAIN, "--workers=2", *flags]
    with open("errors", "w") as errors:
        launcher = subprocess.Popen(command, env=environment(), stderr=errors)
    try:
        while len(workers := psutil.Process(launcher.pid).children()) < 2:
            assert launcher.poll() is None, Path("errors").read_text()
            time.sleep(0.05)
        if meanwhile is not None:
            meanwhile(launcher)
        launcher.wait(timeout=400)
    finally:
        launcher.kill()
    while meanwhile is not None and any(map(is_alive, workers)):
        time.sleep(0.05)
    assert not any(map(is_alive, workers))
    return launcher.returncode, Path("errors").read_text()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_two_workers_train_as_one_and_lose_nothing_to_any_fate():
    assert run_here("train", "job.yml", "--run_dir=alone") == 0
    assert launch("--run_dir=whole", "--callbacks.wandb=true") == (0, "")
    assert_close("whole", "alone")
    assert len(offline_runs()) == 1
    assert read_json("whole/summary.json")["hardware"]["workers"] == 2
    # The workers' shares add up to the data that one process sees, so nothing is left to do.
    assert run_here("validate", "whole") == 0
    assert len(read_rows("whole/validation.jsonl")) == 6

    flags = ["--run_dir=a", "--resume", "--callbacks.keep_last=9"]
    code, errors = launch(*flags, fate=signal.SIGKILL)
    assert (code, read_json("a/summary.json")["status"]) == (1, "failed")
    assert "another worker has died" in errors
    assert "worker 1 died of signal 9" in errors
    shutil.copytree("a", "b")
    code, errors = launch(*flags, "--steps_per_execution=1", fate=signal.SIGTERM)
    assert (code, read_json("a/summary.json")["status"]) == (143, "interrupted")
    assert errors == "fitrig: SIGTERM received. Saving step 10, then stopping.\n"
    assert launch(*flags) == (0, "")
    assert weights("a").tobytes() == weights("whole").tobytes()
    assert Path("a/steps.jsonl").read_text() == Path("whole/steps.jsonl").read_text()

    assert run_here("train", "job.yml", "--run_dir=b", "--resume") == 0
    assert_close("b", "alone")


def test_workers_train_a_run_that_is_named_by_a_url():
    url = Path("bucket").absolute().as_uri()
    assert launch(f"--run_dir={url}", "--epochs=2") == (0, "")
    shutil.rmtree("runs")
    assert find_checkpoint(url, "last").name.startswith("step_00000008")
    assert find_checkpoint(url, "best").exists()


def test_a_stuck_worker_ends_the_job():
    code, errors = launch("--run_dir=a", "--worker_timeout_seconds=15", fate=0)
    assert code == 1
    assert "has not answered for 15 s" in errors
    assert "worker 1 did not stop, and is being killed" in errors
    assert "step_00000009" in find_checkpoint("a", "last").name


def test_workers_save_and_stop_when_their_launcher_is_killed():
    def kill(launcher):
        while len(list(Path("a/checkpoints").glob("step*"))) < 2:
            assert launcher.poll() is None
            time.sleep(0.05)
        launcher.kill()

    flags = ["--epochs=99999", "--callbacks.checkpoint_every=0.3s", "--validation.patience=9999"]
    launch("--run_dir=a", *flags, meanwhile=kill)
    summary = read_json("a/summary.json")
    assert summary["status"] == "interrupted"
    assert f"step_{summary['steps']:08d}" in find_checkpoint("a", "last").name


def test_the_same_command_under_mpiexec_stops_early():
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent)
    if mpiexec is None:
        pytest.skip("mpich is not installed")
    stopping = ["--validation.stop_at_target", "--validation.target=0"]
    ((code, output),) = run_job(([mpiexec, "-n", "2", *TRAIN, "--workers=2", *stopping], {}))
    assert code == 0, output
    (summary,) = map(read_json, Path("runs").glob("*/summary.json"))
    assert (summary["hardware"]["workers"], summary["steps"]) == (2, 3)
    assert output.count("Best checkpoint") == 1


def test_the_same_command_under_slurm_diverges():
    step = {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_STEP_TASKS_PER_NODE": "2",
    }
    command = [*TRAIN, "--run_dir=a", "--optimizer.learning_rate=1e38"]
    chief, other = run_job(*((command, {**step, "SLURM_PROCID": rank}) for rank in "01"))
    assert (chief[0], other) == (3, [3, ""])
    assert "The run diverged at step" in chief[1]


def test_workers_that_differ_are_refused():
    chief, other = run_job(*by_tf_config(TRAIN, [*TRAIN, "--epochs=5"]))
    assert (chief, other) == ([2, "fitrig: Worker 1 differs from the chief in: epochs.\n"], [2, ""])
    assert not Path("runs").exists()


def test_a_worker_that_never_comes_is_not_waited_for_for_ever():
    ((code, output),) = run_job(*by_tf_config([*TRAIN, "--worker_timeout_seconds=2"], size=2))
    assert code == 1
    assert "could not form a cluster" in output
