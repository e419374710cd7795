import math

import numpy as np
import pytest

from fitrig.callbacks.spikes.rule import Baseline, Rule, limit_for

RULE = Rule(factor=8, window=100)
STEPS = np.arange(20_000)


def noise(seed=0):
    return np.random.RandomState(seed).normal(size=len(STEPS))


def spikes(values, samples=None, rule=RULE):
    return [e.at for e in Baseline(rule).judge(list(values), samples or [32] * len(values))]


def test_the_limit_is_so_many_spreads_above_the_median():
    negative = [-1.0] * 80 + [-0.5] * 20
    assert limit_for(negative, 0, RULE) == (-1, 8 * 0.5, 0)
    assert limit_for(negative[::5], 0, RULE).rise == 8 * 0.5 * 32 / 20
    assert limit_for([2.0] * 80 + [2.2] * 20, 0, RULE).rise == pytest.approx(2 * 1.1**8 - 2)
    assert limit_for([2.0] * 100, 0, RULE).rise == 0.5
    # Near zero the ratio would allow anything. The loss that the run began with is the limit.
    assert limit_for([0.001] * 80 + [0.01] * 20, 2.3, RULE) == (0.001, 2.299, 2.3)


@pytest.mark.parametrize(
    "values",
    [
        5 + noise(),
        noise() - 3,
        10 * np.exp(-STEPS / 30) + 0.3 + 0.05 * noise(),
        1 + STEPS / 200 + 0.05 * noise(),
        2.3 * np.exp(-STEPS / 100) + 0.002 * np.exp(1.5 * noise()),
        np.where(STEPS < 50, 1, 0.05 * (noise() > 3)),
        3 - STEPS % 60 / 30 + 0.01 * noise(),
        np.where(STEPS % 500, 1, 1.01),
        [1, 100, 1, 1, 1, 50] + [1] * 100,
    ],
    ids=[
        "noise",
        "negative",
        "falling",
        "rising",
        "heavy_tail",
        "zero",
        "sawtooth",
        "flat",
        "warm_up",
    ],
)
def test_these_have_no_spike(values):
    assert spikes(values) == []


def test_spikes_are_found_and_do_not_hide_the_next():
    values = 1 + 0.05 * noise()[:300]
    values[[3, 120, 125, 126, 290]] = math.nan, 1000, 3, math.inf, 2.5
    assert spikes(values) == [3, 120, 125, 126, 290]
    assert spikes(values, rule=RULE._replace(factor=100)) == [3, 120, 126]


def test_a_short_batch_may_be_noisier():
    values = [1.0] * 50 + [1.9, 1.9, 2.1]  # Whole batches may rise by 0.25, and these 4 times so.
    assert spikes(values, [32] * 50 + [2, 32, 2]) == [51, 52]


def test_a_new_level_becomes_the_baseline():
    found = spikes([1.0] * 100 + [5.0] * 200 + [50.0])
    assert found == [*range(100, 120), 300]


def test_neither_grouping_nor_a_resume_changes_anything():
    values = np.exp(noise(1)[:500] ** 3).tolist()
    values[7] = None
    found, baseline = [], Baseline(RULE)
    for start in range(0, 500, 13):
        state, baseline = baseline.get_state(), Baseline(RULE)
        baseline.set_state(state)
        part = values[start : start + 13]
        found += [start + each.at for each in baseline.judge(part, [32] * len(part))]
    assert found == spikes(values) != []
