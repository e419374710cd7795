import pytest

from fitrig.training.reporting.page.report import write_report
from fitrig.training.runs.formats import ABSENT
from tests.training.reporting.pages import Page, losses, page_of, trial, write_run, write_sweep


def test_the_leaderboard_and_the_best_leave_out_a_diverged_value():
    trials = [
        trial(3, 0.99, {"rate": 4.0, "seed": 0}, "diverged"),
        trial(1, 0.9, {"rate": 0.0123456789, "seed": 0}),
        trial(0, 0.5, {"rate": 1.0, "seed": 0}, "stopped"),
        trial(2, None, {"rate": 2.0, "seed": 0}, "failed", "no memory"),
    ]
    page = page_of(write_sweep(trials))
    assert page.tiles["Best val_accuracy"] == ["90.00%", "trial 1"]
    assert page.tables["Leaderboard"] == [
        ["rank", "trial", "val_accuracy", "state", "rate", "error"],
        [ABSENT, "3", "99.00%", "diverged", "4", ""],
        ["1", "1", "90.00%", "finished", "0.01235", ""],
        ["2", "0", "50.00%", "stopped", "1", ""],
        [ABSENT, "2", ABSENT, "failed", "2", "no memory"],
    ]
    assert page.tables["Best parameters"] == [["rate", "0.0123456789"], ["seed", "0"]]
    assert page.trace("rate", "best") == ([0.0123456789], [0.9])
    assert page.trace("rate", "diverged or failed")[0] == [4, 2]
    assert "seed" not in page.charts


def test_the_best_so_far_follows_the_goal():
    trials = [trial(number, value, {}) for number, value in [(3, 1), (1, 2), (0, 4), (2, 5)]]
    page = page_of(write_sweep(trials, "val_loss", "minimize"))
    assert page.trace("val_loss by trial", "best so far") == ([0, 1, 2, 3], [4, 2, 2, 1])


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([1e-4, 1e-3, 1e-2], "log"),
        ([16, 32, 64, 128], "log"),
        ([0.01, 0.2, 0.3, 0.5], "linear"),
        ([0, 1e-4, 1e-2], "linear"),
        ([1, 2, 3], "linear"),
    ],
)
def test_a_parameter_gets_the_axis_on_which_it_spreads_out(values, scale):
    page = page_of(write_sweep([trial(n, 0.5, {"p": value}) for n, value in enumerate(values)]))
    assert page.charts["p"]["layout"]["xaxis"]["type"] == scale
    assert page.trace("p", "finished")[0] == values


def test_other_values_are_categories():
    values = [[128], None, [16], True, "adam", [16]]
    page = page_of(write_sweep([trial(n, 0.5, {"p": value}) for n, value in enumerate(values)]))
    labels = page.charts["p"]["layout"]["xaxis"]["ticktext"]
    assert labels == ["adam", "null", "true", "[16]", "[128]"]
    assert [round(x) for x in page.trace("p", "finished")[0]] == [4, 1, 3, 2, 0, 3]


def test_curves_are_of_the_five_best_trials_that_are_here():
    for number in range(1, 8):
        write_run(f"trial_{number}", steps=losses([number]))
    write_report(["trial_2"])
    sweep = write_sweep([trial(n, 1 - n / 1000, {"rate": n}) for n in range(300)])
    page = page_of(sweep)
    assert [trace["y"] for trace in page.charts["Loss"]["data"]] == [[1], [2], [3], [4], [5]]
    assert len(page.tables["Leaderboard"]) == 1 + 300
    assert page.links == ["../trial_2/report.html"]
    assert Page(write_report([sweep], "here.html")).links == ["trial_2/report.html"]


@pytest.mark.parametrize("count", [0, 2])
def test_a_sweep_with_no_result_says_so(count):
    page = page_of(write_sweep([trial(n, None, {"p": n}, "running") for n in range(count)]))
    assert page.notices == ["No trial has a value of val_accuracy."]
    assert not page.charts
