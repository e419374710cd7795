"""What every public callback must be able to do."""

import pytest

import fitrig.callbacks as library
from tests.support.models import constant_model, evaluate, fit, losses
from tests.support.queues import ListQueue

ARGUMENTS = {
    "ThroughputEstimatorCallback": (2,),
    "CompilationTimeCallback": (),
    "EpochCalculationCallback": (4,),
    "CPUMemoryCallback": (),
    "LRLoggerCallback": (),
    "LossScalingFactorLoggerCallback": (True,),
    "OutFeedQueueCallback": (ListQueue(), "q"),
    "DataRemoverCallback": (["absent"],),
    "DebugCallback": (ListQueue(), "q"),
    "AllReduceMetricsCallback": (),
    "CheckpointCallback": (2, 0, "checkpoints"),
    "CorrectionMetricCallback": ("loss", 1.0),
    "LoggingCallback": (2,),
    "CustomWandbCallback": (2, {}, None),
    "EpochFromCkptNameCallback": (["epoch_1.h5", "epoch_2.h5"],),
    "OptimizationMetricCallback": ("loss", 1.0),
    "EpochsToTargetCallback": ("loss", 1.0),
}
CALLBACKS = [name for name in library.__all__ if name.endswith("Callback")]


@pytest.fixture(scope="module")
def model():
    return constant_model(2)


@pytest.mark.parametrize("name", CALLBACKS)
def test_alone_twice_and_under_evaluate(name, model):
    callback = getattr(library, name)(*ARGUMENTS[name])
    for _ in range(2):
        history = fit(model, [1, 2, 3, 6], [callback], validation_data=losses([5])).history
        assert (history["loss"], history["val_loss"]) == ([3], [5])
        assert evaluate(model, [5, 7], [callback]) == {"loss": 6}
        assert not callback.session.is_open


@pytest.mark.parametrize("name", CALLBACKS)
def test_hooks_called_by_hand_with_no_logs(name, model):
    callback = getattr(library, name)(*ARGUMENTS[name])
    callback.set_model(model)
    callback.on_train_begin()
    before = callback.session.progress.step
    callback.on_epoch_begin(0)
    callback.on_train_batch_begin(0)
    callback.on_train_batch_end(1)
    callback.on_epoch_end(0)
    callback.on_train_end()
    assert callback.session.progress.step == before + 2
    callback.on_test_begin()
    callback.on_test_batch_begin(0)
    callback.on_test_batch_end(0)
    callback.on_test_end()
    assert not callback.session.is_open
