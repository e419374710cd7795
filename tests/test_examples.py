"""Each example, as its user would run it: stopped, and then resumed."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fitrig.callbacks.compat.version import WRAPS_IN_DDP
from fitrig.training import load_run
from tests.support.files import list_checkpoints, read_json, read_rows
from tests.support.models import jax_only, tensorflow_only
from tests.support.network import loopback_only
from tests.support.processes import ROOT, environment, run
from tests.support.ranks import PORT

pytestmark = pytest.mark.slow


def example(name, *arguments):
    return [sys.executable, str(ROOT / "examples" / name), *arguments]


def start(command, **variables):
    with Path("output").open("a") as output:
        return subprocess.Popen(command, env=environment(**variables), stdout=output, stderr=output)


def stop_after_a_checkpoint(command, **variables):
    trainer = start([*command, "--run-dir=run"], **variables)
    while not list_checkpoints(Path("run/checkpoints")):
        assert trainer.poll() is None, Path("output").read_text()
        time.sleep(0.01)
    trainer.send_signal(signal.SIGTERM)
    trainer.wait(120)
    assert read_json("run/summary.json")["status"] == "interrupted"


def finish(command, run_dir, **variables):
    result = run([*command, f"--run-dir={run_dir}"], **variables)
    assert result.returncode == 0, result.stderr
    summary = read_json(f"{run_dir}/summary.json")
    assert (summary["status"], summary.get("layer_findings", [])) == ("finished", [])
    assert read_rows(f"{run_dir}/layers.jsonl")[-1]["weight_norm"] > 0
    return result.stdout


@jax_only
def test_the_language_model():
    command, devices = example("jax_language_model.py", "--steps=200"), {"JAX_NUM_CPU_DEVICES": "2"}
    devices["PJRT_NPROC"] = "8"  # See tests/support/ranks.py.
    stop_after_a_checkpoint(command, **devices)
    validator = start([*command, "--run-dir=run", "--validate"], **devices)
    assert "tokens/s" in finish(command, "run", **devices)
    assert validator.wait(300) == 0, Path("output").read_text()
    assert "The best checkpoint is" in Path("output").read_text()
    summary = read_json("run/summary.json")
    assert (summary["hardware"]["mesh"], len(summary["resumes"])) == ({"batch": 1, "model": 2}, 1)
    assert [row["step"] for row in read_rows("run/steps.jsonl")] == list(range(1, 201))
    assert read_rows("run/metrics.jsonl")[-1]["tokens"] == 200 * 16 * 64
    assert summary["best"]["metrics"]["loss"] < np.log(256) - 1


@pytest.mark.skipif(not WRAPS_IN_DDP, reason="a PyTorch feature, from Keras 3.16 on")
def test_the_data_loader_under_torchrun():
    where = ["--master-addr", "127.0.0.1", "--master-port", PORT, "--nproc-per-node", "2"]
    torchrun = [*loopback_only(), sys.executable, "-m", "torch.distributed.run", *where]
    command = [*torchrun, *example("torch_workers.py", "--epochs=10")[1:]]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    stop_after_a_checkpoint(command, **variables)
    assert "Resuming from" in finish(command, "run", **variables)
    finish(command, "unbroken", **variables)
    assert read_rows("run/steps.jsonl") == read_rows("unbroken/steps.jsonl")
    summary = read_json("run/summary.json")
    assert (summary["hardware"]["workers"], summary["steps"]) == (2, 10 * 1536 // (2 * 32))
    assert summary["best"]["metrics"]["acc"] > 0.8


@tensorflow_only
def test_the_gan():
    command = example("tensorflow_gan.py", "--epochs=30")
    stop_after_a_checkpoint(command)
    assert "lr/generator 1.00e-03" in finish(command, "run")
    assert [row["step"] for row in read_rows("run/steps.jsonl")] == list(range(1, 30 * 28 + 1))
    last = read_rows("run/steps.jsonl")[-1]
    assert (last["lr/generator"], last["lr/discriminator"]) == pytest.approx((1e-3, 5e-4))
    assert last["grad_norm/generator"] > 0
    assert Image.open("run/digits.png").size == (100, 100)


@jax_only
def test_the_cool_downs():
    result = run(example("cool_downs.py", "--folder=runs"))
    assert result.returncode == 0, result.stderr
    trunk = load_run("runs/trunk")
    for epoch in (4, 8, 12):
        fork, step = load_run(f"runs/from_epoch_{epoch}"), 50 * epoch
        assert fork.steps[:step] == trunk.steps[:step]
        assert (len(fork.steps), fork.steps[-1]["lr"]) == (step * 1.25, pytest.approx(0, abs=1e-4))
        assert fork.validation[-1]["val_loss"] < trunk.validation[epoch - 1]["val_loss"]
