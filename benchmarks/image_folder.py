"""Images a second from a folder of JPEGs, with each engine; and memory at ten times the files."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness import interleaved, print_table, ratio, scratch_folder

# isort: split
import numpy as np
import psutil
from PIL import Image

BATCH, SIDE, FILES = 64, 128, 1_000


def write_folder(name: str, count: int) -> None:
    """Smooth made-up pictures of 500 by 375, as ImageNet's often are. Most are links."""
    random = np.random.default_rng(0)
    for number in range(count):
        path = Path(name, f"class_{number % 10}", f"{number}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        if number < 200:
            small = Image.fromarray(random.integers(0, 256, (60, 80, 3), np.uint8))
            small.resize((500, 375), Image.Resampling.BICUBIC).save(path, quality=85)
        else:
            os.link(Path(name, f"class_{number % 10}", f"{number % 200}.jpg"), path)


def batches(folder: str, engine: str) -> tuple[object, int]:
    from fitrig.training.data.batches import TrainingBatches
    from fitrig.training.data.sources.catalog import data_section

    section = {"name": "images", "path": folder, "image_size": SIDE, "engine": engine}
    data = data_section(section).load(0)
    training = TrainingBatches(data.train, BATCH, 0, data.feed)
    return training.dataset(), training.steps_per_epoch


def speed() -> None:
    import keras

    def rate(dataset: object) -> float:
        """Leave out the start, and the end, at which batches that were read ahead are dropped."""
        batches = iter(dataset)
        next(batches), next(batches)
        started = time.perf_counter()
        return sum(len(next(batches)[1]) for _ in range(48)) / (time.perf_counter() - started)

    stock = keras.utils.image_dataset_from_directory(
        "few", batch_size=BATCH, image_size=(SIDE, SIDE), crop_to_aspect_ratio=True, verbose=False
    )
    datasets = {engine: batches("few", engine)[0] for engine in ("tf.data", "dali")}
    datasets["image_dataset_from_directory"] = stock.repeat()
    rates = interleaved({name: lambda d=d: rate(d) for name, d in datasets.items()}, 5)
    peer = rates["image_dataset_from_directory"]
    rows = [[name, f"{statistics.median(r):,.0f}", ratio(r, peer)] for name, r in rates.items()]
    print_table(["Engine", "Images a second", "Over Keras's"], rows)


def peak_megabytes(folder: str, engine: str) -> float:
    (dataset, steps), process, peak = batches(folder, engine), psutil.Process(), 0.0
    for _ in dataset.take(max(steps, 26)):
        used = process.memory_info()
        peak = max(peak, (used.rss - getattr(used, "shared", 0)) / 1e6)
    return peak


def memory() -> None:
    def in_a_new_process(*arguments: str) -> str:
        printed = subprocess.run(
            [sys.executable, __file__, *arguments], capture_output=True, check=True
        )
        return f"{json.loads(printed.stdout):.0f}"

    rows = [[e, *(in_a_new_process(f, e) for f in ("few", "many"))] for e in ("tf.data", "dali")]
    print_table(["Engine", f"Peak MB, {FILES:,} files", f"{10 * FILES:,} files"], rows)


if __name__ == "__main__" and sys.argv[1:]:
    print(peak_megabytes(*sys.argv[1:]))
elif __name__ == "__main__":
    with scratch_folder():
        write_folder("few", FILES)
        write_folder("many", 10 * FILES)
        speed()
        memory()
