import math

import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.training.reporting.page.report import write_report
from tests.support.browser import CHROMIUM, chromium
from tests.support.command_line import run_here
from tests.support.files import read_json, read_rows
from tests.training.reporting.pages import (
    ACCURACY,
    Page,
    checkpoint,
    losses,
    trial,
    write_run,
    write_sweep,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM is None, reason="chromium is not installed"),
]

NAME = "<b>%{y}&amp;<!--<script>"  # It must do for a folder, so it has no slash.
TEXT = "</script><img src=x> \"'$a$"

HOVER_OVER_EVERY_TRACE = """[...document.querySelectorAll(".plot")].flatMap((plot) =>
  plot.data.map((trace, curveNumber) => {
    Plotly.Fx.unhover(plot);
    Plotly.Fx.hover(plot, [{ curveNumber, pointNumber: 0 }], trace.yaxis ? "xy2" : "xy");
    return plot.querySelector(".hovertext")?.textContent ?? "";
  }))"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def show(browser, *sources, **size):
    """Opens a report, and checks that it drew every trace with no error and no request."""
    path = write_report(sources)
    browser.open(path, **size)
    page = Page(path)
    assert browser.errors == []
    assert browser.requests == [path.absolute().as_uri()]
    assert browser.evaluate("document.body.dataset.drawn") == str(len(page.charts))
    traces = sum(len(chart["data"]) for chart in page.charts.values())
    assert len(browser.texts(".scatterlayer .trace")) == traces
    return page


@pytest.mark.slow
def test_a_real_run_of_the_harness(browser, tiny_config):
    assert run_here("train", tiny_config, "--run_dir=run") == 0
    page = show(browser, "run")
    steps, summary = read_rows("run/steps.jsonl"), read_json("run/summary.json")
    assert page.trace("Loss", None) == (
        list(range(1, 16)),
        pytest.approx([row["loss"] for row in steps]),
    )
    assert page.trace("val_accuracy", None)[0] == [1, 2, 3]
    assert page.tiles["Test accuracy"][0] == f"{summary['test']['accuracy']:.2%}"
    assert {"Learning rate", "Throughput", "Memory"} <= set(page.charts)
    assert "compilation" in (row[0] for row in page.tables["Where time went"])
    assert "target 60.00%" in browser.texts(".legendtext")
    assert browser.evaluate("document.querySelector('.js-line').getBBox().width") > 500


def test_a_real_fit(browser):
    from tests.support import models
    from tests.support.media import HOSTILE, LogsMedia

    callbacks = CallbackFactory.from_hyperparams({"run_dir": "run", "checkpoint_every": "2ep"})
    validation = {"validation_data": models.losses([7]), "epochs": 3}
    models.fit(models.constant_model(), [1, 4], [LogsMedia(), *callbacks], **validation)
    page = show(browser, "run")
    assert browser.evaluate("[...document.images].map((image) => image.naturalWidth)") == [4] * 3
    assert browser.texts("figcaption") == [f"step {step}: {HOSTILE}" for step in (2, 4, 6)]
    assert HOSTILE in browser.texts("td")
    assert page.trace("weights", "step 6") == ([0, 0.5, 1], [1, 2, 0])
    assert page.trace("Loss", None)[1] == [1, 4] * 3
    assert page.trace("val_loss", None) == ([1, 2, 3], [7, 7, 7])
    assert page.tiles["Last loss"][0] == "2.5"


@pytest.mark.slow
def test_text_stays_text_for_runs(browser):
    for name in (NAME, "plain"):
        write_run(
            name,
            {TEXT: name},
            metrics=[{"step": 1, "loss": 1, NAME: 2}],
            validation=[checkpoint(1, 0, metrics={TEXT: 1}, checkpoint=NAME, error=TEXT)],
            stopped_early=TEXT,
            status=TEXT,
        )
    show(browser, NAME)
    assert browser.texts("h1") == [NAME]
    assert browser.texts(".notice") == [f"Stopped early: {TEXT}."]
    assert {NAME, TEXT} <= set(browser.texts("td"))
    assert browser.texts("main img, main b") == []
    show(browser, NAME, "plain")
    assert browser.texts("nav button") == [NAME, "plain"]
    labels = browser.evaluate(HOVER_OVER_EVERY_TRACE)
    assert {f"{NAME}step 1{NAME} 2", f"{NAME}epoch 1, step 10val_{TEXT} 1"} <= set(labels)


def test_text_stays_text_for_a_sweep(browser):
    trials = [
        trial(0, 0.5, {NAME: "<i>%{x}</i>"}),
        trial(1, None, {NAME: "2024-01"}, "failed", TEXT),
    ]
    write_run("trial_0", steps=losses([2, 1]), validation=[checkpoint(1, 0.5)])
    show(browser, write_sweep(trials, TEXT, name=TEXT))
    assert browser.texts("h1") == [TEXT]
    assert {"<i>%{x}</i>", "2024-01"} <= set(browser.texts(".xtick"))
    labels = browser.evaluate(HOVER_OVER_EVERY_TRACE)
    assert f"trial 0, finished{NAME}: <i>%{{x}}</i>{TEXT} 0.5" in labels
    assert browser.texts("main img, main b") == []


def test_the_buttons_hide_a_run_and_switch_the_scale(browser):
    write_run("a", steps=losses([100, 1])), write_run("b", steps=losses([3, 2]))
    show(browser, "a", "b")
    scale = "document.querySelector('.plot').layout.yaxis.type"
    assert browser.evaluate(scale) == "log"
    browser.evaluate("document.querySelector('button.scale').click()")
    assert browser.evaluate(scale) == "linear"
    browser.evaluate("document.querySelector('nav button').click()")
    assert len(browser.texts(".scatterlayer .trace")) == 2  # The loss and the rate of one run.
    assert browser.errors == []


def test_a_diverged_run_fits_a_narrow_window(browser):
    run = write_run(
        "long" * 30,
        {"key" * 50: "value" * 50},
        steps=losses([1] * 60 + [3e38, math.inf, math.nan]),
        validation=[checkpoint(1, math.nan)],
        status="diverged",
        judged_by=ACCURACY,
    )
    show(browser, run, width=380)
    assert "not finite at step 62" in browser.texts(".legendtext")
    assert browser.evaluate("document.documentElement.scrollWidth") <= 380


def test_the_page_may_load_nothing_and_offers_no_upload(browser):
    show(browser, write_run("a", steps=losses([2, 1])))
    buttons = "[...document.querySelector('.modebar').querySelectorAll('[data-title]')]"
    titles = browser.evaluate(f"{buttons}.map((button) => button.dataset.title.split(' ')[0])")
    assert titles == ["Zoom", "Pan", "Reset", "Download"]
    picture = browser.evaluate("Plotly.toImage(document.querySelector('.plot'))")
    assert picture.startswith("data:image/png")
    browser.screenshot("beside.png")
    refused_by = browser.evaluate(
        """new Promise((resolve) => {
          document.onsecuritypolicyviolation = (event) => resolve(event.effectiveDirective);
          Object.assign(new Image(), { onload: () => resolve("nothing"), src: "../beside.png" });
        })"""
    )
    assert refused_by == "img-src"
