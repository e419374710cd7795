import pytest
import tensorflow as tf

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.backends.variables import state_variables
from fitrig.callbacks.compat.version import keras
from tests.support.ipu_models import ipu_model, poplar_stack_only, whole_batches
from tests.support.models import Rows
from tests.support.poplar import AdamIpuOptimizer, ALSOptimizer

pytestmark = poplar_stack_only


def halving():
    return keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)


def train(optimizer, accumulation=1, **hyperparams):
    """Trains two executions of four steps."""
    model, rows = ipu_model(4, optimizer=optimizer), Rows(4)
    model.set_pipelining_options(accumulation)
    callbacks = CallbackFactory.get_callbacks(0, 8, model, 8, hyperparams=hyperparams)
    model.fit(whole_batches([1] * 16), callbacks=[*callbacks, rows])
    return model, rows


@pytest.mark.parametrize(("accumulation", "updates"), [(1, [4, 8]), (2, [2, 4])])
def test_the_rate_is_that_of_the_last_update(accumulation, updates):
    _, rows = train(lambda: AdamIpuOptimizer(halving()), accumulation)
    assert rows.column("lr") == pytest.approx([0.5 ** (count - 1) for count in updates])
    assert rows.column("step") == [4, 8]


def test_automatic_loss_scaling_shows_its_scale_and_the_inner_rate():
    _, rows = train(lambda: ALSOptimizer(AdamIpuOptimizer(halving())), auto_loss_scaling=True)
    assert rows.column("loss_scaling_factor") == [2**4, 2**8]
    assert rows.column("lr") == pytest.approx([0.5**3, 0.5**7])


def test_a_wrapper_that_counts_the_updates_itself_still_shows_a_rate():
    _, rows = train(lambda: ALSOptimizer(AdamIpuOptimizer(0.25), counts_by_itself=True))
    assert rows.column("lr") == [0.25, 0.25]


def test_logging_does_not_advance_a_schedule_that_counts_its_own_calls():
    class Counting(keras.optimizers.schedules.LearningRateSchedule):
        def __init__(self):
            self.calls = tf.Variable(0.0, trainable=False)

        def __call__(self, step):
            return 1 / self.calls.assign_add(1)

    class Outer(keras.optimizers.schedules.LearningRateSchedule):
        def __init__(self):
            self.inner = Counting()

        def __call__(self, step):
            return self.inner(step)

    model, _ = train(lambda: AdamIpuOptimizer(Outer()))
    assert model.optimizer.learning_rate.inner.calls.numpy() == 8


def test_a_checkpoint_holds_the_wrappers_loss_scale():
    model, _ = train(lambda: ALSOptimizer(AdamIpuOptimizer(halving())))
    assert any(each is model.optimizer._lsf for each in state_variables(model)["optimizer"])
