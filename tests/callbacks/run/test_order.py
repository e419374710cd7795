"""The run acts after every callback, wherever that stands in the list."""

import signal

import pytest

from fitrig.callbacks import Callback, CallbackFactory, DivergedError
from fitrig.callbacks.compat.version import keras
from tests.support.files import list_checkpoints, read_json, read_rows, step_in_name
from tests.support.models import constant_model, fit, keras_3_only, losses


def listed(*extra, **settings):
    return CallbackFactory.from_hyperparams({"run_dir": "run", **settings}, extra=extra)


def saved_steps():
    return [step_in_name(path) for path in list_checkpoints("run/checkpoints")]


class Diary(Callback):
    def __init__(self):
        super().__init__()
        self.entries = []

    def after_execution(self, execution, logs):
        self.entries.append(f"step {self.progress.step}")

    def after_validation(self, logs):
        self.entries.append("validated")
        signal.raise_signal(signal.SIGTERM)

    def flush(self):
        self.entries.append("saving")

    def on_checkpoint(self, path):
        self.entries.append(f"saved {step_in_name(path)}")

    def end(self, error):
        self.entries.append(f"ended with {error!r}")


@keras_3_only
def test_a_step_is_seen_then_validated_then_saved_and_then_the_run_stops():
    callbacks = [*listed(validate_every=2, checkpoint_every=2), diary := Diary()]
    with pytest.raises(SystemExit):
        fit(constant_model(), [1] * 5, callbacks, validation_data=losses([7]))
    assert diary.entries == [
        "step 1",
        "step 2",
        "validated",
        "saving",
        "saved 2",
        "ended with SystemExit(143)",
    ]
    assert read_json("run/summary.json")["best"]["metrics"] == {"loss": 7}


def test_a_callback_that_rewrites_the_loss_does_not_blind_the_guard():
    class Rounds(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            logs["loss"] = 0.0

    with pytest.raises(DivergedError, match="step 2"):
        fit(constant_model(), [1, float("nan"), 1], listed(Rounds(), checkpoint_every=1))
    assert saved_steps() == [1]


def test_the_monitor_may_be_a_key_that_a_callback_in_extra_adds():
    class Bleu(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs["val_bleu"] = [0.1, 0.7, 0.3][epoch]

    fit(constant_model(), [1], listed(Bleu(), monitor="val_bleu", monitor_mode="max"), epochs=3)
    assert read_json("run/summary.json")["best"]["step"] == 2


def test_hooks_called_by_hand_save_a_step_with_its_row():
    def train(steps):
        callbacks, model = listed(resume=True, checkpoint_every=2, log_every=2), constant_model()
        calls = [
            ("set_model", model),
            ("set_params", {"epochs": 2, "steps": 2}),
            ("on_train_begin",),
        ]
        for epoch in steps:
            calls += [("on_epoch_begin", epoch), ("on_train_batch_end", 0, {"loss": 1.0})]
            calls += [("on_train_batch_end", 1, {"loss": 2.0}), ("on_epoch_end", epoch, {})]
        for hook, *arguments in [*calls, ("on_train_end",)]:
            for each in callbacks:
                getattr(each, hook)(*arguments)

    train([0])
    train([1])
    assert [row["step"] for row in read_rows("run/metrics.jsonl")] == saved_steps() == [2, 4]


def test_a_list_of_the_users_own_is_left_as_it_was():
    callbacks, model = listed(), constant_model()
    hooks = keras.callbacks.CallbackList(callbacks, True, False, model, epochs=1, steps=2)
    keras.callbacks.CallbackList(callbacks, model=model, epochs=1, steps=2)  # As for validation.
    before = list(hooks.callbacks)
    fit(model, [1, 2], hooks)
    assert (hooks.callbacks, saved_steps()) == (before, [2])
