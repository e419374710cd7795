"""The manual's Python runs. Each page's blocks run in order, on tiny data.

Other tests run the blocks of architecture.md and extending.md. Those of workers.md need a launcher,
and the examples and the tests of workers do the same under one.
"""

import glob
import re
from pathlib import Path

import keras
import pytest

import fitrig.callbacks
import fitrig.training
from tests.support.command_line import run_here
from tests.support.datasets import write_images
from tests.support.files import read_json, read_rows
from tests.support.models import blobs, learning_model
from tests.support.text_models import write_model, write_reviews
from tests.test_docs import blocks, commands

pytestmark = pytest.mark.slow
X, Y = blobs(64)


def run_page(page, replacing=(), only=slice(None), **given):
    """Returns the names that the page has defined. `given` are those that it takes for granted."""
    names = {"keras": keras, "glob": glob, "fitrig": fitrig, "model": learning_model()}
    names.update(x=X, y=Y, held_out=(X, Y), build_and_compile=learning_model)
    names.update({name: getattr(fitrig.callbacks, name) for name in fitrig.callbacks.__all__})
    names.update({**given, "data": dataset()})
    for block in blocks(f"docs/{page}", "python")[only]:
        for old, new in dict(replacing).items():
            block = block.replace(old, new)
        exec(block, names)
    return names


def run_commands(page, *more):
    for words in commands(f"docs/{page}"):
        assert run_here(*words, *more * (words[0] == "train")) == 0, words


def dataset():
    return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((X, Y)).batch(32)


def statuses():
    return [read_json(path)["status"] for path in sorted(Path("runs").glob("*/summary.json"))]


def test_getting_started(capsys):
    run_page("getting-started.md")
    (shown,) = blocks("docs/getting-started.md", "text")
    printed = capsys.readouterr().out
    assert re.findall(r"^step +\d+  epoch +\S+  \w+", printed, re.M) == re.findall(
        r"^step +\d+  epoch +\S+  \w+", shown, re.M
    )
    run_commands("getting-started.md")
    assert Path("runs/sphere/report.html").exists()


@pytest.mark.parametrize("page", ["callbacks.md", "migrating.md", "wandb.md"])
def test_a_page_with_one_fit(page):
    run_page(page)
    assert statuses() == ["finished"]


def test_checkpoints():
    folds = [(slice(32), slice(32, None)), (slice(32, None), slice(32))]
    run_page("checkpoints.md", only=slice(2), build_model=learning_model, folds=folds)
    run_page("checkpoints.md", {"runs/mine": "runs/other"}, slice(2, None))
    assert statuses() == ["finished"] * 5


def test_every_step():
    run_page("every-step.md", y=Y[:, None].astype("float32"))
    (metrics,) = Path("runs").glob("*/metrics.jsonl")
    assert "output/largest" in read_rows(metrics)[0]


def test_validation():
    run_page("validation.md", {"settings = {": 'settings = {"run_dir": "runs/mine", '}, slice(1))
    names = run_page("validation.md", only=slice(1, None), x_test=X[:9], y_test=Y[:9])
    assert names["results"].best_path.name == Path(names["paths"][0]).name
    summary = read_json("runs/mine/summary.json")
    assert (summary["judged_by"]["target"], list(summary["test"])) == (0.9, ["accuracy", "loss"])


def test_the_commands_that_resume_and_validate():
    Path("mine.yml").write_text("epochs: 5\nmodel: {name: mlp}\n")
    run_commands("checkpoints.md")
    assert read_json("runs/mine/summary.json")["steps"] == 20 * 41
    run_commands("validation.md")


def test_spikes(capsys):
    x, y = blobs(32 * 410)
    y[32 * 400 : 32 * 401] = (y[32 * 400 : 32 * 401] + 1) % 3
    run_page("spikes.md", {"epochs=3": "shuffle=False, verbose=0"}, x=x, y=y)
    assert "The batch skipped at step 401" in capsys.readouterr().out


def test_buckets_and_mlflow():
    url = f"file://{Path.cwd()}/bucket"
    assert len(run_page("buckets.md", {"s3://my-bucket": url})["results"].rows) == 1
    names = run_page("mlflow.md", {"http://localhost:5000": "sqlite:///mlflow.db"})
    assert names["callbacks"][-1].dashboards.names == ["mlflow"]


def test_many_runs():
    trunk = fitrig.callbacks.CallbackFactory.from_hyperparams({"run_dir": "runs/trunk"})
    model, arguments = learning_model(), {"validation_data": (X, Y), "verbose": 0}
    model.fit(X, Y, callbacks=trunk, **arguments)
    names = run_page(
        "many-runs.md", {"@4000": "@last", "epochs=12": "epochs=2, validation_data=(x, y)"}
    )
    assert names["run"].summary["parent"]["run"] == "runs/trunk"
    assert names["best"].count_params() == model.count_params()


def test_models():
    edited = run_page("models.md", {"=splits": "=splits, pipeline_devices=['CPU:0'] * 2"})["edited"]
    assert sum(isinstance(layer, keras.layers.Dropout) for layer in edited.layers) == 1


def test_compression():
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    run_page("compression.md", x_train=X, y_train=Y, loss=loss, others=[])
    assert Path("exported/model.onnx").exists()


def test_the_command_line_and_export():
    run_commands("command-line.md")
    write_images("photos")
    flags = ["--data.name=images", "--data.path=photos", "--epochs=1", "--run_dir=runs/mine"]
    assert run_here("train", *flags) == 0
    run_commands("export.md")
    run_page("export.md", {"photos/cat.jpg": "photos/red/0.png"})
    assert {each.name for each in Path("runs/mine/export").iterdir()} == {"onnx", "openvino_int8"}


@pytest.mark.transfer
def test_transfer_learning():
    write_reviews("reviews.csv", 20)
    run_commands("transfer-learning.md", f"--model.name={write_model('tiny').absolute()}")
    assert statuses() == ["finished"]
