"""The report's heat maps of layers."""

import json

import pytest

from fitrig.training.reporting.page.report import write_report
from tests.support.browser import CHROMIUM, chromium
from tests.support.files import read_json
from tests.training.reporting.pages import Page, losses, write_run

NAME = "<b>%{y}"


def run_with_layers(steps):
    run = write_run("run", steps=losses([1, 2]))
    norms = {NAME: (0, 2, 0.02), "head": (100, 1, "NaN")}
    keys = ("grad_norm", "weight_norm", "update_norm")
    rows = (
        {"step": s, "layer": k, **dict(zip(keys, v, strict=True))}
        for s in steps
        for k, v in norms.items()
    )
    (run / "layers.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows) + '{"st')
    finding = {"step": 30, "text": f"no gradient reaches {NAME}."}
    summary = {**read_json(run / "summary.json"), "layer_findings": [finding]}
    (run / "summary.json").write_text(json.dumps(summary))
    return run


def test_a_long_run_is_thinned_evenly_and_keeps_its_last_step():
    charts = Page(write_report([run_with_layers(range(1, 1001))])).charts
    (gradients,), (updates,) = (
        charts[e]["data"] for e in ("Gradient norm", "Update over weight norm")
    )
    assert gradients["x"] == [*range(1, 1000, 4), 1000]
    assert [[row[0] for row in each["z"]] for each in (gradients, updates)] == [[-8, 2], [-2, None]]


@pytest.mark.slow
@pytest.mark.skipif(CHROMIUM is None, reason="chromium is not installed")
def test_the_maps_are_drawn_and_a_layers_name_stays_text():
    with chromium() as browser:
        browser.open(write_report([run_with_layers([10, 20, 30])]))
        assert (browser.errors, len(browser.texts(".hm"))) == ([], 3)
        assert browser.texts(".ytick").count(NAME) == 3
        assert f"By step 30, no gradient reaches {NAME}." in browser.texts(".notice")
