import pytest

from fitrig.callbacks import EpochCalculationCallback
from fitrig.callbacks.compat.version import IS_KERAS_2, keras
from tests.support.models import Rows, Spy, batches, constant_model, fit, keras_3_only


def test_a_short_last_execution():
    spy = Spy()
    fit(constant_model(4), [1] * 10, [EpochCalculationCallback(10), spy], epochs=2)
    assert spy.column("step") == [4, 8, 10, 14, 18, 20]
    assert spy.column("epoch") == pytest.approx([0.4, 0.8, 1, 1.4, 1.8, 2])


@pytest.mark.parametrize("fused", [1, pytest.param(4, marks=keras_3_only)])
@pytest.mark.tf_data
def test_data_of_unknown_length(fused):
    rows = Rows(4)
    constant_model(fused).fit(batches([1] * 10), epochs=2, verbose=0, callbacks=[rows])
    assert rows.column("step") == ([4, 8, 12, 16, 20] if fused == 1 else [4, 8, 14, 18, 20])
    assert rows.column("epoch")[:2] == [None, None]
    assert rows.column("epoch")[2:] == pytest.approx([s / 10 for s in rows.column("step")[2:]])


@pytest.mark.tf_data
def test_whole_epochs_of_unknown_length():
    rows = Rows("1ep")
    constant_model().fit(batches([1, 2, 6]), epochs=2, verbose=0, callbacks=[rows])
    assert rows.rows == [{"step": 3, "epoch": 1, "loss": 3}, {"step": 6, "epoch": 2, "loss": 3}]


@pytest.mark.tf_data
def test_a_fraction_of_an_unknown_epoch_is_refused():
    with pytest.raises(ValueError, match=r"0\.5ep needs the length of an epoch"):
        constant_model().fit(batches([1, 2]), verbose=0, callbacks=[Rows("0.5ep")])


@pytest.mark.tf_data
def test_steps_that_keras_trains_beyond_steps_per_epoch_are_counted():
    model, rows = constant_model(4), Rows("1ep")
    model.fit(batches([1], endless=True), steps_per_epoch=10, epochs=2, verbose=0, callbacks=[rows])
    trained = int(model.optimizer.iterations.numpy())
    assert trained == (20 if IS_KERAS_2 else 24)
    assert rows.column("step") == [trained // 2, trained]
    assert rows.column("epoch") == [1, 2]


@pytest.mark.tf_data
def test_steps_of_an_execution_in_which_the_data_ran_out_are_counted():
    model, rows = constant_model(4), Rows(100)
    model.fit(batches([1, 1, 1, 1, 7, 7]), steps_per_epoch=8, verbose=0, callbacks=[rows])
    assert rows.column("step") == [int(model.optimizer.iterations.numpy())] == [6]
    assert rows.column("loss") == [3]


@pytest.mark.parametrize("given", [5, None])
def test_initial_epoch(given):
    spy = Spy()
    callbacks = [EpochCalculationCallback(given), spy]
    fit(constant_model(3), [1] * 5, callbacks, initial_epoch=2, epochs=3)
    assert spy.column("step") == [13, 15]
    assert spy.column("epoch") == pytest.approx([2.6, 3])


@pytest.mark.parametrize("arguments", [{}, {"initial_epoch": 1, "epochs": 2}])
def test_a_second_fit_carries_on_even_with_new_callbacks(arguments):
    model, spy = constant_model(2), Spy()
    fit(model, [1] * 4, [EpochCalculationCallback(4)])
    fit(model, [1] * 4, [EpochCalculationCallback(4), spy], **arguments)
    assert (spy.column("step"), spy.column("epoch")) == ([6, 8], [1.5, 2])


@keras_3_only
def test_gradient_accumulation_counts_batches_and_not_updates():
    model, spy = constant_model(4, keras.optimizers.SGD(gradient_accumulation_steps=4)), Spy()
    fit(model, [1] * 8, [EpochCalculationCallback(8), spy])
    assert spy.column("step") == [4, 8]


def test_an_epoch_cut_short_stays_a_fraction():
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = True

    rows = Rows(100)
    fit(constant_model(2), [1] * 8, [Stop(), rows], epochs=3)
    assert rows.rows == [{"step": 2, "epoch": 0.25, "loss": 1}]
