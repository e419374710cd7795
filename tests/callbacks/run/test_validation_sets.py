"""`validation_sets`."""

import copy
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory, OutfeedQueue, OutFeedQueueCallback
from fitrig.callbacks.compat.version import IS_KERAS_2, keras
from tests.support import inputs
from tests.support.climbing import best, climb, climbing_model, saved_steps, summary, wanting
from tests.support.files import read_rows
from tests.support.inputs import X, Y
from tests.support.models import Spy, constant_model, fit, keras_3_only, losses
from tests.support.resuming import Script, Stop, complaints, killed_after, model_as_new

SETS = {"far": wanting(4), "test": wanting(0)}


def scores(dataset):
    rows = read_rows("run/validation.jsonl")
    return {row["step"]: row["metrics"]["loss"] for row in rows if row["dataset"] == dataset}


def test_each_set_is_logged_and_scored_apart_and_only_the_validation_data_picks(capsys):
    spy = Spy()
    history = climb(4, spy, sets=SETS, validation_data=wanting(2), keep_best=1).history
    assert (history["far/loss"], history["test/loss"]) == ([3, 2, 1, 0], [1, 2, 3, 4])
    assert [logs["loss"] for logs in spy.evaluations] == history["val_loss"] == [1, 0, 1, 2]
    assert scores("far") == {1: 3, 2: 2, 3: 1, 4: 0}
    assert (best(), saved_steps(), summary()["test"]) == (("validation", 2), [2, 4], {"loss": 2})
    last = {"step": 4, "epoch": 4, "val_loss": 2, "far/loss": 0, "test/loss": 4}
    assert last.items() <= read_rows("run/metrics.jsonl")[-1].items()
    shown = [line.split()[4:] for line in capsys.readouterr().out.splitlines()[1:4]]
    assert shown == [["val_loss", "1.0000"], ["far/loss", "3.0000"], ["test/loss", "1.0000"]]


def test_a_set_picks_the_best_if_the_monitor_names_it_and_stock_callbacks_can_watch_it():
    stop = keras.callbacks.EarlyStopping("far/loss", mode="min", patience=1)
    climb(9, stop, sets=SETS, validation_data=wanting(2), monitor="far/loss", keep_best=1)
    assert (best(), saved_steps(), summary()["test"]) == (("far", 4), [4, 5], {"loss": 4})


@keras_3_only
def test_validate_every_needs_no_other_data_and_the_best_is_saved_though_none_is_due():
    settings = {"validate_every": 2, "checkpoint_every": 100, "keep_best": 1}
    climb(1, steps=9, sets=SETS, monitor="far/loss", **settings)
    rows = [row for row in read_rows("run/metrics.jsonl") if "far/loss" in row]
    assert [(row["step"], row["far/loss"]) for row in rows] == [
        (2, 2),
        (4, 0),
        (6, 2),
        (8, 4),
        (9, 5),
    ]
    assert (best(), saved_steps()) == (("far", 4), [4, 9])


def test_the_sets_follow_validation_freq_and_leave_a_queue_to_training():
    queue = OutfeedQueue()

    def loss(y, predicted):
        queue.enqueue(abs(y)[0, 0])
        return keras.losses.mean_absolute_error(y, predicted)

    listed = CallbackFactory.from_hyperparams({}, validation_sets={"a": losses([50, 70])})
    callbacks = [OutFeedQueueCallback(queue, "y"), *copy.deepcopy(listed)]
    history = fit(constant_model(loss=loss), [1, 3], callbacks, epochs=3, validation_freq=2).history
    assert (history["a/loss"], history["y"]) == ([60], [2, 2, 2])


class StopInsideASet(keras.utils.PyDataset if not IS_KERAS_2 else object):
    """Draws random numbers, and is where a stop comes."""

    def __init__(self, stop):
        super().__init__()
        self.stop = stop

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.stop()
        return X[:4] + np.random.normal(size=(4, 4)).astype("float32"), Y[:4]


@keras_3_only
@pytest.mark.slow
@pytest.mark.parametrize("held_out", [None, (X[:8], Y[:8])], ids=["alone", "beside"])
def test_the_weights_are_stock_and_a_resume_is_exact(held_out, warnings_logged):
    stops = []

    class Arm(Stop):
        """Has the signal come inside the set's next evaluation, after so many steps."""

        def __init__(self, steps):
            super().__init__("in_the_set", 1)
            self.steps = steps

        def on_train_batch_end(self, batch, logs=None):
            self.steps -= 1
            stops[:] = [self] if self.steps == 0 else []

    def make():
        stops.clear()
        data = inputs.py_dataset(reshuffles=True, augments=True)
        return model_as_new(), {**data, "validation_data": held_out, "epochs": 2}

    noisy = StopInsideASet(lambda: [each.in_the_set() for each in stops])
    sets = {"noisy": noisy, "plain": (X[8:], Y[8:])}
    script = Script(make, sets=sets, validate_every=4, checkpoint_every=4)
    unbroken = script.check(Arm(4), Arm(2), killed_after(3))
    assert [row["step"] for row in unbroken["rows"] if "noisy/loss" in row] == [4, 6, 8, 12]
    assert not complaints(warnings_logged)


@keras_3_only
def test_the_sets_get_the_averaged_weights_that_validation_gets():
    model = constant_model(optimizer=keras.optimizers.SGD(1.0, use_ema=True, ema_momentum=0.5))
    swap, data = keras.callbacks.SwapEMAWeights(), wanting(-9)
    history = climb(2, swap, model=model, steps=2, sets={"a": data}, validation_data=data).history
    assert history["a/loss"] == pytest.approx(history["val_loss"])


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ([wanting(1)], "must map names to data"),
        ({"a/b": wanting(1)}, "short name with no '/'"),
        ({"Test": wanting(1)}, "Write 'test'"),
        ({"validation": wanting(1)}, "Pass the data there"),
        ({"a": None}, "must be .x, y."),
        ({"a": (each for each in [wanting(1)])}, "is a generator"),
        ({"a": (X, Y[:3])}, "must have one length"),
        ({"test": (X, np.full(len(X), -1))}, "hidden label"),
    ],
)
def test_bad_sets_are_refused_at_once(sets, message):
    with pytest.raises(ValueError, match=message):
        CallbackFactory.from_hyperparams({}, validation_sets=sets)


def test_the_test_set_cannot_be_the_monitor_nor_the_sets_a_hyperparameter():
    with pytest.raises(ValueError, match="never picks the best"):
        CallbackFactory.from_hyperparams({"monitor": "test/loss"}, validation_sets=SETS)
    with pytest.raises(ValueError, match="Pass it beside them"):
        CallbackFactory.from_hyperparams({"validation_sets": SETS})


@pytest.mark.tf_data
def test_a_set_that_would_change_the_order_of_training_is_refused_before_a_step():
    whole = pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices(wanting(1)).shuffle(2)
    sets = {"train": whole.batch(2)}
    callbacks = CallbackFactory.from_hyperparams({"run_dir": "run"}, validation_sets=sets)
    with pytest.raises(ValueError, match="would change the order of training"):
        climbing_model().fit(whole.batch(1), verbose=0, callbacks=callbacks)
    assert not Path("run").exists()
