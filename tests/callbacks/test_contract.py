"""What every callback must be able to do."""

import inspect
import pkgutil

import pytest

import fitrig.callbacks as library
from fitrig.callbacks import Callback
from fitrig.callbacks.callback import Controller
from fitrig.callbacks.compat.version import IS_KERAS_2
from fitrig.callbacks.core.targets import Criterion
from fitrig.callbacks.measure.device_memory import DeviceMemoryCallback
from fitrig.callbacks.measure.layer_stats import LayerStatsCallback
from fitrig.callbacks.outfeed.base import QueueCallback
from fitrig.callbacks.run.replay import ReplayCallback  # It has tests of its own.
from fitrig.callbacks.scores.sweeps import Request
from fitrig.callbacks.validation.recording import (
    MetricsCallback,
    RecordResultsCallback,
    RecordUsersLoopCallback,
)
from tests.support.contract import check_hooks_by_hand, check_twice_and_under_evaluate
from tests.support.models import constant_model
from tests.support.queues import ListQueue

ARGUMENTS = {
    "Callback": (),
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
RUN = "the private callbacks, as a run has them"


def make(name):
    if name != RUN:
        return [getattr(library, name)(*ARGUMENTS[name])]
    switches = dict.fromkeys(("resume", "tensorboard", "wandb"), True)
    switches.update(tokens_per_sample=2, layer_stats_every=0 if IS_KERAS_2 else 3)
    hyperparams = {"run_dir": "run", "flops_per_sample": 1, **switches}
    run = library.CallbackFactory.from_hyperparams(hyperparams)
    recorder = RecordUsersLoopCallback(
        run[0].record.directory, {}, Criterion("loss", "min"), Request()
    )
    of_sweeps = [recorder, RecordResultsCallback(recorder.results), MetricsCallback()]
    return [DeviceMemoryCallback(), *run, *of_sweeps]


def descendants(kind):
    return {each for child in kind.__subclasses__() for each in (child, *descendants(child))}


@pytest.fixture(scope="module")
def model():
    return constant_model(2)


def test_no_callback_is_left_out():
    for module in pkgutil.walk_packages(library.__path__, f"{library.__name__}."):
        of_one_backend = (".backends.", ".compat.", ".recording.", ".orbax_format")
        if not any(part in module.name for part in of_one_backend):
            __import__(module.name)
    kinds = (kind for kind in (Callback, *descendants(Callback)) if kind.__name__[0] != "_")
    own = (kind for kind in kinds if kind.__module__.startswith(library.__name__))
    tested = {type(callback) for name in (*CALLBACKS, RUN) for callback in make(name)}
    assert {kind for kind in own if not inspect.isabstract(kind)} == {
        *tested,
        LayerStatsCallback,  # Keras 2.6 cannot make one.
        ReplayCallback,
        Controller,
        QueueCallback,
    }


@pytest.mark.parametrize("name", [*CALLBACKS, RUN])
def test_alone_twice_and_under_evaluate(name, model):
    check_twice_and_under_evaluate(make(name), model)


@pytest.mark.parametrize("name", [*CALLBACKS, RUN])
def test_hooks_called_by_hand_with_no_logs(name, model):
    check_hooks_by_hand(make(name), model)
