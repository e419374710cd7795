import json
import math

import pytest

from fitrig.callbacks.storage.run_directory import RunDirectory
from fitrig.training.runs.formats import ABSENT, duration, figure
from tests.training.reporting.pages import ACCURACY, checkpoint, losses, page_of, write_run


def shapes(page, title):
    return page.charts[title]["layout"]["shapes"]


def test_the_headline_figures():
    rows = [checkpoint(1, 0.5), checkpoint(2, 0.925), checkpoint(3, 0.91)]
    run = write_run(
        "a",
        {"validation": {"metric": "loss", "target": 0.1}},  # The summary has the last word.
        metrics=[{"step": 30, "epoch": 3.0, "loss": 0.25}],
        validation=rows,
        judged_by=ACCURACY,
        best=rows[1],
        test={"loss": 0.3, "accuracy": 0.875},
        seconds=125,
        epoch_to_target=2.0,
        steps_to_target=20,
        time_to_target=8.25,
    )
    assert page_of(run).tiles == {
        "Best val_accuracy": ["92.50%", "epoch 2, step 20"],
        "Test accuracy": ["87.50%", "of the best checkpoint"],
        "Epochs to 90.00%": ["2", "20 steps · 8.2 s"],
        "Last loss": ["0.25", "the window's mean"],
        "Steps": ["30", "3 epochs"],
        "Training time": ["2 min 5 s", ""],
    }


def test_each_data_set_has_its_own_charts():
    other = [checkpoint(epoch, epoch / 10, dataset="noisy") for epoch in (1, 2)]
    rows, logged = (
        [checkpoint(1, 0.9), checkpoint(2, 0.5), *other],
        {"step": 5, "noisy/accuracy": 0},
    )
    summary = {"best": other[1], "judged_by": ACCURACY, "selection": {"dataset": "noisy"}}
    page = page_of(write_run("a", metrics=[logged], validation=rows, **summary))
    assert page.trace("val_accuracy", None) == ([10, 20], [0.9, 0.5])
    assert page.trace("noisy/accuracy", None) == ([5, 10, 20], [0, 0.1, 0.2])
    assert page.trace("val_accuracy", "best checkpoint") == ([20], [0.5])
    assert page.tiles["Best noisy/accuracy"][0] == "20.00%"
    assert page.source.count("<h3>noisy/accuracy") == page.source.count("Data set noisy") == 1


def test_validation_marks_the_target_and_the_best_and_keeps_a_mean_off_the_line():
    mean = checkpoint(2, 0.8, checkpoint="checkpoints/mean.h5", averaged=["1.h5", "2.h5"])
    broken = {"checkpoint": "checkpoints/3.h5", "step": 30, "epoch": 3, "error": "cut short"}
    rows = [checkpoint(2, 0.1), checkpoint(1, 0.5), mean, checkpoint(2, 0.7), broken]
    config = {"validation": {"metric": "accuracy", "target": 0.9}}
    page = page_of(write_run("a", config, validation=rows, best=mean))
    assert page.trace("val_accuracy", None) == ([1, 2], [0.5, 0.7])
    assert page.trace("val_accuracy", "mean of checkpoints") == ([2], [0.8])
    assert page.trace("val_accuracy", "best checkpoint") == ([2], [0.8])
    assert [shape["y0"] for shape in shapes(page, "val_accuracy")] == [0.9]
    assert page.tiles["Epochs to 90.00%"][0] == "not reached"
    remarks = [row[-1] for row in page.tables["Checkpoints"][1:]]
    assert remarks == ["", "", "best · mean of 2 checkpoints", "cut short"]


@pytest.mark.parametrize(
    ("unknown", "axis", "places"),
    [
        (["step"], "epoch", [3, 5]),
        (["epoch"], "step", [30, 50]),
        (["step", "epoch"], "checkpoint", [1, 2]),
    ],
)
def test_checkpoints_are_placed_by_what_is_known(unknown, axis, places):
    rows = [checkpoint(epoch, 0.5, **dict.fromkeys(unknown)) for epoch in (3, 5)]
    page = page_of(write_run("a", validation=rows))
    assert page.charts["val_accuracy"]["layout"]["xaxis"]["title"]["text"] == axis
    assert page.trace("val_accuracy", None)[0] == places


