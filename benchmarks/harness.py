"""What the benchmarks share: a quiet set-up, interleaved rounds, and a table."""

from __future__ import annotations

import contextlib
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence

os.environ.update(
    TF_CPP_MIN_LOG_LEVEL="3",
    AWS_EC2_METADATA_DISABLED="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_MODE="offline",
    WANDB_SILENT="true",
    WANDB_CONSOLE="off",
    WANDB_ERROR_REPORTING="false",
)


@contextlib.contextmanager
def scratch_folder() -> Iterator[None]:
    """Work in a folder that is deleted afterwards."""
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(before)


def interleaved(
    cases: Mapping[str, Callable[[], float]], rounds: int, warm_up: bool = True
) -> dict[str, list[float]]:
    """Run each case once a round, after any round of warm-up, in an order that alternates."""
    results: dict[str, list[float]] = {name: [] for name in cases}
    for number in range(not warm_up, rounds + 1):
        for name in list(cases)[:: -1 if number % 2 else 1]:
            result = cases[name]()
            if number:
                results[name].append(result)
    return results


def ratio(top: Sequence[float], bottom: Sequence[float]) -> str:
    """Return the median of the rounds' ratios, with their quartiles."""
    low, median, high = statistics.quantiles((a / b for a, b in zip(top, bottom, strict=True)), n=4)
    return f"{median:.3g} ({low:.3g} to {high:.3g})"


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
