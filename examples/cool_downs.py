"""Trains one trunk at a constant learning rate, and forks three cool-downs from it.

    python examples/cool_downs.py     # On any back end. Stop it, and run it again.
    fitrig ls runs/cool_downs --sort best
    fitrig report runs/cool_downs

A cool-down shows how good a model would be if its training ended there. Each takes a quarter of the
trunk's steps up to its fork, and none repeats a step of the trunk.
"""

import argparse
from typing import Any

import keras
import numpy as np

from fitrig.callbacks import CallbackFactory
from fitrig.training import load_run

RATE, BATCH, STEPS_AN_EPOCH, TRUNK_EPOCHS = 0.02, 64, 50, 12


def train(settings: dict[str, Any], rate: Any, epochs: int) -> None:
    keras.utils.set_random_seed(0)
    x = np.random.normal(size=(BATCH * STEPS_AN_EPOCH + 1000, 8)).astype("float32")
    y = np.sin(x[:, 0] * x[:, 1]) + np.abs(x[:, 2]) + np.random.normal(0, 0.1, len(x))
    hidden = [keras.layers.Dense(64, "gelu") for _ in range(2)]
    model = keras.Sequential([keras.Input((8,)), *hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(rate), "mse")
    model.fit(
        x[1000:],
        y[1000:],
        BATCH,
        epochs=epochs,
        verbose=0,
        validation_data=(x[:1000], y[:1000]),
        callbacks=CallbackFactory.from_hyperparams(
            {"resume": True, "layer_stats_every": 20, **settings}
        ),
    )


def cool_down(first_step: int, steps: int) -> Any:
    """Return a schedule that stays at the trunk's rate, and then falls to zero."""
    return keras.optimizers.schedules.CosineDecay(
        RATE, steps, warmup_target=RATE, warmup_steps=first_step
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="runs/cool_downs")
    folder = parser.parse_args().folder
    train({"run_dir": f"{folder}/trunk"}, RATE, TRUNK_EPOCHS)
    for epoch in (4, 8, 12):
        step, run_dir = epoch * STEPS_AN_EPOCH, f"{folder}/from_epoch_{epoch}"
        settings = {"run_dir": run_dir, "fork_from": f"{folder}/trunk@{step}"}
        train(settings, cool_down(step, step // 4), epoch + epoch // 4)
        last = load_run(run_dir).validation[-1]
        print(f"Cooled down from epoch {epoch}: val_loss {last['val_loss']:.4f}")


if __name__ == "__main__":
    main()
