"""Every private name that `callbacks/compat/` and `training/compat/` rely on.

Run this first on a new Keras: each failure names what it lacks. `tests/test_compat.py` checks that
the table is complete.
"""

import functools
import importlib
import json
import multiprocessing.pool
import os
import re
import sys

import numpy as np
import pytest

from fitrig.callbacks.compat.fit_call import FitCall, calling_list
from fitrig.callbacks.compat.version import BACKEND, IS_KERAS_2, keras
from tests.support import inputs
from tests.support.models import keras_3_only
from tests.support.processes import ROOT, run

X, Y = np.ones((8, 4), "float32"), np.zeros(8, "int32")
# Where a row of the table holds.
ALL, KERAS_2, KERAS_3 = True, IS_KERAS_2, not IS_KERAS_2
TENSORFLOW_3 = KERAS_3 and BACKEND == "tensorflow"


@functools.lru_cache(maxsize=None)
def in_fit(kind="arrays"):
    """Returns the model, the callback list and the iterator of a `fit`, in its second epoch."""
    found = {}

    class Look(keras.callbacks.Callback):
        def set_model(self, model):
            super().set_model(model)
            found["callbacks"] = calling_list()

        def on_epoch_begin(self, epoch, logs=None):
            found.update(self=self.model, iterator=FitCall().iterator)
            found["model_then"] = type("Model", (), dict.fromkeys(dir(self.model)))

    optimizer = keras.optimizers.SGD(**{} if IS_KERAS_2 else {"use_ema": True})
    layers = [keras.Input((4,)), keras.layers.BatchNormalization(), keras.layers.Dense(3)]
    model = keras.Sequential(layers)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    data = {"x": X, "y": Y} if kind == "arrays" else {"x": kind()}
    model.fit(**data, epochs=2, validation_data=(X, Y), callbacks=[Look()], verbose=1)
    return found


def model():
    return in_fit()["self"]


def adapter(kind="arrays"):
    return in_fit(kind)["iterator"].data_adapter


def dataset():
    return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((X, Y)).batch(4)


def loader(**settings):
    data = pytest.importorskip("torch").utils.data
    return data.DataLoader(list(zip(X, Y.astype("int64"))), batch_size=4, **settings)


def pool():
    with multiprocessing.pool.ThreadPool(1) as workers:
        return workers


def module(name):
    return lambda: importlib.import_module(name)


def masked():
    return keras.layers.Embedding(3, 2, mask_zero=True)(keras.Input((4,), dtype="int32"))


