"""`fitrig train` on real worker processes."""

import contextlib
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
from tests.support.processes import FITRIG, environment, run
from tests.support.wandb_files import offline_runs
from tests.training.distributed.jobs import by_tf_config, run_job

# Worker 1 sends itself the signal in the file `fate`, before the 10th step. With 0, Python hangs.
MODEL = """
import ctypes, os, pathlib
import keras, tensorflow as tf

def meet_fate(step):
    fate = pathlib.Path("fate")
    if step == 9 and fate.exists() and '"type": "worker"' in os.environ["TF_CONFIG"]:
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


def two_workers(*flags, fate=None):
    """Returns the exit code and the output of the chief, and the other's exit code."""
    if fate is not None:
        Path("fate").write_text(str(int(fate)))
    (code, output), (other, _) = run_job(*by_tf_config([*TRAIN, *flags], [*TRAIN, *flags]))
    return code, output, other


def test_replicas_on_one_machine_train_as_one_and_listen_on_no_port():
    assert run_here("train", "job.yml", "--run_dir=alone") == 0
    listening, command = set(), [*TRAIN, "--workers=2", "--run_dir=a"]
    with psutil.Popen(command, env=environment(), stdout=subprocess.PIPE) as job:
        while job.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                sockets = (s for p in (job, *job.children(True)) for s in p.net_connections())
                listening |= {each.laddr for each in sockets}
            time.sleep(0.02)
        assert (job.returncode, listening) == (0, set())
        assert b"with 2 workers" in job.stdout.read()
    assert read_json("a/summary.json")["hardware"]["devices"] == 2
    assert_close("a", "alone")


def test_two_workers_train_as_one_and_lose_nothing_to_any_fate():
    assert run_here("train", "job.yml", "--run_dir=alone") == 0
    code, output, _ = two_workers("--run_dir=whole", "--callbacks.wandb=true")
    assert (code, output.count("fitrig: "), "open on every interface" in output) == (0, 1, True)
    assert_close("whole", "alone")
    assert len(offline_runs()) == 1
    assert read_json("whole/summary.json")["hardware"]["workers"] == 2
    # The workers' shares add up to the data that one process sees, so nothing is left to do.
    assert run_here("validate", "whole") == 0
    assert len(read_rows("whole/validation.jsonl")) == 6

    flags = ["--run_dir=a", "--resume", "--callbacks.keep_last=9"]
    code, output, _ = two_workers(*flags, fate=signal.SIGKILL)
    assert (code, read_json("a/summary.json")["status"]) == (1, "failed")
    assert "another worker has died" in output
    shutil.copytree("a", "b")
    code, output, other = two_workers(*flags, "--steps_per_execution=1", fate=signal.SIGTERM)
    assert (code, other, read_json("a/summary.json")["status"]) == (143, 143, "interrupted")
    assert "fitrig: SIGTERM received. Saving step 10, then stopping.\n" in output
    assert two_workers(*flags)[0] == 0
    assert weights("a").tobytes() == weights("whole").tobytes()
    assert Path("a/steps.jsonl").read_text() == Path("whole/steps.jsonl").read_text()

    resumed = run([*TRAIN, "--run_dir=b", "--resume", "--workers=2"])
    assert resumed.returncode == 0, resumed.stderr
    assert_close("b", "alone")


def test_workers_train_a_run_that_is_named_by_a_url():
    url = Path("bucket").absolute().as_uri()
    assert two_workers(f"--run_dir={url}", "--epochs=2")[0] == 0
    shutil.rmtree("runs")
    assert find_checkpoint(url, "last").name.startswith("step_00000008")
    assert find_checkpoint(url, "best").exists()


def test_a_stuck_worker_ends_the_job():
    code, output, _ = two_workers("--run_dir=a", "--worker_timeout_seconds=15", fate=0)
    assert code == 1
    assert "has not answered for 15 s" in output
    assert "step_00000009" in find_checkpoint("a", "last").name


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
    assert (chief[0], other) == (2, [2, ""])
    assert chief[1].endswith("\nfitrig: Worker 1 differs from the chief in: epochs.\n")
    assert not Path("runs").exists()


def test_a_worker_that_never_comes_is_not_waited_for_for_ever():
    ((code, output),) = run_job(*by_tf_config([*TRAIN, "--worker_timeout_seconds=2"], size=2))
    assert code == 1
    assert "could not form a cluster" in output
