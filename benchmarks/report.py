"""What the report of a short run and of a million steps costs: python benchmarks/report.py"""

from __future__ import annotations

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from harness import interleaved, print_table, scratch_folder

from fitrig.callbacks.storage.run_directory import RunDirectory
from fitrig.training.reporting.page.report import write_report

sys.path.insert(0, str(Path(__file__).absolute().parents[1]))
from tests.support.browser import CHROMIUM, chromium

ROUNDS = int(os.environ.get("ROUNDS", "5"))
CHECKPOINTS = 100
# Steps, and the steps to a row of metrics.jsonl.
CASES = {
    "1,000 steps, a row every 50": (1000, 50),
    "1,000,000 steps, a row every 50": (1_000_000, 50),
    "1,000,000 steps, a row every step": (1_000_000, 1),
}
NOISY_KEYS = {
    "accuracy": 0.9,
    "throughput": 8000,
    "%CPU memory": 3,
    "process_memory_mb": 900,
    "loss_max": 2,
    "callback_time_share": 0.03,
    "input_wait_share": 0.08,
    "eta_seconds": 100,
}


def write_run(name: str, steps: int, log_every: int) -> None:
    """Write made-up logs, with the keys and the digits of those that `fitrig train` writes."""
    random, directory = np.random.default_rng(0), RunDirectory(name)
    directory.open({"epochs": CHECKPOINTS})
    done = np.arange(1, steps + 1) / steps
    loss = (0.05 + 2 * np.exp(-8 * done)) * random.lognormal(0, 0.2, steps)
    loss[random.integers(0, steps, 20)] *= 10
    rate = 0.0015 * (1 + np.cos(np.pi * done))
    with directory.steps.open("w") as each_step, directory.metrics.open("w") as windows:
        for step, (value, lr) in enumerate(zip(loss.tolist(), rate.tolist(), strict=True), 1):
            each_step.write(f'{{"step": {step}, "loss": {value:.9g}, "lr": {lr:.9g}}}\n')
            if step % log_every == 0:
                row = {"step": step, "epoch": CHECKPOINTS * step / steps, "loss": value, "lr": lr}
                row |= {key: size * random.uniform(0.9, 1) for key, size in NOISY_KEYS.items()}
                windows.write(json.dumps(row) + "\n")
    with directory.validation.open("w") as file:
        for epoch in range(1, CHECKPOINTS + 1):
            row = {"checkpoint": f"{epoch}.h5", "step": epoch * steps // CHECKPOINTS}
            metrics = {"accuracy": 1 - 0.5 / epoch, "loss": 1 / epoch}
            file.write(json.dumps({**row, "epoch": epoch, "metrics": metrics}) + "\n")
    directory.close(None, steps=steps, seconds=steps / 250)


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def main() -> None:
    if CHROMIUM is None:
        sys.exit("chromium is not installed")
    for name, case in CASES.items():
        write_run(name, *case)
    reports = {name: RunDirectory(name).report for name in CASES}
    writing = interleaved({name: partial(seconds, write_report, [name]) for name in CASES}, ROUNDS)

    def draw(name: str) -> float:
        with chromium() as browser:  # A new one, which has not compiled Plotly before.
            taken = seconds(browser.open, reports[name])
            assert not browser.errors
            assert browser.evaluate("document.body.dataset.drawn")
            return taken

    drawing = interleaved({name: partial(draw, name) for name in CASES}, ROUNDS)
    print_table(
        ("Run", "Seconds to write", "Seconds to draw", "Bytes"),
        [
            (
                name,
                *(f"{statistics.median(times[name]):.2f}" for times in (writing, drawing)),
                f"{report.stat().st_size:,}",
            )
            for name, report in reports.items()
        ],
    )


if __name__ == "__main__":
    with scratch_folder():
        main()
