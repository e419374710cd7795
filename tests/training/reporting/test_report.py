"""Where a report goes, and what is refused."""

import os
from pathlib import Path

import pytest

from fitrig.callbacks.core.errors import BadInputError
from fitrig.training.reporting.page.report import write_report
from tests.support.files import snapshot
from tests.support.processes import run_python
from tests.training.reporting.pages import Page, losses, trial, write_run, write_sweep


def test_where_the_report_goes():
    write_run("a"), write_run("b"), write_sweep([])
    assert write_report(["a"]) == write_report(["a", "b/../a"]) == Path("a/report.html")
    assert write_report(["sweep"]) == Path("sweep/report.html")
    assert write_report(["a", Path("b")]) == Path("report.html")
    assert write_report(["a"], "new/folder/mine.html").is_file()


def test_a_run_gains_its_report_and_nothing_else():
    run = write_run("a", steps=losses([1, 2]), status="running")
    before = snapshot(run)
    (run / "report.html").symlink_to("steps.jsonl")
    with pytest.raises(ValueError, match="not written by fitrig"):
        write_report([run])
    report = write_report([run], run / "report.html")
    assert snapshot(run) == {**before, report: report.read_bytes()}


@pytest.mark.parametrize(
    ("sources", "output", "message"),
    [
        ([], None, "needs a run directory"),
        (["a", "typo"], None, "typo does not exist"),
        (["a/summary.json"], None, "summary.json is a file"),
        (["a/checkpoints"], None, "is not a run"),
        (["newer"], None, "Upgrade fitrig"),
        (["a", "sweep"], None, "sweep is a sweep"),
        (["a"], "a/steps.jsonl", "must end in .html"),
        (["a"], "newer/config.yml", "must end in .html"),
        (["a"], "a", "is a folder"),
        (["a"], "a/steps.jsonl/report.html", "Cannot write the report"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(sources, output, message):
    write_run("a", steps=losses([1])), write_run("newer", format_version=99), write_sweep([])
    Path("a/checkpoints").mkdir()
    before = snapshot(".")
    with pytest.raises(BadInputError, match=message):
        write_report(sources, output)
    assert snapshot(".") == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "Cannot read"),
        ("[]", "not a sweep"),
        ('{"format_version": 1, "trials": [3]}', "not a sweep"),
        ('{"format_version": 4}', "Upgrade fitrig"),
    ],
)
def test_a_bad_sweep_file_is_named(text, message):
    Path("sweep.json").write_text(text)
    with pytest.raises(BadInputError, match=message):
        write_report(["."])


def test_a_folder_whose_name_is_not_unicode_has_a_report():
    assert "<h1>caf\\udce9</h1>" in write_report([write_run(os.fsdecode(b"caf\xe9"))]).read_text()


def test_secrets_do_not_reach_the_report():
    for name in "ab":
        secret = f"hunter2{name}"
        config = {"api_key": secret, "db": {"password": secret}, "hosts": [{"token": secret}]}
        write_run(name, {**config, "pad_token": "[PAD]"})
    write_sweep(
        [
            trial(0, 0.5, {"hub.token": "hunter2a", "credentials.user": "hunter2b"}),
            trial(1, None, {"hub.token": "hunter2c"}, "failed", "Refused: 'hunter2c'"),
            trial(2, None, {}, "failed", "Cannot open db://me:hunter2d@host/data"),
        ]
    )
    for sources in (["a"], ["a", "b"], ["sweep"]):
        text = write_report(sources).read_text()
        assert "hunter2" not in text
        assert "(hidden)" in text
    assert ["pad_token", "[PAD]"] in Page("a/report.html").tables["Config"]


def test_a_million_steps_fit_in_10_mb_with_their_extremes():
    run, odd = write_run("long"), {123_457: 40.0, 876_543: 0.001}
    with (run / "steps.jsonl").open("w") as file:
        file.writelines(
            f'{{"step": {n}, "loss": {odd.get(n) or 1 + n * 37 % 101 / 128}, "lr": 0.1}}\n'
            for n in range(1, 1_000_001)
        )
    path = write_report([run])
    assert path.stat().st_size < 10_000_000
    page = Page(path)
    line = page.charts["Loss"]["data"][0]
    assert odd.items() <= dict(zip(line["x"], line["y"], strict=True)).items()
    assert (line["x"][0], line["x"][-1]) == (1, 1_000_000)
    assert page.trace("Loss", "spike") == ([123_457], [40])


def test_a_report_loads_no_tensorflow():
    write_run("a", steps=losses([1, 2]))
    result = run_python(
        "import sys\n"
        "from fitrig.training.reporting.page.report import write_report\n"
        "write_report(['a'])\n"
        "print({'tensorflow', 'keras', 'wandb', 'plotly.graph_objs'} & set(sys.modules))"
    )
    assert result.stdout == "set()\n", result.stderr
