import math
from pathlib import Path

import numpy as np
import pytest

from fitrig.training.runs.series import Series, means, read_series, thinned


def series(values):
    return Series(np.arange(1.0, len(values) + 1), np.array(values, float))


def test_a_log_gives_its_numbers_and_passes_over_the_rest():
    Path("log").write_bytes(
        b'{"step": 1, "loss": 2, "epoch": null, "note": "7", "flag": true, "array": [1, 2]}\n'
        b'{"step": 2, "lo\n'
        b"\n[1]\n\xff\x00\n"
        b'{"loss": 9}\n'
        b'{"step": 3, "loss": "Infinity", "epoch": 0.5}\n'
        b'{"step": 4, "loss": "NaN"}\n'
        b'{"step": 5, "loss": 0.'
    )
    found = read_series(Path("log"))
    assert list(found) == ["loss", "epoch"]
    np.testing.assert_equal(found["loss"].steps, [1, 3, 4])
    np.testing.assert_equal(found["loss"].values, [2, math.inf, math.nan])
    np.testing.assert_equal(found["epoch"].steps, [3])


def test_a_long_log_loses_no_row():
    Path("log").write_text("".join(f'{{"step": {n}, "loss": {2 * n}}}\n' for n in range(50_000)))
    np.testing.assert_equal(read_series(Path("log"))["loss"].values, 2 * np.arange(50_000))


@pytest.mark.parametrize("length", [101, 1000, 99_991])
def test_thinning_keeps_the_ends_and_the_extremes(length):
    values = np.random.default_rng(0).uniform(1, 2, length)
    odd = {length // 5: 50, length // 2: -3, length - 2: 7}
    values[list(odd)] = list(odd.values())
    kept = thinned(series(values), 100)
    assert len(kept) <= 100
    assert {1, length, *(at + 1 for at in odd)} <= set(kept.steps)
    assert (np.diff(kept.steps) > 0).all()
    np.testing.assert_equal(kept.values, values[kept.steps.astype(int) - 1])


def test_a_value_that_is_not_finite_is_kept_and_hides_no_extreme():
    values = np.ones(10_000)
    values[5000:5004] = 9, math.nan, math.inf, -9
    assert {5001, 5002, 5004} <= set(thinned(series(values), 20).steps)


def test_means_stand_in_the_middle_of_their_steps():
    trend = means(series([1, 3, 10, 20, 7, math.nan]), 2)
    assert (trend.steps.tolist(), trend.values.tolist()) == ([1.5, 3.5, 5], [2, 15, 7])
