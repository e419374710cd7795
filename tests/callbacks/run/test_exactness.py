"""A resume compares the steps that it trains again with their first time."""

import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import keras
from tests.support.files import read_json
from tests.support.models import constant_model, fit, keras_3_only, losses
from tests.support.resuming import as_a_new_process, at_epoch_end, killed_after


def train(*callbacks, values=range(4), **settings):
    as_a_new_process()
    line = CallbackFactory.from_hyperparams({"run_dir": "run", "resume": True, **settings})
    fit(constant_model(), values, [*callbacks, *line], epochs=2)
    return [each["exact"] for each in read_json("run/summary.json")["resumes"]]


def test_true_if_steps_were_compared_and_null_if_none_was_lost(warnings_logged):
    with pytest.raises(SystemExit):
        train(at_epoch_end())
    with pytest.raises(KeyboardInterrupt):
        train(killed_after(3))
    assert train() == [None, True]
    assert not any("exact" in each for each in warnings_logged())


def test_a_change_that_was_asked_for_is_not_compared(warnings_logged):
    with pytest.raises(KeyboardInterrupt):
        train(killed_after(7))
    assert train(values=range(1, 5), allow_changes=["data"]) == [None]
    assert not any("exact" in each for each in warnings_logged())


@keras_3_only
@pytest.mark.parametrize("is_seeded", [False, True])
def test_the_first_step_that_differs_is_named_with_its_cause(is_seeded, warnings_logged):
    def script(values, *stop):
        as_a_new_process()
        keras.utils.clear_session()
        if is_seeded:
            keras.utils.set_random_seed(0)
        line = CallbackFactory.from_hyperparams({"run_dir": "run", "resume": True})
        batches = (losses([value]) for value in values)
        model = constant_model()
        model.fit(batches, None, None, 2, 0, [*stop, *line], shuffle=False, steps_per_epoch=4)

    with pytest.raises(KeyboardInterrupt):
        script(range(8), killed_after(7))
    script([0, 1, 2, 9, 4, 9, 9, 9])
    assert read_json("run/summary.json")["resumes"][0]["exact"] is False
    other_data, not_exact = warnings_logged()
    assert "At step 6, loss is 9, and it was 5 before the stop" in not_exact
    assert not_exact.endswith("the input gives other batches than before.")
    assert ("set_random_seed" in other_data) is not is_seeded


def test_an_attribute_that_could_not_be_saved_is_named_as_a_cause(warnings_logged):
    class Scales(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.signs = getattr(self, "signs", iter([0.0, 1.0, 0.0]))
            self.model.set_weights(
                [each * 0 + next(self.signs) for each in self.model.get_weights()]
            )

    def script(*stop):
        as_a_new_process()
        line = CallbackFactory.from_hyperparams({"run_dir": "run", "resume": True})
        ones = losses([1, 1])[1]
        constant_model().fit(ones, ones, 1, 2, 0, [Scales(), *stop, *line])

    with pytest.raises(KeyboardInterrupt):
        script(killed_after(3))
    script()
    assert any("Scales.signs is of a kind that a checkpoint" in each for each in warnings_logged())
    assert any("Scales.signs could not be saved" in each for each in warnings_logged())
