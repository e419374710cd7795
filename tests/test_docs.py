"""The manual's examples run, its links lead somewhere, and its reference is the schema's."""

import re
import shlex
from pathlib import Path

import pytest

from docs import make_api_reference, make_config_reference
from fitrig.callbacks import Callback, CallbackFactory, Sink
from fitrig.training.config.loading import load_config
from fitrig.training.data import splits
from fitrig.training.data.sources import catalog
from fitrig.training.fields.sections import Count
from fitrig.training.models.architectures.catalog import MODELS
from fitrig.training.models.architectures.config import ModelConfig
from tests.support.command_line import run_here
from tests.support.datasets import write_images
from tests.support.files import read_json, read_rows
from tests.support.models import constant_model, fit
from tests.support.processes import ROOT
from tests.support.text_models import write_model, write_reviews

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def commands(page):
    """Returns the arguments of each `fitrig` command that a page shows."""
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fitrig ")]


def run_the_readmes_script():
    (script,) = blocks("README.md", "python")
    exec(script, {})


def test_the_readmes_script_prints_what_it_shows_and_then_resumes(capsys):
    def without_numbers(text):
        return re.sub(r" +[\d.,]+(e-\d+)?", " N", text)

    run_the_readmes_script()
    assert without_numbers(capsys.readouterr().out) == without_numbers(*blocks("README.md", "text"))
    run_the_readmes_script()
    assert [row["step"] for row in read_rows("runs/first/steps.jsonl")] == list(range(1, 1001))


@pytest.mark.transfer
def test_the_readmes_commands(capsys):
    run_the_readmes_script()
    write_images("pets")
    write_reviews("reviews.csv", 20)
    for words in commands("README.md"):
        smaller = [f"--model.name={write_model('tiny').absolute()}"] if "text" in words else []
        assert run_here(*words, *smaller) == 0, words
    assert '{"input": "pets/red/0.png", "label": "red"' in capsys.readouterr().out
    statuses = [read_json(path)["status"] for path in Path("runs").glob("*/summary.json")]
    assert statuses == ["finished"] * 5


def test_what_the_architecture_says_to_add(monkeypatch, capsys):
    names = {"Callback": Callback, "Sink": Sink, "ModelConfig": ModelConfig, "Count": Count}
    names.update(vars(splits), DataConfig=catalog.DataConfig)
    exec("\n".join(blocks("docs/architecture.md", "python")), names)
    callbacks = CallbackFactory.get_callbacks(0, 1, None, 3)
    fit(
        constant_model(),
        [1] * 3,
        [*callbacks, names["StepsLeftCallback"](), names["PrintCallback"](2)],
    )
    assert re.findall(r"'steps_left': (\d)", capsys.readouterr().out) == ["1", "0"]
    monkeypatch.setitem(MODELS, "linear", names["Linear"])
    monkeypatch.setitem(catalog.SOURCES, "signs", names["Signs"])
    flags = ["--model={name: linear, bias: no}", "--data={name: signs, samples: 50}"]
    assert run_here("train", *flags, "--epochs=1") == 0
    assert "linear (2 parameters) on signs (41 samples)" in capsys.readouterr().out


def test_each_config_in_the_manual_is_accepted():
    texts = [text for page in PAGES for text in blocks(page, "yaml") if "parameters:" not in text]
    assert len(texts) >= 5
    for text in texts:
        Path("mine.yml").write_text(text)
        load_config("mine.yml")


def test_the_config_reference_is_up_to_date_and_explains_each_key():
    assert make_config_reference.PAGE.read_text() == make_config_reference.page(), "Run make docs."
    tables = make_config_reference.tables()
    assert [key.name for _, _, keys in tables for key in keys if not key.meaning] == []


def test_the_api_reference_is_up_to_date():
    assert make_api_reference.PAGE.read_text() == make_api_reference.page(), "Run make docs."


def test_links_lead_somewhere_and_the_readme_lists_each_page():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), (page.name, file)
            assert not anchor or anchor in anchors(target), (page.name, file, anchor)
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES if f"{page.name})" not in readme] == ["README.md"]