# What has the names, where it does, how to get one, and the names.
TABLE = [
    ("Model", ALL, model, "_flatten_layers _should_eval"),
    ("Model in fit", KERAS_3, lambda: in_fit()["model_then"], "_eval_epoch_iterator"),
    (
        "Model",
        KERAS_3,
        model,
        "_compile_loss _compile_metrics _loss_tracker _get_metrics_result_or_logs _initial_epoch "
        "_symbolic_build _functional",
    ),
    ("Model", TENSORFLOW_3, model, "_autoconvert_optionals _make_function _maybe_symbolic_build"),
    ("Model", KERAS_2, model, "_steps_per_execution _maybe_load_initial_epoch_from_ckpt"),
    (
        "Functional",
        KERAS_3,
        lambda: model()._functional,
        "_nodes_by_depth _outputs_struct _standardize_inputs",
    ),
    ("CompileLoss", KERAS_3, lambda: model()._compile_loss, "_user_loss_weights"),
    (
        "CompileMetrics",
        KERAS_3,
        lambda: model()._compile_metrics,
        "_user_metrics _user_weighted_metrics",
    ),
    ("A metric", KERAS_3, keras.metrics.MeanAbsoluteError, "_direction _fn"),
    ("Model", KERAS_3 and BACKEND == "jax", model, "_purge_model_variables"),
    ("Model after fit", KERAS_3 and BACKEND == "jax", model, "_jax_state"),
    ("LossesContainer", KERAS_2, lambda: model().compiled_loss, "_built _loss_metric"),
    ("BatchNormalization", KERAS_3, lambda: model().layers[0], "_moments"),
    ("Variable", KERAS_3, lambda: model().weights[0], "_initialize _value"),
    ("A masked tensor", KERAS_3, masked, "_keras_mask"),
    ("A softmax", TENSORFLOW_3, lambda: keras.activations.softmax(X), "_keras_logits"),
    (
        "Optimizer",
        KERAS_3,
        lambda: model().optimizer,
        "_iterations _learning_rate _trainable_variables _model_variables_moving_average "
        "_backend_update_step _apply_weight_decay _backend_increment_gradient_accumulators "
        "_overwrite_model_variables_with_average_value _get_variable_index _use_weight_decay",
    ),
    (
        "Optimizer",
        KERAS_2,
        lambda: model().optimizer,
        "_hyper _decayed_lr _initial_decay _create_all_weights _name",
    ),
    (
        "LossScaleOptimizer",
        KERAS_2,
        lambda: keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD()),
        "_optimizer _loss_scale",
    ),
    (
        "Its loss scale",
        KERAS_2,
        lambda: keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD())._loss_scale,
        "_weights",
    ),
    (
        "LossScaleOptimizer",
        TENSORFLOW_3,
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()),
        "_tf_apply _common_apply",
    ),
    ("CallbackList", KERAS_3, lambda: in_fit()["callbacks"], "_async_train _async_test"),
    ("DataHandler", KERAS_2, lambda: in_fit()["iterator"], "_dataset"),
    (
        "EpochIterator",
        KERAS_3,
        lambda: in_fit()["iterator"],
        "_enumerate_iterator _get_iterator _current_iterator _steps_seen _num_batches",
    ),
    (
        "EpochIterator",
        TENSORFLOW_3,
        lambda: in_fit()["iterator"],
        "_distributed_dataset _distribute_strategy",
    ),
    (
        "ArrayDataAdapter",
        KERAS_3,
        adapter,
        "_inputs _num_samples _batch_size _size _shuffle _get_iterator",
    ),
    (
        "PyDatasetAdapter",
        KERAS_3,
        lambda: adapter(py_dataset),
        "_get_iterator _standardize_batch _within_epoch",
    ),
    ("TFDatasetAdapter", KERAS_3, lambda: adapter(dataset), "_dataset"),
    (
        "TorchDataLoaderAdapter",
        KERAS_3 and BACKEND == "torch",
        lambda: adapter(loader),
        "_dataloader",
    ),
    ("LazyModule", KERAS_3, lambda: module("keras.src.utils.module_utils")().scipy, "_available"),
    ("EarlyStopping", KERAS_3, keras.callbacks.EarlyStopping, "_set_monitor_op"),
    ("SwapEMAWeights", KERAS_3, lambda: keras.callbacks.SwapEMAWeights(), "_ema_weights_in_model"),
    (
        "TensorBoard",
        KERAS_3,
        keras.callbacks.TensorBoard,
        "_is_tracing _profiler_started _writers _prev_summary_state",
    ),
    *(
        (f"keras.src.{path}", KERAS_3, module(f"keras.src.{path}"), names)
        for path, names in {
            "backend.common.masking": "get_keras_mask set_keras_mask",
            "backend.common.global_state": "get_global_attribute set_global_attribute "
            "GLOBAL_STATE_TRACKER",
            "backend.common.symbolic_scope": "in_symbolic_scope",
            "models.functional": "Functional unpack_singleton",
            "optimizers.base_optimizer": "BaseOptimizer",
            "saving.saving_lib": "_save_state H5IOStore",
            "trainers.data_adapters": "get_data_adapter is_grain_dataset is_tf_dataset "
            "is_torch_dataloader",
            "trainers.data_adapters.data_adapter": "DataAdapter",
            "trainers.data_adapters.generator_data_adapter": "GeneratorDataAdapter",
        }.items()
    ),
]
KERAS_NAMES = [name for _, holds, _, names in TABLE if holds for name in names.split()]
# The inputs that Keras reads, and the generators that they draw from.
TABLE += [
    (
        "A mapped Dataset",
        TENSORFLOW_3,
        lambda: dataset().map(lambda x, y: x),
        "_input_dataset _map_func _functions _inputs _variant_tensor",
    ),
    ("Its function", TENSORFLOW_3, lambda: dataset().map(lambda x, y: x)._map_func, "_func"),
    ("A shuffled Dataset", TENSORFLOW_3, lambda: dataset().shuffle(2), "_buffer_size"),
    ("Dataset.take", TENSORFLOW_3, lambda: dataset().take(1), "_count"),
    ("Dataset.shard", TENSORFLOW_3, lambda: dataset().shard(2, 0), "_index"),
    ("A zipped Dataset", TENSORFLOW_3, lambda: dataset().zip(dataset(), dataset()), "_datasets"),
    ("Dataset.from_tensors", TENSORFLOW_3, lambda: dataset().from_tensors(X), "_tensors"),
    ("A Dataset's iterator", TENSORFLOW_3, lambda: iter(dataset()), "_iterator_resource"),
    ("DataLoader", BACKEND == "torch", loader, "_iterator _index_sampler"),
    ("Its iterator", BACKEND == "torch", lambda: iter(loader(num_workers=1)), "_workers"),
    ("Pool", ALL, pool, "_pool _state _terminate _worker_handler"),
    ("RandomState", ALL, np.random.RandomState, "_bit_generator"),
    ("numpy.random.mtrand", ALL, module("numpy.random.mtrand"), "_rand"),
]
# The code looks whether these are there, since only some versions or some hardware have them.
OPTIONAL = {
    "some versions of Keras": "_initialize_ddp _num_data_shards "
    "_backend_maybe_overwrite_model_variables",
    "the Poplar SDK": "_asynchronous_callbacks _evaluate_delegate _fit_delegate "
    "_get_replication_factor _opt _outfeed_mode",
    "Keras 3, as a keyword of `evaluate`": "_use_cached_eval_dataset",
    "Hugging Face's streams, which test_inputs.py resumes": "_ex_iterable _starting_state_dict",
    "W&B's media and MLflow, which the tests of dashboards use": "_path _caption "
    "_active_experiment_id",
    "a distributed Dataset": "_original_dataset",
    "PyTorch on Apple's GPUs": "_get_default_mps_generator",
}


