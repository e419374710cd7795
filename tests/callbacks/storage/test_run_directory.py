from pathlib import Path

import pytest
import yaml

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import BACKEND, WEIGHTS_SUFFIX, keras
from fitrig.callbacks.storage.run_directory import RunDirectory
from tests.support.files import read_json, read_rows, read_values, snapshot
from tests.support.models import Raiser, constant_model, fit, losses
from tests.support.processes import run_python
from tests.support.resuming import as_a_new_process

TRY_TO_LOCK = "from fitrig.callbacks.storage.run_directory import *; RunDirectory('run').lock()"


def callbacks_for(**hyperparams):
    return CallbackFactory.from_hyperparams({"run_dir": "run", **hyperparams})


def test_the_files_of_a_run(capsys, caplog):
    callbacks = callbacks_for(depth=3, checkpoint_every=4)
    assert not Path("run").exists()
    fit(constant_model(2), [1, 2, 6], callbacks, epochs=2, validation_data=losses([5]))
    rows = read_rows("run/metrics.jsonl")
    assert [(r["step"], r["epoch"], r.get("loss"), r.get("val_loss")) for r in rows] == [
        (3, 1, 3, None),
        (3, 1, None, 5),
        (6, 2, 3, None),
        (6, 2, None, 5),
    ]
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == [
        f"step_00000005_epoch_1.6667{WEIGHTS_SUFFIX}",
        f"step_00000006_epoch_2{WEIGHTS_SUFFIX}",
    ]
    summary = read_json("run/summary.json")
    assert (summary["format_version"], summary["status"], summary["steps"]) == (1, "finished", 6)
    assert BACKEND in summary["versions"]
    assert yaml.safe_load(Path("run/config.yml").read_text())["depth"] == 3
    assert "step    6  epoch  2.00  loss 3.0000" in capsys.readouterr().out + caplog.text


def test_by_default_each_list_gets_a_new_folder_and_counts_from_1():
    model = constant_model()
    for _ in range(2):
        fit(model, [1], CallbackFactory.from_hyperparams())
    assert [read_json(path)["steps"] for path in Path("runs").glob("*/summary.json")] == [1, 1]


def test_the_same_list_carries_on_with_its_run():
    model, callbacks = constant_model(), callbacks_for()
    for _ in range(2):
        fit(model, [1], callbacks)
    assert [row["step"] for row in read_rows("run/metrics.jsonl")] == [1, 2]


def test_a_folder_that_holds_a_run_is_refused_and_left_alone():
    first, second = callbacks_for(), callbacks_for()
    fit(constant_model(), [1], first)
    before = snapshot("run")
    for callbacks in (second, callbacks_for()):
        with pytest.raises(ValueError, match="run already holds a run"):
            fit(constant_model(), [1], callbacks)
    assert snapshot("run") == before


def test_a_config_of_the_users_own_is_never_overwritten():
    Path("run").mkdir()
    Path("run/config.yml").write_text("mine")
    with pytest.raises(ValueError, match=r"it has config\.yml"):
        callbacks_for()


def test_a_folder_in_which_no_step_was_trained_can_be_used_again():
    with pytest.raises(Exception):  # noqa: B017, PT011 - each back end has its own
        fit(constant_model(loss=lambda y, predicted: y[:, 5, 5]), [1], callbacks_for())
    fit(constant_model(), [1], callbacks_for())
    assert read_json("run/summary.json")["status"] == "finished"


@pytest.mark.parametrize(
    ("error", "status"), [(KeyError(), "failed"), (KeyboardInterrupt(), "interrupted")]
)
def test_an_exception_is_recorded_and_frees_the_folder(error, status):
    with pytest.raises(type(error)):
        fit(constant_model(), [1, 2, 3], [*callbacks_for(), Raiser(error, after=2)])
    summary = read_json("run/summary.json")
    assert (summary["status"], summary["steps"]) == (status, 2)
    assert run_python(TRY_TO_LOCK).returncode == 0


def test_the_folder_is_locked_while_it_trains():
    class Intrude(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            with pytest.raises(ValueError, match="in use"):
                RunDirectory("run").lock()
            self.result = run_python(TRY_TO_LOCK)

    intruder = Intrude()
    fit(constant_model(), [1], [*callbacks_for(), intruder])
    assert "in use by a run that is still going" in intruder.result.stderr


def adding(key, value):
    return keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update({key: value}))


@pytest.mark.parametrize("validated", [False, True])
def test_what_a_callback_adds_at_an_epochs_end_is_logged_once(validated):
    data = {"validation_data": losses([5])} if validated else {}
    for epochs in (1, 2):
        callbacks = [adding("bleu", 0.5), *callbacks_for(resume=True), adding("rouge", 0.25)]
        fit(constant_model(), [1], callbacks, epochs=epochs, **data)
    rows = [row for row in read_values("run/metrics.jsonl") if "loss" not in row]
    assert [{k: v for k, v in row.items() if k != "val_throughput"} for row in rows] == [
        {"step": step, "epoch": step, **values}
        for step in (1, 2)
        for values in ({"bleu": 0.5, **({"val_loss": 5} if validated else {})}, {"rouge": 0.25})
    ]


def test_early_stopping_is_recorded_and_stays_so():
    for _ in range(2):
        as_a_new_process()
        callbacks = [keras.callbacks.EarlyStopping("loss", patience=2), *callbacks_for(resume=True)]
        fit(constant_model(), [1], callbacks, epochs=9)
        reason = read_json("run/summary.json")["stopped_early"]
        assert reason == "EarlyStopping: loss has not improved for 2 epochs"


@pytest.mark.parametrize(("epochs", "reason"), [(2, "a callback has set stop_training"), (1, None)])
def test_a_stop_is_early_only_if_steps_were_left(epochs, reason):
    model = constant_model()
    stop = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: setattr(model, "stop_training", True)
    )
    fit(model, [1], [*callbacks_for(), stop], epochs=epochs)
    assert read_json("run/summary.json")["stopped_early"] == reason


def test_a_near_miss_gets_a_warning(warnings_logged):
    callbacks_for(log_evry=5, learning_rate=0.1, epochs=3, batch_size=2)
    (warning,) = warnings_logged()
    assert "'log_evry'" in warning
    assert "Did you mean 'log_every'?" in warning
