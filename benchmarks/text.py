"""Fine-tuning DistilBERT on the sentence polarity data of Bo Pang and Lillian Lee (CC BY 4.0).

    python benchmarks/text.py FOLDER [accuracy] [speed] [frozen]

FOLDER holds rt-polarity.pos and rt-polarity.neg, in UTF-8. `accuracy` includes the int8 export.
"""

from __future__ import annotations

import csv
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness import interleaved, print_table, ratio, scratch_folder

ROUNDS = int(os.environ.get("ROUNDS", "3"))
PRESET = "hf://distilbert/distilbert-base-uncased"
TOTAL, BATCH_SIZE = 10_662, 16


def write_table(folder: Path) -> None:
    with open("polarity.csv", "w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["text", "label"])
        for label in ("neg", "pos"):
            lines = (folder / f"rt-polarity.{label}").read_text("utf-8").strip().split("\n")
            table.writerows((line, label) for line in lines)


def fitrig(*arguments: str) -> str:
    command = [sys.executable, "-m", "fitrig.training", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def train(run_dir: str, training: int, validation: int, *flags: str) -> list[dict]:
    """Return the rows of a run on this many sentences."""
    shares = f"--data.shuffle_split={training / TOTAL},{validation / TOTAL}"
    fitrig("train", "text", "--data.path=polarity.csv", shares, f"--run_dir={run_dir}", *flags)
    rows = map(json.loads, Path(run_dir, "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if "throughput" in row]


def accuracy() -> None:
    train("whole", TOTAL - 1500, 500, "--epochs=1")  # The other 1,000 are the test set.
    summary = json.loads(Path("whole/summary.json").read_text())
    gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    row = [f"{summary['test']['accuracy']:.1%}", f"{summary['seconds']:.0f}", f"{gigabytes:.2f}"]
    print_table(["Test accuracy", "Seconds of training", "Peak GB"], [row])
    rows = []
    for name, flag in (("openvino", "--format=openvino"), ("openvino_int8", "--int8")):
        fitrig("export", "whole", flag)
        tested = json.loads(fitrig("evaluate", f"whole/export/{name}", "--split=test"))
        own = json.loads(Path("whole/export", name, "fitrig.json").read_text())["exported"]
        rows.append(
            [name, f"{tested['accuracy']:.1%}", own["bytes"] // 10**6, f"{own['latency_ms']:.1f}"]
        )
    print_table(["Export", "Test accuracy", "MB", "ms for one sentence"], rows)


def speed() -> None:
    """Both leave out compilation and tokenizing, and train on as many sentences in a round."""
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # As the harness sets it.
    import keras
    import keras_hub

    count, runs = 32 * BATCH_SIZE, iter(range(ROUNDS))
    with open("polarity.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))[:: TOTAL // count][:count]
    tokenize = keras_hub.models.TextClassifierPreprocessor.from_preset(PRESET, sequence_length=64)
    x, y = tokenize([row["text"] for row in rows], [int(row["label"] == "pos") for row in rows])
    model = keras_hub.models.TextClassifier.from_preset(PRESET, num_classes=2, preprocessor=None)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(5e-5, 0.01), loss, metrics=["accuracy"])
    model.fit(x, y, BATCH_SIZE, steps_per_epoch=2, verbose=0)

    def plain() -> float:
        started = time.perf_counter()
        model.fit(x, y, BATCH_SIZE, verbose=0)
        return count / (time.perf_counter() - started)

    def ours() -> float:
        flags = ["--epochs=1", "--callbacks.log_every=1ep", "--callbacks.checkpoint_every=0"]
        return train(f"speed_{next(runs)}", count, 16, *flags)[-1]["throughput"]

    speeds = interleaved({"fitrig": ours, "keras-hub": plain}, ROUNDS, warm_up=False)
    medians = [f"{statistics.median(each):.1f}" for each in speeds.values()]
    print_table([*speeds, "Ratio"], [[*medians, ratio(*speeds.values())]])


def frozen() -> None:
    """An epoch's time is from one checkpoint's step to the next."""
    rows = []
    for is_cached in (False, True):
        run = f"frozen_{is_cached}"
        flags = ["--model.freeze=backbone", f"--model.cache_features={is_cached}", "--epochs=2"]
        train(run, 1600, 100, "--data.test_path=few.csv", *flags)
        checkpoints = map(json.loads, Path(run, "validation.jsonl").read_text().splitlines())
        first, second = ((row["seconds"], row["evaluation_seconds"]) for row in checkpoints)
        rows.append([is_cached, *(f"{s:.2f}" for s in (first[0], second[0] - first[0], second[1]))])
    print_table(["Cached", "First epoch, s", "Second epoch, s", "Its validation, s"], rows)


if __name__ == "__main__":
    source, parts = Path(sys.argv[1]).absolute(), sys.argv[2:]
    with scratch_folder():
        write_table(source)
        Path("few.csv").write_text("text,label\nfine,pos\ndull,neg\n")
        for part in (accuracy, speed, frozen):
            if not parts or part.__name__ in parts:
                part()
