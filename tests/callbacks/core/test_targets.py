import itertools
import math

import numpy as np
import pytest

from fitrig.callbacks.core.targets import Target, best_first


def test_results_do_not_depend_on_order():
    for results in itertools.permutations([(0, 0.1), (1, 0.86), (2, 0.88), (4, 0.95), (5, 0.9)]):
        assert Target(0.9).first_reached(results) == 4
        assert Target(0.9).score(results) == pytest.approx(math.exp(-0.5) / 2)


def test_lower_is_better():
    target = Target(0.5, "min", tolerance=0.1)
    assert target.first_reached([(1, 0.7), (2, 0.5), (3, 0.1)]) == 2
    assert target.score([(1, 0.7)]) == pytest.approx(math.exp(-2))


def test_a_float32_metric_that_equals_the_target_reaches_it():
    assert Target(0.9).first_reached([(1, float(np.float32(0.9)))]) == 1
    assert Target(0.9).first_reached([(1, 0.89999)]) is None


def test_a_diverged_value_scores_nothing():
    assert Target(0.9).score([(1, math.nan), (2, -1e300)]) == 0
    assert Target(0.9).first_reached([(1, math.nan)]) is None


def test_a_tie_goes_to_the_earlier_and_nan_never_wins():
    assert best_first([math.nan, 2.0, 3.0, 3.0], "max") == [2, 3, 1]
    assert best_first([math.nan, 2.0, 2.0], "min") == [1, 2]