def test_a_fit_that_saved_nothing_still_shows_its_validation():
    rows = [{"step": 5 * n, "epoch": None, "val_loss": v} for n, v in enumerate([3, 1, 2], 1)]
    page = page_of(write_run("a", {"validation": "a user's own key"}, metrics=rows))
    assert page.trace("val_loss", None) == ([5, 10, 15], [3, 1, 2])
    assert page.tiles["Best val_loss"] == ["1", "step 10"]


def test_a_monitor_of_training_is_not_taken_for_its_validation_twin():
    row = checkpoint(1, 0.5, training={"accuracy": 0.75})
    page = page_of(write_run("a", validation=[row], best=row, judged_by=ACCURACY))
    assert page.tiles["Best accuracy"][0] == "75.00%"


def test_where_time_went():
    # 10 steps at 300 samples a second and 10 at 100: the second window is 3/4 of the time.
    first = {"step": 10, "throughput": 300, "input_wait_share": 0.0, "Compilation Time": 10}
    second = {"step": 20, "throughput": 100, "input_wait_share": 0.4}
    windows = [{**row, "loss": 1, "callback_time_share": 0.05} for row in (first, second)]
    rows = [checkpoint(epoch, 0.5, evaluation_seconds=15) for epoch in (1, 2)]
    page = page_of(write_run("a", metrics=windows, validation=rows, seconds=50))
    assert page.tiles["Throughput"][0] == "150"
    assert page.tables["Where time went"] == [
        ["training steps", "26.0 s", "32.5%"],
        ["waiting for input", "12.0 s", "15.0%"],
        ["callbacks", "2.0 s", "2.5%"],
        ["compilation", "10.0 s", "12.5%"],
        ["validation", "30.0 s", "37.5%"],
    ]


def test_where_time_went_in_a_run_that_recorded_it():
    spent = {"steps": 50, "input": 10, "validation": 5, "sweep": 2, "checkpoints": 4}
    spent |= {"restarts": 3, "rollbacks": 6}
    resumes = [{"step": 10, "time": "", "lost_steps": 5}]  # At 60 s for 20 steps, 15 s.
    rows = [checkpoint(1, 0.5, evaluation_seconds=7)]
    summary = write_run("a", validation=rows, time_spent=spent, resumes=resumes) / "summary.json"
    summary.write_text(json.dumps({**json.loads(summary.read_text()), "steps": 20}))
    assert [row[:2] for row in page_of("a").tables["Where time went"]] == [
        ["training steps", "50.0 s"],
        ["waiting for input", "10.0 s"],
        ["validation", "12.0 s"],
        ["checkpoints", "4.0 s"],
        ["lost to restarts", "18.0 s"],
        ["lost to rollbacks", "6.0 s"],
    ]
    assert "50% in steps that were kept" in page_of("a").source


@pytest.mark.parametrize("key", ["accuracy", "acc", "top_5_accuracy", "accuracy/cats"])
def test_an_accuracy_has_no_log_axis(key):
    windows = [{"step": step, key: value} for step, value in enumerate((0.1, 1, 99), 1)]
    chart = page_of(write_run("a", metrics=windows)).charts[key]
    assert chart["layout"]["yaxis"].get("type") != "log"


def test_resumes_are_drawn_and_listed():
    resumes = [{"step": 2, "time": "2030-01-02T03:04:05+00:00"}]
    page = page_of(write_run("a", steps=losses([3, 2, 1]), resumes=resumes))
    assert [(shape["name"], shape["x0"]) for shape in shapes(page, "Loss")] == [("resumed", 2)]
    assert page.tables["Resumes"][1:] == [["2", "2030-01-02 03:04:05 UTC"]]


