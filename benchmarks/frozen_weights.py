"""A save of distilgpt2 with LoRA in the format `trainable`, beside a full save. It needs keras-hub.

KERAS_BACKEND=jax python benchmarks/frozen_weights.py
"""

from __future__ import annotations

import functools
import shutil
import statistics
import time
from pathlib import Path

from harness import interleaved, print_table, ratio, scratch_folder

# isort: split
import keras
import keras_hub
import numpy as np
from checkpoints import ROUNDS, Timeline

from fitrig.callbacks import CallbackFactory

PERIOD, SAVES = 4, 4


def main() -> None:
    preset = "hf://distilbert/distilgpt2"
    model = keras_hub.models.GPT2CausalLM.from_preset(preset, preprocessor=None)
    model.backbone.enable_lora(rank=4)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    tokens = np.random.default_rng(0).integers(50_000, size=(PERIOD * SAVES + 1, 32), dtype="int32")
    x, sizes = {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}, {}

    def pause(format: str) -> float:
        """Return the median pause of the saves after the first."""
        settings = {"run_dir": "run", "checkpoint_every": PERIOD, "log_every": 0}
        listed = CallbackFactory.from_hyperparams({**settings, "checkpoint_format": format})
        listed[0].record.says_where, timeline = False, Timeline()
        keras.Model.fit(model, x, tokens, 1, verbose=0, callbacks=[timeline, *listed])
        sizes[format] = max(Path("run/checkpoints").iterdir()).stat().st_size / 1e6
        shutil.rmtree("run")
        gaps = np.subtract(timeline.begins[1:], timeline.ends[:-1])
        return float(np.median(gaps[2 * PERIOD - 1 :: PERIOD])) * 1e3

    def save_weights() -> float:
        started = time.perf_counter()
        model.save_weights("stock.weights.h5")
        return (time.perf_counter() - started) * 1e3

    cases = {name: functools.partial(pause, name) for name in ("trainable", "h5")}
    pauses = interleaved({**cases, "save_weights": save_weights}, ROUNDS)
    sizes["save_weights"] = Path("stock.weights.h5").stat().st_size / 1e6
    ours = pauses["trainable"]
    rows = [
        (name, f"{statistics.median(each):.0f}", ratio(ours, each), f"{sizes[name]:.1f}")
        for name, each in pauses.items()
    ]
    print_table(
        (keras.backend.backend(), "Pause, ms", "`trainable` over that (quartiles)", "MB"), rows
    )


if __name__ == "__main__":
    with scratch_folder():
        main()
