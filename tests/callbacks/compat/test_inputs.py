"""Every kind of input resumes at any step, and ends as stock Keras does.

With EVERY_CASE=1 each input runs on this back end, fused and unfused. That takes minutes.
"""

import functools
import os

import pytest

from fitrig.callbacks.compat.version import BACKEND
from tests.support import inputs
from tests.support.inputs import arrays, generator, grain_data, loader, py_dataset, tf_data
from tests.support.models import keras_3_only
from tests.support.resuming import (
    Script,
    after_executions,
    at_epoch_end,
    can_fuse,
    complaints,
    in_validation,
    killed_after,
    model_as_new,
)

pytestmark = [keras_3_only, pytest.mark.filterwarnings("ignore:Your input ran out")]
p = functools.partial

FINITE = {
    "arrays": arrays,
    "arrays in order": p(arrays, shuffle=False),
    "arrays shuffled within batches": p(arrays, shuffle="batch"),
    "arrays with a split and class weights": p(
        arrays, validation_split=0.05, class_weight={0: 1.0, 1: 2.0, 2: 0.5}
    ),
    "arrays with sample weights": p(arrays, sample_weight=inputs.X[:, 0] + 1),
    "PyDataset": py_dataset,
    "PyDataset that reshuffles and augments": p(py_dataset, reshuffles=True, augments=True),
    "PyDataset with its own generator": p(py_dataset, reshuffles=True, augments=True, seed=1),
    "PyDataset with threads": p(py_dataset, reshuffles=True, workers=2),
    "PyDataset with processes": p(py_dataset, workers=2, use_multiprocessing=True),
    "tf.data": p(tf_data, "shuffle"),
    "tf.data of unknown length": p(tf_data, "cache", "shuffle", "unknown_length"),
    "tf.data with a cached shuffle": p(tf_data, "shuffle", "cache"),
    "tf.data with whole batches": p(tf_data, "shuffle", "twice", drop_remainder=True),
    "tf.data that runs Python": p(tf_data, "python", "shuffle"),
    "tf.data with a seed variable": p(tf_data, "layer"),
    "DataLoader": p(loader, augments=True),
    "DataLoader with its own generator": p(loader, seed=1),
    "DataLoader with a counting sampler": lambda: loader(sampler=inputs.CountingSampler()),
    "DataLoader of a stream": p(loader, iterable=True),
    "DataLoader with workers": p(loader, num_workers=2),
    "DataLoader with workers that augment": p(loader, augments=True, num_workers=2),
    "DataLoader with workers that persist": p(loader, num_workers=1, persistent_workers=True),
    "DataLoader with workers that persist and augment": p(
        loader, augments=True, num_workers=1, persistent_workers=True
    ),
    "DataLoader that is stateful": p(loader, augments=True, stateful=True),
    "DataLoader that is stateful, with workers": p(loader, stateful=True, num_workers=1),
    "grain": p(grain_data, "map"),
    "grain's loader": p(grain_data, "loader"),
}
ENDLESS = {
    "generator": p(generator, augments=True, shuffles=True),
    "endless PyDataset": p(py_dataset, False, endless=True, augments=True),
    "endless PyDataset with threads": p(py_dataset, False, endless=True, workers=2),
    "endless tf.data": p(tf_data, "shuffle", "repeat", drop_remainder=True),
    "endless grain": p(grain_data, "endless"),
}
QUICK = ("arrays", "generator")
MAIN = (*QUICK, "PyDataset", "tf.data", "DataLoader", "grain")
UNKNOWN_LENGTH = ("tf.data of unknown length", "DataLoader of a stream", "grain", "grain's loader")
RESHUFFLED_WHILE_READ = (
    "PyDataset that reshuffles and augments",
    "PyDataset with its own generator",
)
RANDOM_IN_BACKGROUND = (
    "tf.data that runs Python",
    "tf.data with a seed variable",
    # Reading ahead may or may not reach the end of the shuffle's first round.
    "tf.data with whole batches",
    "tf.data with a cached shuffle",
    "tf.data of unknown length",
    "endless tf.data",
)


