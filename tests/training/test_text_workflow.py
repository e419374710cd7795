"""From a file of texts to a saved model, on a tiny DistilBERT and a tiny BERT."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fitrig.training import Experiment, create_model, find_checkpoint, list_layers, load_predictor
from tests.support.command_line import run_here
from tests.support.files import list_checkpoints, read_json, read_rows, saved_weights
from tests.support.processes import run_python
from tests.support.text_models import needs_keras_hub, reviews, write_model, write_reviews

pytestmark = [needs_keras_hub, pytest.mark.xdist_group("text")]

TEXTS = ["Good great film", "the awful plot was dull " * 4]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run from lists, of 6 steps an epoch. The folder of its first weights is gone."""
    folder, (texts, labels) = tmp_path_factory.mktemp("text"), reviews(120)
    experiment = Experiment(
        "text",
        run_dir=folder / "run",
        data={"texts": texts, "labels": labels, "shuffle_split": [0.75, 0.15]},
        model={"name": write_model(folder / "tiny"), "freeze": "embeddings"},
        optimizer={"learning_rate": 4e-3},
        callbacks={"checkpoint_every": 4, "log_every": "1ep"},
        validation={"metric": "loss"},
    )
    before = experiment.evaluate()
    history = experiment.train()
    shutil.rmtree(folder / "tiny")
    return experiment, before, history


@pytest.fixture
def run(trained):
    return shutil.copytree(trained[0].run_dir, "moved")


def test_training_improves_and_gives_a_history(trained):
    experiment, before, history = trained
    after, summary = experiment.evaluate(), read_json(experiment.run_dir / "summary.json")
    assert after["loss"] < 0.8 * before["loss"]
    assert after == pytest.approx(summary["best"]["metrics"], rel=1e-5)
    assert experiment.evaluate("test") == pytest.approx(summary["test"], rel=1e-5)
    assert history["loss"][1] < history["loss"][0]
    assert history["val_epoch"] == pytest.approx([4 / 6, 8 / 6, 2])
    assert history["samples_per_second"] == 2 * 90 / history["seconds"]
    assert [each["label"] for each in experiment.predict(TEXTS)] == ["praise", "blame"]


def test_frozen_embeddings_are_the_published_ones(trained):
    from safetensors.numpy import load_file

    published = load_file(write_model("tiny") / "model.safetensors")
    saved = saved_weights(find_checkpoint(trained[0].run_dir, "last")).values()
    kept = {
        name for name, old in published.items() if any(np.array_equal(old, new) for new in saved)
    }
    assert "distilbert.embeddings.word_embeddings.weight" in kept
    assert not any(
        np.array_equal(published["distilbert.transformer.layer.0.ffn.lin1.weight"].T, new)
        for new in saved
    )


@pytest.mark.transfer
def test_a_moved_run_resumes_exactly_within_an_epoch(run):
    expected = Path(run, "steps.jsonl").read_text(), saved_weights(find_checkpoint(run, "last"))
    for path in list_checkpoints(Path(run, "checkpoints"))[1:]:
        path.unlink()
    assert run_here("train", run, "--resume", "--steps_per_execution=3") == 0
    assert Path(run, "steps.jsonl").read_text() == expected[0]
    np.testing.assert_equal(saved_weights(find_checkpoint(run, "last")), expected[1])


@pytest.mark.transfer
def test_an_export_gives_identical_metrics_in_a_new_process(trained, run):
    shutil.move(Experiment(run).export(), "shipped")
    expected = [load_predictor(run).evaluate(*reviews(50, 1)), trained[0].predict(TEXTS)]
    shutil.rmtree(run)
    result = run_python(
        "import json; from fitrig.training import load_predictor as load\n"
        "p = load('shipped')\n"
        f"print(json.dumps([p.evaluate(*{reviews(50, 1)}), p.predict({TEXTS})]))"
    )
    assert json.loads(result.stdout or "null") == expected, result.stderr


@pytest.mark.transfer
@pytest.mark.parametrize("flags", [["--format=onnx"], ["--format=saved_model"], ["--int8"]])
def test_other_runtimes_take_any_length(trained, run, flags, capsys, monkeypatch):
    pytest.importorskip("nncf")
    assert run_here("export", run, *flags) == 0
    (folder,) = Path(run, "export").iterdir()
    Path("new.csv").write_text(f'id;Text\n1;"{TEXTS[0]}"\n')
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\na fine film\n")))
    assert run_here("predict", str(folder), "new.csv", TEXTS[1], "-", "-o", "out.jsonl") == 0
    rows = read_rows("out.jsonl")
    assert [row["input"] for row in rows] == [*TEXTS, "a fine film"]
    for row, expected in zip(rows, trained[0].predict([*TEXTS, "a fine film"]), strict=True):
        tolerance = 0.05 if "--int8" in flags else 1e-5
        assert row["probabilities"] == pytest.approx(expected["probabilities"], abs=tolerance)
    assert run_here("predict", str(folder), "nwe.csv") == 2
    assert "nwe.csv" in capsys.readouterr().err


@pytest.mark.transfer
def test_a_new_run_starts_from_a_checkpoint_and_improves(trained, run, capsys):
    write_model("tiny")
    write_reviews("r.csv")
    config = ["text", "--data.path=r.csv", "--data.shuffle_split=0.75,0.15", "--model.name=tiny"]
    config += [f"--initial_checkpoint={run}"]
    assert run_here("evaluate", *config) == 0
    start = json.loads(capsys.readouterr().out)
    assert start == {**trained[0].evaluate(), "samples": 18}

    flags = ["--model.freeze=backbone", "--optimizer.learning_rate=0.01", "--run_dir=b"]
    assert run_here("train", *config, *flags) == 0
    rows = read_rows("b/validation.jsonl")
    assert rows[-1]["metrics"]["loss"] < start["loss"]
    # It was validated on cached features, and this runs the whole model.
    assert run_here("evaluate", "b", "--checkpoint=last") == 0
    whole = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert whole["loss"] == pytest.approx(rows[-1]["metrics"]["loss"], rel=1e-5)


def test_the_heads(capsys):
    folder = str(write_model("bert", "bert"))
    model = create_model(folder, (None,), 3, extra_layers=[7, 5], freeze="backbone")
    hidden = [model.get_layer(f"head_dense_{n}") for n in (1, 2)]
    assert [(each.units, each.activation.__name__) for each in hidden] == [(7, "relu"), (5, "relu")]
    counts = list_layers(model)
    assert list(counts) == ["embeddings", "transformer", "pooled", "head", "total"]
    assert counts["total"].trainable == counts["head"].total == 17 * 7 + 8 * 5 + 6 * 3
    padded, bare = (model(np.array([ids])) for ids in ([2, 4, 3, 0, 0], [2, 4, 3]))
    np.testing.assert_allclose(padded, bare, atol=1e-6)