def test_a_diverged_run_says_where():
    steps = losses([2, 1e30, math.inf, math.nan])
    page = page_of(write_run("a", steps=steps, status="diverged"))
    assert page.notices == ["This run diverged at step 3."]
    assert page.trace("Loss", None) == ([1, 2, 3, 4], [2, 1e30, None, None])
    assert [shape["x0"] for shape in shapes(page, "Loss")] == [3]
    assert page.tiles["Last loss"][0] == "NaN"


def test_a_running_run_is_live_only_while_it_is_locked():
    run = write_run("a", steps=losses([3, 2, 1]), status="running")
    with (run / "steps.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    directory = RunDirectory(run)
    directory.lock()
    try:
        (live,) = page_of(run).notices
    finally:
        directory.unlock()
    (dead,) = page_of(run).notices
    assert live == "This run is still going. The page shows it as it was at step 3."
    assert dead.startswith("This run was killed: its logs end at step 3")


def test_an_empty_run_with_a_broken_config_says_so():
    run = write_run("a", seconds=None, resumes=None, judged_by=None, stopped_early="no gain")
    (run / "config.yml").write_text("api_key: *hunter2")
    page = page_of(run)
    assert page.notices == ["Stopped early: no gain.", "Nothing has been logged."]
    assert not page.charts
    assert "config.yml is missing or cannot be read" in page.source
    assert "hunter2" not in page.source


def test_several_runs_show_what_differs_and_share_each_chart():
    shared = {"seed": 1, "clip": math.nan}
    for name, values, config in [
        ("x/run", [3, 2], {"optimizer": {"rate": 0.1}}),
        ("y/run", [5, 4], {"optimizer": {"rate": 0.1}, "layers": [8, 4]}),
        ("y/other", [], {"optimizer": {"rate": 0.2}}),
    ]:
        write_run(name, {**shared, **config, "run_dir": name}, steps=losses(values))
    page = page_of("x/run", "y/run", "y/other")
    assert page.tables["What differs between the configs"] == [
        ["key", "x/run", "y/run", "y/other"],
        ["layers", ABSENT, "[8, 4]", ABSENT],
        ["optimizer.rate", "0.1", "0.1", "0.2"],
    ]
    assert page.tables["What the configs share"] == [["seed", "1"], ["clip", "NaN"]]
    assert [trace["y"] for trace in page.charts["Loss"]["data"]] == [[3, 2], [5, 4]]
    assert [row[-2:] for row in page.tables["Results"]] == [
        ["last loss", "steps"],
        ["2", "2"],
        ["4", "2"],
        [ABSENT, "0"],
    ]


def test_rounding_carries_into_the_next_unit():
    assert [duration(s) for s in (0.034, 59.97, 3599.7, 7199)] == [
        "0.034 s",
        "1 min 0 s",
        "1 h 0 min",
        "2 h 0 min",
    ]
    assert [figure(n) for n in (999.97, 1234567, 0.000123456)] == [
        "1,000",
        "1,234,567",
        "0.0001235",
    ]


def test_incidents_are_marks_and_a_table():
    run = write_run("a", steps=losses([1, 1, 9, 1, 1]), batching={})
    (run / "incidents.jsonl").write_text(
        '{"step": 3, "key": "loss", "value": 9, "expected": 1, "action": "warn", "loss": 9}\n'
        '{"step": 5, "key": "<b>", "value": "NaN", "action": "skip", "batch": "incidents/5.npz"}\n'
        '{"step": 6, "key": "lo'
    )
    page = page_of(run)
    assert page.trace("Loss", "spike") == ([3], [9])
    assert [(each["x0"], each["name"]) for each in shapes(page, "Loss")] == [(5, "batch skipped")]
    assert page.tables["Incidents"][1:] == [
        ["3", "loss", "9", "1", "trained on", ABSENT],
        ["5", "<b>", "NaN", ABSENT, "batch skipped", "incidents/5.npz"],
    ]
