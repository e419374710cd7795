"""fitrig's main paths on whatever device Keras uses, each checked against stock Keras.

python benchmarks/main_paths.py
"""

from __future__ import annotations

import contextlib
import io
import json
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import print_table, scratch_folder

# isort: split
import keras
import numpy as np

from fitrig.callbacks import CallbackFactory

X = np.random.default_rng(0).normal(size=(32, 8)).astype("float32")
Y = X[:, 0] - X[:, 1]
FUSED = 1 if keras.backend.backend() == "torch" and keras.__version__ < "3.16" else 2


def new_model(lora: bool = False) -> keras.Model:
    keras.utils.set_random_seed(0)
    wide = keras.layers.Dense(512, "tanh", kernel_initializer="zeros", name="wide")
    head = keras.layers.Dense(1, kernel_initializer="zeros", name="head")
    model, random = keras.Sequential([keras.Input((8,)), wide, head]), np.random.default_rng(0)
    if lora:
        wide.enable_lora(2, a_initializer="zeros")
    model.set_weights([random.normal(0, 0.1, each.shape) for each in model.weights])
    model.compile(keras.optimizers.SGD(1e-3, momentum=0.5), "mse", steps_per_execution=FUSED)
    return model


def train(
    run_dir: str | None, *more: Any, x: Any = X, y: Any = Y, lora: bool = False, **settings: Any
) -> keras.Model:
    """Train for two epochs of four steps. With no `run_dir`, that is on stock Keras."""
    model, callbacks = new_model(lora), list(more)
    if run_dir is not None:
        settings.update(run_dir=run_dir, resume=True, deterministic_kernels=True)
        callbacks += CallbackFactory.from_hyperparams(settings)
    model.fit(x, y, 8, 2, 0, callbacks, validation_data=(X, Y), shuffle=False)
    return model


def rows(path: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def summary(run_dir: str) -> dict[str, Any]:
    return dict(json.loads(Path(run_dir, "summary.json").read_text()))


def assert_same(model: keras.Model, expected: keras.Model) -> None:
    for weight, other in zip(model.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_array_equal(weight, other)


def stop_in_the_first_epoch(run_dir: str, **settings: Any) -> None:
    def stop(batch: int, logs: Any) -> None:
        if batch == 1:
            signal.raise_signal(signal.SIGTERM)

    with contextlib.suppress(SystemExit):
        train(run_dir, keras.callbacks.LambdaCallback(on_train_batch_end=stop), **settings)


def record() -> None:
    recorded, stock = train("recorded", per_step=["loss", "lr", "grad_norm"]), train(None)
    assert_same(recorded, stock)
    np.testing.assert_equal(summary("recorded")["hardware"]["deterministic_kernels"], True)
    losses = np.reshape([row["loss"] for row in rows("recorded/steps.jsonl")], (2, 4))
    np.testing.assert_allclose(losses.mean(1), stock.history.history["loss"], rtol=1e-5)


def validate() -> None:
    model = train("validated", validate_every=2, checkpoint_every=2)
    scores = rows("validated/validation.jsonl")
    np.testing.assert_equal([row["step"] for row in scores], [2, 4, 6, 8])
    expected = model.evaluate(X, Y, 8, 0)
    np.testing.assert_allclose(scores[-1]["metrics"]["loss"], expected, rtol=1e-5)


def save() -> None:
    trained, loaded = train("saved"), new_model()
    loaded.optimizer.build(loaded.trainable_variables)
    loaded.load_weights(max(Path("saved/checkpoints").iterdir()))
    assert_same(loaded, trained)


def resume() -> None:
    stop_in_the_first_epoch("resumed")
    assert_same(train("resumed"), train(None))
    np.testing.assert_equal(summary("resumed")["resumes"][0]["step"], 2)


def skip() -> None:
    x, y = np.insert(X, 8, np.full((8, 8), np.nan), 0), np.insert(Y, 8, np.zeros(8))
    skipped, stock = train("skipped", x=x, y=y, on_spike="skip"), train(None)
    np.testing.assert_equal([row["step"] for row in rows("skipped/incidents.jsonl")], [2, 6])
    for weight, other in zip(skipped.get_weights(), stock.get_weights(), strict=True):
        np.testing.assert_allclose(weight, other, atol=1e-6)  # Its steps were fused otherwise.


def fork() -> None:
    trunk = train("trunk")
    assert_same(train("branch", fork_from="trunk@4"), trunk)


def statistics() -> None:
    model = train("measured", layer_stats_every=4)
    assert_same(model, train(None))
    expected = np.sqrt(sum(np.square(each).sum() for each in model.get_weights()[-2:]))
    np.testing.assert_allclose(rows("measured/layers.jsonl")[-1]["weight_norm"], expected, 1e-5)


def frozen_weights() -> None:
    def change_one_value(epoch: int, logs: Any) -> None:
        kernel = next(each for each in hook.model.weights if not each.trainable)
        kernel.assign(keras.ops.convert_to_numpy(kernel) + np.eye(8, 512, 511, dtype="float32"))

    settings = {"lora": True, "checkpoint_format": "trainable"}
    stop_in_the_first_epoch("adapted", **settings)
    hook = keras.callbacks.LambdaCallback(on_epoch_begin=lambda e, _: e and change_one_value(e, _))
    changed = train("adapted", hook, **settings)
    assert_same(changed, train(None, hook, lora=True))
    np.testing.assert_equal(len(list(Path("adapted/frozen").iterdir())), 1)
    assert_same(train("copy", fork_from="adapted@8", **settings), changed)


PATHS: list[Callable[[], None]] = [
    record,
    validate,
    save,
    resume,
    skip,
    fork,
    statistics,
    frozen_weights,
]


def main() -> bool:
    results = []
    for path in PATHS:
        started, outcome = time.perf_counter(), "passed"
        try:
            with scratch_folder(), contextlib.redirect_stdout(io.StringIO()):
                path()
        except Exception as error:
            traceback.print_exc()
            outcome = f"FAILED: {' '.join(str(error).split())[:100]}"
        results.append((path.__name__, outcome, f"{time.perf_counter() - started:.1f}"))
    print_table(("Path", "Result", "Seconds"), results)
    return all(outcome == "passed" for _, outcome, _ in results)


if __name__ == "__main__":
    sys.exit(not main())
