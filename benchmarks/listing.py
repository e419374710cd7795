"""How long `fitrig ls` takes for 1,000 runs, beside reading each run's summary in a bare Python."""

from __future__ import annotations

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from harness import interleaved, print_table, ratio, scratch_folder

RUNS = 1000
TRAIN = """
import keras, numpy as np
from fitrig.callbacks import CallbackFactory
model, x = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]), np.ones((640, 4))
model.compile("adam", "mse")
callbacks = CallbackFactory.from_hyperparams({"run_dir": "first"})
model.fit(x, x[:, 0], epochs=10, validation_split=0.1, verbose=0, callbacks=callbacks)
"""
BARE = "import glob, json; [json.load(open(each)) for each in glob.glob('runs/*/summary.json')]"


def seconds_of(*arguments: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


if __name__ == "__main__":
    with scratch_folder():
        seconds_of("-c", TRAIN)
        for number in range(RUNS):
            run = shutil.copytree("first", f"runs/{number}", copy_function=os.link)
            config = Path(run, ".fitrig/config.json")
            config.unlink()
            config.write_text(json.dumps({f"key_{key}": number % key for key in range(1, 41)}))
        cases = {
            "ls": partial(seconds_of, "-m", "fitrig.training", "ls", "--sort=best"),
            "bare": partial(seconds_of, "-c", BARE),
        }
        ours, bare = interleaved(cases, 5).values()
    medians = [f"{statistics.median(each):.2f}" for each in (ours, bare)]
    print_table(
        ["fitrig ls, s", "The summaries alone, s", "Ratio"], [[*medians, ratio(ours, bare)]]
    )