def py_dataset():
    return inputs.py_dataset()["x"]


@pytest.mark.parametrize(
    ("owner", "make", "name"),
    [
        pytest.param(owner, make, name, id=f"{owner}.{name}")
        for owner, holds, make, names in TABLE
        if holds
        for name in names.split()
    ],
)
def test_the_private_name_is_there(owner, make, name):
    assert hasattr(make(), name), f"{owner} has no `{name}`, on which fitrig's compat relies."


@pytest.mark.slow
@keras_3_only
def test_training_goes_on_without_any_one_of_them_or_of_the_locals_of_fit():
    """PyTorch tries them all. The others try every sixth, and with `EVERY_CASE=1` all."""
    from tests.support.other_keras import locals_of_fit

    library = "".join(path.read_text() for path in (ROOT / "callbacks").rglob("*.py"))
    used = [*KERAS_NAMES, "_use_cached_eval_dataset"]
    names = [name for name in dict.fromkeys(used) if re.search(rf"\b{name}\b", library)]
    names += locals_of_fit()
    names = names if BACKEND == "torch" or os.environ.get("EVERY_CASE") else names[::6]
    done = run([sys.executable, "-m", "tests.support.other_keras", *names])
    assert done.returncode == 0, done.stderr[-2000:]
    outcomes = json.loads(done.stdout)
    assert len(outcomes) > 7
    for name, outcome in outcomes.items():
        assert "error" not in outcome, (name, outcome["error"])
        first, resumed = outcome["warnings"]
        resumed = [each for each in resumed if not re.search("is passed over|is not exact", each)]
        assert max(len(first), len(resumed)) <= 1, (name, first, resumed)
        assert outcome["is_exact"] or resumed, name
        assert name not in locals_of_fit() or outcome["warnings"] == [[], []], name
