"""MLflow's real client, against a real `mlflow server`."""

import shutil
import time

import pytest

from fitrig.callbacks.compat.version import BACKEND, IS_KERAS_2, keras
from fitrig.callbacks.dashboards.mlflow_dashboard import mlflow_key
from tests.support.dashboards import LOSSES, VAL_LOSSES, train
from tests.support.mlflow_server import MlflowServer
from tests.support.models import Raiser
from tests.support.relay import Relay
from tests.support.resuming import after_executions, killed_after

if IS_KERAS_2 or BACKEND != "tensorflow":
    pytest.skip("it does not depend on the back end", allow_module_level=True)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("mlflow")]


@pytest.fixture(scope="module")
def server():
    server = MlflowServer()
    yield server
    server.close()


@pytest.fixture
def relay(server):
    relay = Relay(server.port)
    yield relay
    relay.close()


def to(where, experiment, **more):
    params = {"tracking_uri": where.url, "experiment": experiment, **more}
    return {"mlflow": True, "mlflow_params": params}


def assert_whole(server, run):
    assert server.points(run, "loss") == LOSSES
    assert server.points(run, "val_loss") == VAL_LOSSES


def test_one_run_has_the_parameters_the_status_and_each_row_once(server):
    settings = to(server, "resumed", run_name="a", tags={"n": 1})
    settings.update({"model": {"depth%": 2}, "api_key": "hush", "notes": "x" * 7000})
    train(after_executions(3), **settings)
    assert server.runs("resumed")[0].info.status == "KILLED"
    train(killed_after(8), **settings)
    shutil.move("run", "moved")
    train(**{**settings, "notes": "changed", "run_dir": "moved"})
    (run,) = server.runs("resumed")
    assert (run.info.status, run.info.run_name, run.data.tags["n"]) == ("FINISHED", "a", "1")
    params = run.data.params
    assert (params["model.depthpercent_"], params["api_key"]) == ("2", "(hidden)")
    assert params["optimizer"] == "SGD"
    assert "percent_CPU memory" in run.data.metrics
    assert_whole(server, run)


def test_an_error_fails_the_run_and_a_copy_has_its_own(server):
    with pytest.raises(OSError, match="mine"):
        train(Raiser(OSError("mine"), after=5), **to(server, "copied"))
    shutil.copytree("run", "copy")
    train(run_dir="copy", **to(server, "copied"))
    original, copy = server.runs("copied")
    assert (original.info.status, original.info.run_name) == ("FAILED", "run")
    assert server.points(original, "loss") == LOSSES[:2]
    assert_whole(server, copy)


def test_an_outage_during_training_loses_nothing(server, relay):
    def switch(epoch, logs):
        relay.state = "dropping" if epoch == 1 else "open"
        time.sleep(1.2 if epoch < 2 else 0)

    train(keras.callbacks.LambdaCallback(on_epoch_end=switch), **to(relay, "outage"))
    assert_whole(server, *server.runs("outage"))


def test_a_dead_server_is_given_up_and_sync_makes_up_for_it(server, relay, warnings_logged, capsys):
    from tests.support.command_line import run_here

    relay.state = "silent"
    train(after_executions(16), **to(relay, "dead"))
    assert "fitrig sync run --mlflow" in warnings_logged()[-1]
    shutil.copytree("run", "elsewhere")  # This process is still waiting for its answer.
    relay.state = "open"
    train(run_dir="elsewhere")
    params = ["sync", "elsewhere"]
    assert run_here(*params) == 2
    assert "Pass --wandb, --mlflow" in capsys.readouterr().err
    for expected in ("MLflow: sent 12 rows.", "MLflow: it is up to date."):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MLFLOW_TRACKING_URI", server.url)
            patch.setenv("MLFLOW_EXPERIMENT_NAME", "dead")
            assert not run_here(*params, "--mlflow")
            assert expected in capsys.readouterr().out
        assert_whole(server, *server.runs("dead"))


def test_mlflows_own_experiment_and_active_run_are_used(server, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")  # MLflow sets these, and they are put back.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    mlflow.set_experiment("by a call")
    train(mlflow=True, epochs=1)
    with mlflow.start_run(run_name="mine"):
        train(mlflow=True, run_dir="second")
        first, mine = server.runs("by a call")
    assert (first.info.run_name, mine.info.run_name, mine.info.status) == ("run", "mine", "RUNNING")
    assert_whole(server, mine)


def test_a_failure_is_told_without_secrets(warnings_logged):
    train(epochs=1, mlflow=True, mlflow_params={"tracking_uri": "nothing://user:hush@here"})
    assert "fitrig sync run --mlflow" in warnings_logged()[-1]
    assert "hush" not in " ".join(warnings_logged())


@pytest.mark.parametrize("key", ["%CPU memory", "a//b", "/a/", "../a", "lr/g(1)", "é" * 300, "."])
def test_mlflow_accepts_each_mapped_key(key):
    from mlflow.utils.validation import _validate_metric

    assert _validate_metric(mlflow_key(key), 1.0, 0, 0) is None
