"""Checkpoints keep each callback's and each input's state under a key, which must never change."""

import ast

from fitrig.callbacks import CallbackFactory, LRLoggerCallback
from fitrig.callbacks.checkpoint.callback_states import named
from tests.support.processes import ROOT

# Those that released checkpoints hold. Add to this, and take nothing away. They also hold windows
# under MlflowCallback, RunWandbCallback and TensorBoardCallback, which no class may take again.
RELEASED = """
    CompressionCallback CustomWandbCallback JsonLinesCallback LRLoggerCallback LoggingCallback
    OutFeedQueueCallback RunLoggingCallback RunSummaryCallback
    SpikeCallback ThroughputEstimatorCallback TokensCallback
    LayerStatsCallback ValidateEveryCallback
    DataLoaderSource DatasetInGraph DatasetInPython GeneratorSource GrainSource JaxArrays
    PyDatasetSource PyDatasetWithWorkers StatefulLoaderSource TensorFlowArrays TorchArrays
"""


def test_each_released_key_belongs_to_one_class():
    paths = (path for top in ("callbacks", "training") for path in (ROOT / top).rglob("*.py"))
    nodes = (node for path in paths for node in ast.parse(path.read_text("utf-8")).body)
    keys = [
        line.value.value
        for node in nodes
        if isinstance(node, ast.ClassDef)
        for line in node.body
        if isinstance(line, ast.Assign) and getattr(line.targets[0], "id", "").endswith("state_key")
    ]
    assert sorted(keys) == sorted(RELEASED.split())


def test_each_of_the_factorys_callbacks_with_state_has_a_key_of_its_own():
    settings = {
        "validate_every": 2,
        "tokens_per_sample": 2,
        "wandb": True,
        "auto_loss_scaling": True,
    }
    callbacks = CallbackFactory.from_hyperparams(settings)
    callbacks += CallbackFactory.get_callbacks(1, 1, None, 1, hyperparams=settings)
    parts = [*callbacks, *callbacks[0].parts_with_state()]
    kinds = {type(each) for each in parts if hasattr(each, "get_state")}
    assert len(kinds) > 8
    assert [kind for kind in kinds if "_state_key" not in vars(kind)] == []


def test_a_renamed_class_keeps_its_key_and_a_users_subclass_has_its_own_name():
    class Renamed(LRLoggerCallback):
        _state_key = "OldName"

    class Mine(Renamed):
        pass

    assert [key for key, _ in named([Renamed(), Mine()])] == ["OldName", "Mine"]
