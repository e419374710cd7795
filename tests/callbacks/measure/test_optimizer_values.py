import pytest

from fitrig.callbacks import LossScalingFactorLoggerCallback, LRLoggerCallback
from fitrig.callbacks.compat.version import keras
from tests.support.models import Spy, constant_model, fit, keras_3_only, losses


def halving():
    return keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)


def scaled(optimizer, **arguments):
    return keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=8.0, **arguments)


def logged_rates(model, steps):
    spy = Spy()
    fit(model, [1] * steps, [LRLoggerCallback(), spy])
    return spy.column("lr")


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, scaled])
def test_the_rate_is_the_one_that_the_last_update_used(wrap):
    model = constant_model(2, wrap(keras.optimizers.SGD(halving())))
    assert logged_rates(model, 5) == pytest.approx([1 / 2, 1 / 8, 1 / 16])


@keras_3_only
@pytest.mark.parametrize("fused", [1, 3])
def test_with_accumulation_it_is_the_rate_by_which_the_weights_moved(fused):
    optimizer = keras.optimizers.SGD(halving(), gradient_accumulation_steps=2)
    model, spy = constant_model(fused, optimizer), Spy()
    model.set_weights([losses([0])[1]])
    _, y = losses([100] * 3)
    model.fit(y / 100, y, batch_size=1, verbose=0, callbacks=[LRLoggerCallback(), spy])
    # The gradient is -1, and only the second of the three steps has made an update.
    assert spy.column("lr")[-1] == model.get_weights()[0].item() == 0.5


def test_it_follows_reduce_lr_on_plateau_under_any_name():
    plateau = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1)
    model, spy = constant_model(2), Spy()
    history = fit(model, [1] * 2, [plateau, LRLoggerCallback("rate"), spy], epochs=4).history
    assert spy.column("rate") == history["rate"] == [0.5, 0.5, 0.25, 0.125]


def test_a_model_that_cannot_be_recorded_gives_the_same_rates():
    model = constant_model(2, keras.optimizers.SGD(halving()))
    fit(model, [1], [])
    stock = model.train_function
    model.train_function = lambda *arguments: stock(*arguments)
    assert logged_rates(model, 4) == pytest.approx([1 / 4, 1 / 16])


def test_the_loss_scale_as_it_grows():
    model, spy = constant_model(2, scaled(keras.optimizers.SGD(), dynamic_growth_steps=3)), Spy()
    fit(model, [1] * 6, [LossScalingFactorLoggerCallback(True), spy])
    assert spy.column("loss_scaling_factor") == [8, 16, 32]


def test_an_optimizer_with_no_loss_scale_gets_one_warning(warnings_logged):
    spy = Spy()
    fit(constant_model(), [1] * 2, [LossScalingFactorLoggerCallback(True), spy])
    assert spy.column("loss_scaling_factor") == [None, None]
    assert len(warnings_logged()) == 1
