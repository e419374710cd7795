"""Trains a small language model on JAX for one long epoch, sharded over all devices.

    python examples/jax_language_model.py              # Stop it with Ctrl-C, and run it again.
    python examples/jax_language_model.py --validate   # In a second terminal.

The model predicts the next byte of --text, by default the language reference that comes with
Python. To try sharding without accelerators, set JAX_NUM_CPU_DEVICES=2.
"""

import argparse
import os
import pydoc_data.topics
from pathlib import Path
from typing import Any

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
from keras import distribution, layers

from fitrig.callbacks import CallbackFactory
from fitrig.training import validate

BATCH, LENGTH, WIDTH = 16, 64, 64


class Passages(keras.utils.PyDataset):  # type: ignore[misc]
    """Batches of passages from random places. A batch depends on its number alone."""

    def __init__(self, text: bytes, batches: int) -> None:
        super().__init__()
        self.tokens, self.batches = np.frombuffer(text, np.uint8), batches

    def __len__(self) -> int:
        return self.batches

    def __getitem__(self, number: int) -> tuple[Any, Any]:
        starts = np.random.default_rng(number).integers(len(self.tokens) - LENGTH, size=(BATCH, 1))
        passages = self.tokens[starts + np.arange(LENGTH + 1)].astype("int32")
        return passages[:, :-1], passages[:, 1:]


def shard_over_all_devices() -> None:
    """Give each device a slice of the feed-forward layers, which hold most of the weights."""
    devices = distribution.list_devices()
    layouts = distribution.LayoutMap(
        distribution.DeviceMesh((1, len(devices)), ["batch", "model"], devices)
    )
    layouts["expand.*/kernel"] = (None, "model")
    layouts["contract.*/kernel"] = ("model", None)
    distribution.set_distribution(distribution.ModelParallel(layout_map=layouts))


def build_model() -> keras.Model:
    tokens = keras.Input((LENGTH,), dtype="int32")
    positions = 0.05 * np.sin(np.arange(LENGTH)[:, None] / 100 ** np.linspace(0, 1, WIDTH))
    x = layers.Embedding(256, WIDTH)(tokens) + positions.astype("float32")
    for block in range(2):
        normal = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, WIDTH // 4)(normal, normal, use_causal_mask=True)
        normal = layers.LayerNormalization()(x)
        hidden = layers.Dense(4 * WIDTH, "gelu", name=f"expand_{block}")(normal)
        x += layers.Dense(WIDTH, name=f"contract_{block}")(hidden)
    model = keras.Model(tokens, layers.Dense(256)(layers.LayerNormalization()(x)))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(3e-3), loss, steps_per_execution=10)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small language model on JAX.")
    parser.add_argument("--text", type=Path, help="a text file to learn from")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--run-dir", default="runs/language_model")
    parser.add_argument("--validate", action="store_true", help="follow the run, and not train")
    args = parser.parse_args()
    reference = "".join(pydoc_data.topics.topics.values()).encode()
    text = args.text.read_bytes() if args.text else reference
    if len(text) < 100 * LENGTH:
        parser.error(f"{args.text} is too short: it needs at least {100 * LENGTH} bytes")
    cut = len(text) * 19 // 20

    keras.utils.set_random_seed(0)
    shard_over_all_devices()
    model = build_model()
    if args.validate:
        results = validate(model, args.run_dir, Passages(text[cut:], 20), follow=True)
        print(f"The best checkpoint is {results.best_path}")
        return
    settings = {
        "run_dir": args.run_dir,
        "resume": True,
        "log_every": "1/20ep",
        "checkpoint_every": "1/10ep",
        "tokens_per_sample": LENGTH,
        "on_spike": "skip",
        "layer_stats_every": 20,
    }
    callbacks = CallbackFactory.from_hyperparams(settings)
    model.fit(Passages(text[:cut], args.steps), epochs=1, verbose=0, callbacks=callbacks)


if __name__ == "__main__":
    main()
