import argparse
import dataclasses
import logging

import pytest

import fitrig.callbacks as library
from fitrig.callbacks import CallbackFactory
from tests.support.models import constant_model, evaluate, fit
from tests.support.queues import ListQueue

ALWAYS = ["ThroughputEstimator", "CompilationTime", "EpochCalculation", "CPUMemory", "LRLogger"]


def names(callbacks):
    return [type(callback).__name__[: -len("Callback")] for callback in callbacks]


def test_the_order_with_everything():
    callbacks = CallbackFactory.get_callbacks(
        10.0,
        32,
        None,
        100.0,
        outfeed_queues=[("a", ListQueue()), ("b", ListQueue())],
        debug_outfeed_queues=[("c", ListQueue())],
        checkpoint_period=50.0,
        hyperparams={"auto_loss_scaling": True, "distributed_training": True, "wandb": True},
        correct_metric=("accuracy", 1.5),
        fields_to_remove=["loss"],
    )
    assert type(callbacks) is list
    assert names(callbacks) == [
        *ALWAYS,
        "LossScalingFactorLogger",
        "OutFeedQueue",
        "OutFeedQueue",
        "DataRemover",
        "Debug",
        "AllReduceMetrics",
        "Checkpoint",
        "CorrectionMetric",
        "Logging",
        "CustomWandb",
    ]


@pytest.mark.parametrize("unused", [0, 0.0, None])
def test_what_is_not_used_is_left_out(unused):
    switches = {"wandb": True, "distributed_training": True, "accelerator_side_reduction": True}
    callbacks = CallbackFactory.get_callbacks(
        unused, 32, None, unused, None, None, unused, unused, None, switches, None, None
    )
    assert names(callbacks) == ALWAYS


@dataclasses.dataclass
class Hyperparams:
    auto_loss_scaling: bool = True


@pytest.mark.parametrize(
    "hyperparams",
    [Hyperparams(), argparse.Namespace(auto_loss_scaling=True, wandb="False"), vars(Hyperparams())],
)
def test_hyperparams_in_any_form(hyperparams):
    callbacks = CallbackFactory.get_callbacks(1, 1, None, 1, hyperparams=hyperparams)
    assert names(callbacks) == [*ALWAYS, "LossScalingFactorLogger", "Logging"]


def test_the_list_works_in_fit_in_evaluate_and_again(caplog):
    caplog.set_level(logging.INFO, "logging_callback")
    model = constant_model(2)
    callbacks = CallbackFactory.get_callbacks(4, 2, model, 4)
    for _ in range(2):
        history = fit(model, [1, 2, 3, 6], callbacks).history
        evaluate(model, [5, 7], callbacks)
    lines = [r.getMessage() for r in caplog.records if r.name == "logging_callback"]
    assert [line.split(", throughput")[0] for line in lines if line.startswith("batch")] == [
        "batch 4: epoch: 1, loss: 3.0",
        "batch 2: epoch: 1, loss: 6.0",
        "batch 8: epoch: 2, loss: 3.0",
        "batch 2: epoch: 2, loss: 6.0",
    ]
    assert set(history) == {"loss", "lr", "throughput"}


def test_the_rewrite_is_in_place_and_can_be_repeated():
    callbacks = CallbackFactory.get_callbacks(1, 1, None, 1, correct_metric=("accuracy", 2))
    for _ in range(2):
        result = CallbackFactory.set_validation_only_callbacks(callbacks, [], True, "accuracy", 0.9)
        assert result is callbacks
        assert names(callbacks) == [
            *(name.replace("EpochCalculation", "EpochFromCkptName") for name in ALWAYS),
            "CorrectionMetric",
            "OptimizationMetric",
            "EpochsToTarget",
            "Logging",
        ]
    assert CallbackFactory.log_optimization_metric(callbacks) is None


def test_with_no_sink_the_sweep_callbacks_come_last():
    callbacks = CallbackFactory.get_callbacks(0, 1, None, 1)
    CallbackFactory.set_validation_only_callbacks(callbacks, [], True, "accuracy", 0.9)
    assert names(callbacks)[-2:] == ["OptimizationMetric", "EpochsToTarget"]


def test_without_a_sweep_no_target_is_needed():
    callbacks = CallbackFactory.get_callbacks(0, 1, None, 1)
    CallbackFactory.set_validation_only_callbacks(callbacks, [], False, None, None)
    assert len(callbacks) == len(ALWAYS)


def test_a_list_with_no_epoch_callback_is_refused():
    with pytest.raises(ValueError, match="no EpochCalculationCallback"):
        CallbackFactory.set_validation_only_callbacks([], [], True, "accuracy", 0.9)


@pytest.mark.parametrize(
    ("consumer", "producer"),
    [
        (library.LoggingCallback(1), library.LRLoggerCallback()),
        (library.CorrectionMetricCallback("q", 2), library.OutFeedQueueCallback(ListQueue(), "q")),
        (library.EpochsToTargetCallback("loss", 1), library.CorrectionMetricCallback("loss", 2)),
    ],
)
def test_a_consumer_before_its_producer_is_an_error_that_names_both(consumer, producer):
    with pytest.raises(ValueError, match=f"{type(consumer).__name__}.*{type(producer).__name__}"):
        fit(constant_model(), [1], [consumer, producer])