def cases(names, turn):
    """The main inputs run on every back end. Their variants take turns, as do fused and unfused."""
    for number, name in enumerate(names, start=turn):
        backends = ("jax", "torch") if "DataLoader" in name else ("tensorflow", "jax", "torch")
        is_ours = name in MAIN or backends[number % len(backends)] == BACKEND
        marks = [pytest.mark.slow] * (name not in QUICK)
        marks += [inputs.needs_torch] * ("DataLoader" in name)
        for fused in (1, 4):
            is_its_turn = fused == (1, 4)[(number + number // 2) % 2 if can_fuse() else 0]
            if os.environ.get("EVERY_CASE") or (is_ours and is_its_turn):
                yield pytest.param(name, fused, marks=marks, id=f"{name}-{fused}")


def script(name, fused, **arguments):
    def make():
        # From these, Keras's trial read would draw a chance amount of random numbers.
        model = model_as_new(fused, trial_read=name not in RANDOM_IN_BACKGROUND)
        return model, {**{**FINITE, **ENDLESS}[name](), **arguments}

    return Script(make, checkpoint_every=4)


@pytest.mark.parametrize(("name", "fused"), list(cases(FINITE, 0)))
def test_whole_epochs(name, fused, warnings_logged):
    first, executions = (2, 6) if fused == 1 else (1, 2)
    script(name, fused, epochs=4).check(
        after_executions(first), killed_after(executions + 1), at_epoch_end(), after_executions(1)
    )
    assert complaints(warnings_logged) == []


@pytest.mark.parametrize(("name", "fused"), list(cases([*FINITE, *ENDLESS], 1)))
def test_a_stream_that_carries_on_across_epochs(name, fused, warnings_logged):
    if BACKEND == "jax" and fused > 1 and name in UNKNOWN_LENGTH:
        pytest.skip("Keras itself fails there when an epoch finds the data already at its end")
    if BACKEND == "tensorflow" and name in RESHUFFLED_WHILE_READ:
        pytest.skip("there Keras reads on while the data set shuffles itself, so no two runs agree")
    validation = {"validation_data": (inputs.X, inputs.Y), "validation_batch_size": 8}
    stops = at_epoch_end(), after_executions(1), in_validation(), killed_after(5 // fused)
    # What Keras's own workers leave in their queue for the next epoch is a matter of timing.
    like_stock = not name.startswith(("PyDataset with threads", "PyDataset with processes"))
    stopped = script(name, fused, epochs=6, steps_per_epoch=4, **validation)
    stopped.check(*stops, like_stock=like_stock)
    assert complaints(warnings_logged) == []


@pytest.mark.skipif(BACKEND == "tensorflow", reason="there Keras makes no trial read of this kind")
def test_a_trial_read_that_got_less_far_in_the_resumed_process():
    queue_sizes = iter([10, 10, 2])

    def make():
        data = py_dataset(False, endless=True, workers=2, max_queue_size=next(queue_sizes))
        return model_as_new(), {**data, "steps_per_epoch": 20, "epochs": 1}

    Script(make).check(after_executions(2), like_stock=False)


@pytest.mark.slow
@pytest.mark.tf_data  # That environment has Hugging Face's library too.
@pytest.mark.skipif(BACKEND != "torch", reason="one back end reads a loader as another does")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_hugging_face_stream_seeks_once_and_its_later_epochs_are_whole(workers, warnings_logged):
    datasets, torch = map(pytest.importorskip, ("datasets", "torch"))
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def collate(samples):
        return tuple(torch.tensor([each[key] for each in samples]) for key in "xy")

    def make():
        stream = datasets.Dataset.from_dict({"x": inputs.X, "y": inputs.Y}).to_iterable_dataset()
        batches = stateful(stream, 4, collate_fn=collate, num_workers=workers)
        return model_as_new(), {"x": batches, "shuffle": False, "epochs": 4}

    assert len(Script(make).check(after_executions(9), at_epoch_end())["steps"]) == 24
    assert complaints(warnings_logged) == []
