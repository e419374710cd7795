"""W&B's real client, online against a stand-in for its server."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import wandb

from fitrig.callbacks.buckets.run import run_directory
from fitrig.callbacks.compat.version import IS_KERAS_2, keras
from fitrig.callbacks.dashboards.sync import sync
from fitrig.callbacks.storage.run_directory import RunDirectory
from tests.support.buckets import on_another_machine, wait_until
from tests.support.dashboards import LOSSES, STEP_LOSSES, VAL_LOSSES, listed, train
from tests.support.media import LogsMedia
from tests.support.models import constant_model, evaluate, fit, losses, on_one_backend
from tests.support.processes import environment
from tests.support.relay import Relay
from tests.support.resuming import killed_after
from tests.support.wandb_server import WandbServer, variables_for

pytestmark = [pytest.mark.slow, on_one_backend]

WAITS_AT_STEP_11 = """
import sys
from fitrig.callbacks.compat.version import keras
from tests.support.dashboards import *

def wait(batch, logs):
    if int(model.optimizer.iterations.numpy()) == 11:
        print("waiting", flush=True)
        sys.stdin.readline()

model, more = seeded_model(), keras.callbacks.LambdaCallback(on_train_batch_end=wait)
fit(model, [1, 3, 5, 7], [*listed(wandb=True), more], epochs=4, validation_data=losses([9]))
"""


@pytest.fixture
def server(monkeypatch, tmp_path):
    wandb.teardown()
    server = WandbServer()
    server.relay = Relay(server.port)
    for name, value in {**variables_for(server.relay.url), "HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    yield server
    server.relay.state = "open"
    end_the_process()
    server.relay.close()
    server.close()


def end_the_process():
    wandb.finish()
    wandb.teardown()


def waiting_script():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", WAITS_AT_STEP_11]
    script = subprocess.Popen(command, env=environment(), text=True, **pipes)
    assert any("waiting" in line for line in script.stdout), script.stderr.read()
    return script


def synced(workspace=False, directory=None):
    lines = list(sync(directory or RunDirectory("run"), ["wandb"], {}, workspace))
    wandb.teardown()
    return lines


def assert_whole(run):
    assert run.points("loss") == LOSSES
    assert run.points("val_loss") == VAL_LOSSES
    assert run.points("steps/loss") == STEP_LOSSES


def test_the_first_look_and_what_later_processes_leave_of_it(server):
    model = train(wandb=True)
    evaluate(model, [50], listed(wandb=True))
    end_the_process()
    run, definitions = server.run, server.run.definitions()
    assert (run.name, run.exit_code, server.alerts) == ("run", 0, [("run: finished", "INFO")])
    assert (run.config["optimizer"], run.config["batch_size"]) == ("SGD", 1)
    assert (run.summary["val_loss"], run.summary["best_val_loss"]) == (9, 9)
    assert run.summary["best_checkpoint"].startswith("checkpoints/step_00000004")
    assert definitions["loss"] == definitions["steps/loss"] == ("step", False)
    assert (definitions["val_loss"], definitions["%CPU memory"]) == (
        ("epoch", False),
        ("step", True),
    )

    train(wandb=True)
    end_the_process()
    assert_whole(run)
    assert run.definitions() == definitions
    assert run.summary["best_val_loss"] == 9
    assert run.config["optimizer"] == "SGD"


def test_a_kill_of_the_client_loses_no_row_and_a_resume_elsewhere_repeats_none(server):
    with waiting_script() as script:
        assert synced() == ["W&B: the trainer of run is sending the rows itself."]
        time.sleep(1.5)  # The client has been given rows, and holds them.
        for process in (*psutil.Process(script.pid).children(recursive=True), script):
            process.kill()
    shutil.move("run", "moved")
    train(killed_after(3), wandb=True, run_dir="moved")
    end_the_process()
    train(wandb=True, run_dir="moved")
    end_the_process()
    assert_whole(server.run)


def test_a_dead_server_does_not_hold_up_a_stop_and_sync_makes_up_for_it(server):
    with waiting_script() as script:
        server.relay.state = "silent"
        script.send_signal(signal.SIGTERM)
        _, errors = script.communicate("\n", timeout=60)  # The client alone would wait for days.
    assert script.returncode == 143
    assert "fitrig sync run --wandb" in errors
    server.relay.state = "open"
    train()
    assert "sent" in synced()[0]
    assert_whole(server.run)
    assert synced() == ["W&B: it is up to date."]
    assert_whole(server.run)


def test_a_run_that_was_trained_offline_is_synced_with_its_media(server):
    train(LogsMedia(), wandb=True, wandb_params={"mode": "offline"})
    end_the_process()
    assert not server.runs
    synced()
    assert_whole(server.run)
    (_, histogram), *_ = server.run.points("weights")
    assert sum(histogram["values"]) == 3
    if not IS_KERAS_2:
        assert sum(name.endswith(".png") for name in server.run.files) == 4
        assert [table["nrows"] for _, table in server.run.points("guesses")] == [1] * 4


def test_a_copy_that_goes_its_own_way_has_its_own_run(server):
    train(epochs=2, wandb=True)
    end_the_process()
    shutil.copytree("run", "copy")
    train(wandb=True, run_dir="copy")
    end_the_process()
    original, copy = server.runs.values()
    assert (original.points("loss"), copy.name) == (LOSSES[:4], "copy")
    assert_whole(copy)


@pytest.mark.skipif(IS_KERAS_2, reason="wandb-workspaces needs a newer Python")
def test_a_workspace_has_four_sections_and_is_saved_once(server):
    train()
    for _ in range(2):
        assert "The workspace is at http" in synced(workspace=True)[1]
    (view,) = server.views.values()
    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    panels = {e["name"]: [panel["config"] for panel in e["panels"]] for e in sections}
    assert list(panels) == ["Training", "Validation", "Speed", "Incidents"]
    first = [(each[0]["metrics"], each[0]["xAxis"]) for each in panels.values()]
    assert first[:2] == [(["steps/loss"], "step"), (["val_loss"], "epoch")]
    assert ["throughput"] in [panel["metrics"] for panel in panels["Speed"]]


@pytest.mark.skipif(IS_KERAS_2, reason="it has no s3fs")
@pytest.mark.parametrize("s3", ["moto"], indirect=True)
def test_a_run_in_a_bucket_is_resumed_and_synced_from_other_machines(server, bucket):
    train(LogsMedia(), killed_after(7), wandb=True, **bucket.settings)
    end_the_process()
    shutil.rmtree("runs")
    train(LogsMedia(), **bucket.settings)
    for machine in ("one", "another"):
        with on_another_machine(machine):
            synced(directory=run_directory(bucket.url, bucket.server.options))
        assert_whole(server.run)
    assert sum(name.endswith(".png") for name in server.run.files) == 4


@pytest.mark.skipif(IS_KERAS_2, reason="the harness needs Keras 3")
def test_a_live_run_is_synced_and_a_sweep_adds_each_score_once(server):
    from fitrig.training import validate

    live = []

    def sync_once(epoch, logs):
        if epoch == 2:
            wait_until(lambda: '"step": 8' in Path("run/metrics.jsonl").read_text())
            live.extend(synced())
            live.append(server.run.points("loss"))

    model = constant_model()
    more = keras.callbacks.LambdaCallback(on_epoch_begin=sync_once)
    fit(model, [1, 3, 5, 7], [*listed(), more], epochs=4)
    assert live[1] == LOSSES[:4]
    for _ in range(2):
        validate(model, "run", *losses([9]), callbacks=listed(wandb=True))
        end_the_process()
        assert_whole(server.run)
    assert server.run.summary["best_val_loss"] == 9
