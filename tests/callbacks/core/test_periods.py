import pytest

from fitrig.callbacks.core.periods import Period, Trigger
from fitrig.callbacks.core.progress import Progress


def fired_at(period, executions, phase=0, epoch_length=None):
    progress = Progress()
    progress.fix_epoch_length(epoch_length or 1000)
    trigger = Trigger(Period.parse(period), phase)
    trigger.start(progress)
    steps = []
    for size in executions:
        progress.advance(size, 0.0)
        if trigger.reached(progress):
            steps.append(progress.step)
    return steps


@pytest.mark.parametrize(
    ("text", "amount", "unit"),
    [
        (100, 100, "steps"),
        (100.0, 100, "steps"),
        ("1_000", 1000, "steps"),
        ("0.5ep", 0.5, "epochs"),
        (" 1/4 EP", 0.25, "epochs"),
        ("30s", 30, "seconds"),
        ("10min", 600, "seconds"),
        (None, 0, "steps"),
    ],
)
def test_parse(text, amount, unit):
    assert Period.parse(text) == Period(amount, unit)


@pytest.mark.parametrize("bad", [-1, "often", "1/0ep", "0,5ep", True, float("nan"), [1], "1e999"])
def test_a_bad_period_is_named(bad):
    with pytest.raises(ValueError, match="log_every must be"):
        Period.parse(bad, "log_every")


@pytest.mark.parametrize(
    ("period", "phase", "size", "expected"),
    [
        (6, 0, 4, [8, 12, 20, 24]),
        (4, 10, 2, [10, 14, 18, 22]),
        (10, 3, 1, [3, 13, 23]),
        (2.5, 0, 1, [3, 5, 8, 10, 13, 15, 18, 20, 23]),
        (0.1 * 60, 0, 1, [6, 12, 18, 24]),
        (0, 5, 1, []),
    ],
)
def test_steps_fired(period, phase, size, expected):
    assert fired_at(period, [size] * (24 // size), phase) == expected


def test_a_fraction_of_an_epoch_does_not_drift():
    expected = [-(-7 * k // 3) for k in range(1, 3001)]
    assert fired_at("1/3ep", [1] * 7000, epoch_length=7) == expected


def test_seconds_follow_the_clock_without_drifting():
    now = [0]
    progress, trigger, fired = Progress(), Trigger(Period.parse("10s"), clock=lambda: now[0]), []
    trigger.start(progress)
    for now[0] in (4, 11, 19, 20, 55, 59, 60):
        progress.advance(1, 0.0)
        if trigger.reached(progress):
            fired.append(now[0])
    assert fired == [11, 20, 55, 60]
