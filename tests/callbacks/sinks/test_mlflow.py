"""The MLflow sink, with the real client on SQLite."""

import signal

import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import BACKEND, IS_KERAS_2
from fitrig.callbacks.sinks.mlflow_sink import mlflow_key
from tests.support.models import Raiser, Signaller, constant_model, fit, losses
from tests.support.resuming import as_a_new_process

if IS_KERAS_2 or BACKEND != "tensorflow":
    pytest.skip("it does not depend on the back end", allow_module_level=True)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("mlflow")]


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/runs.db"


def train(uri, experiment, *more, **settings):
    params = {"tracking_uri": uri, "experiment": experiment, "run_name": "a", "tags": {"n": 1}}
    settings = {"run_dir": "run", "resume": True, "log_every": 2, **settings}
    callbacks = CallbackFactory.from_hyperparams(
        {**settings, "mlflow": True, "mlflow_params": params}
    )
    fit(constant_model(), [1, 3, 5, 7], [*more, *callbacks], validation_data=losses([9]))


def the_run(uri, experiment):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return client, run


def test_parameters_rows_and_status_go_to_one_run_across_a_resume(uri):
    config = {"model": {"depth%": 2}, "api_key": "hush", "notes": "x" * 7000}
    with pytest.raises(SystemExit):
        train(uri, "resumed", Signaller("on_train_batch_end", signal.SIGTERM, at_call=3), **config)
    assert the_run(uri, "resumed")[1].info.status == "KILLED"
    as_a_new_process()
    train(uri, "resumed", **{**config, "notes": "changed"})
    client, run = the_run(uri, "resumed")
    assert (run.info.status, run.info.run_name, run.data.tags["n"]) == ("FINISHED", "a", "1")
    params = run.data.params
    assert (params["model.depthpercent_"], params["api_key"]) == ("2", "(hidden)")
    history = {e.step: e.value for e in client.get_metric_history(run.info.run_id, "loss")}
    assert (history[2], history[4], run.data.metrics["val_loss"]) == (2, 6, 9)
    assert "percent_CPU memory" in run.data.metrics


def test_an_error_fails_the_run(uri):
    with pytest.raises(OSError, match="mine"):
        train(uri, "failed", Raiser(OSError("mine"), after=3))
    assert the_run(uri, "failed")[1].info.status == "FAILED"


def test_a_failure_of_mlflow_is_one_warning(warnings_logged):
    train("nothing://user:hush@here", "a")
    (warning,) = (each for each in warnings_logged() if "MLflow failed" in each)
    assert "hush" not in warning


@pytest.mark.parametrize("key", ["%CPU memory", "a//b", "/a/", "../a", "lr/g(1)", "é" * 300, "."])
def test_mlflow_accepts_each_mapped_key(key):
    from mlflow.utils.validation import _validate_metric

    assert _validate_metric(mlflow_key(key), 1.0, 0, 0) is None
