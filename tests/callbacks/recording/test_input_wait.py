"""Timing a sample of executions for their wait for input."""

import pytest

from fitrig.callbacks.recording.input_wait import WaitSampler


def run(sampler, executions):
    """Take (busy, waiting) seconds of single steps. Return how many were timed, and the share."""
    timed = reported = total = 0
    for busy, waiting in executions:
        total += busy + waiting
        if sampler.wants_timing:
            sampler.add_timed(busy + waiting, 1, waiting)
            timed, reported = timed + 1, reported + waiting
        else:
            reported += sampler.add_untimed(busy + waiting)
    return timed, reported / total


def rested(execution=(0.001, 0.0)):
    sampler = WaitSampler()
    run(sampler, [execution] * 1000)
    return sampler


def test_quick_executions_are_sampled_whatever_their_share():
    execution = (0.00075, 0.00025)
    assert run(rested(execution), [execution] * 3100) == (100, pytest.approx(0.25))


def test_steps_that_timing_would_slow_by_some_percent_are_sampled():
    assert run(rested((0.01, 0.0)), [(0.01, 0.0)] * 3100)[0] == 100


def test_a_short_run_and_slow_steps_are_always_timed():
    assert run(WaitSampler(), [(0.001, 0.0)] * 200)[0] == 200
    assert run(WaitSampler(), [(0.03, 0.0)] * 2000)[0] == 2000


def test_a_pipeline_that_turns_slow_is_timed_again_within_two_executions():
    assert run(rested(), [(0.001, 0.099)] * 100)[0] >= 98


def test_short_regular_stalls_keep_their_share_under_sampling():
    cycle = [(0.001, 0.0)] * 19 + [(0.001, 0.02)]
    timed, share = run(rested(), cycle * 3100)
    assert timed == 2000
    assert share == pytest.approx(0.5, abs=0.05)
