"""Sources that are read as they are needed, through tf.data and through DALI."""

import io
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from fitrig.callbacks.core.errors import BadInputError
from fitrig.training.data.batches import Shard, TrainingBatches, evaluation_batches
from fitrig.training.data.sources.catalog import data_section
from tests.support.command_line import run_here
from tests.support.files import read_json

EXTERNAL = """
import numpy as np

class Items:
    classes = ["dark", "light"]
    def __len__(self):
        return 20
    def __getitem__(self, n):
        return np.full((6, 6, 3), 10 * n, np.uint8), n // 10

def items():
    return Items()

def floats(width):
    rows = [([0.5 * n] * width, "ab"[n % 2]) for n in range(9)]
    return {"train": rows, "test": rows}

def arrays():
    return (np.ones((10, 2)), np.arange(10) % 2), (np.ones((3, 2)), [0, 1, 1])

def ragged():
    return [([1.0] * (1 + (n > 0)), n % 2) for n in range(20)]

def wrong():
    return 3
"""
SOURCES = {
    "images": {"name": "images", "path": "images"},
    "tfrecords": {"name": "tfrecords", "path": "part-*.tfrecord"},
    "external": {"name": "own:items"},
    "synthetic": {"name": "synthetic", "samples": 20, "classes": 2, "shape": [6, 6, 3]},
}


def png(level):
    file = io.BytesIO()
    Image.new("RGB", (6, 6), (level,) * 3).save(file, "png")
    return file.getvalue()


@pytest.fixture(autouse=True)
def _files(monkeypatch):
    """Image n is all 10 n, and the first ten are one class."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "own", raising=False)
    Path("own.py").write_text(EXTERNAL)
    for label, name in enumerate(("dark", "light")):
        Path("images", name).mkdir(parents=True)
        with tf.io.TFRecordWriter(f"part-{label}.tfrecord") as records:
            for n in range(10 * label, 10 * label + 10):
                Path("images", name, f"{n:02d}.png").write_bytes(png(10 * n))
                example = tf.train.Example()
                example.features.feature["image/encoded"].bytes_list.value.append(png(10 * n))
                example.features.feature["label"].int64_list.value.append(label)
                records.write(example.SerializeToString())


def load(source="images", **changes):
    if changes.get("engine") == "dali":
        pytest.importorskip("nvidia.dali")
    return data_section({**SOURCES.get(source, {"name": source}), **changes}).load(0)


def taken(data, count, *arguments):
    batches = TrainingBatches(data.train, 5, 0, data.feed).dataset(*arguments).take(count)
    return [(x.tolist(), y.tolist()) for x, y in batches.as_numpy_iterator()]


def pixels(data, samples):
    batches = evaluation_batches(samples, 7, feed=data.feed).as_numpy_iterator()
    return np.concatenate([np.round(255 * x) for x, _ in batches])


@pytest.mark.parametrize("source", ["images", "tfrecords", "external"])
def test_each_sample_is_in_one_split_with_its_label(source):
    data = load(source)
    parts = (data.train, data.validation, data.test)
    assert [len(part) for part in parts] == [16, 2, 2]
    levels = np.concatenate([pixels(data, part)[:, 0, 0, 0] for part in parts])
    assert sorted(levels) == list(range(0, 200, 10))
    assert np.concatenate([part.y for part in parts]).tolist() == (levels // 100).tolist()
    assert data.class_names == (["0", "1"] if source == "tfrecords" else ["dark", "light"])


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(("engine", "policy"), [("tf.data", "partial"), ("dali", "fill")])
def test_any_start_and_any_shard_give_the_same_batches(source, engine, policy):
    keys = {"last_batch": policy, "augment": {"flip": True, "crop": 1}}
    whole, data = taken(load(source, **keys), 8), load(source, engine=engine, threads=2, **keys)
    assert taken(data, 5, 3) == whole[3:]
    assert taken(data, 5, 3, Shard(1, 2)) == [(x[1::2], y[1::2]) for x, y in whole[3:]]


@pytest.mark.parametrize("engine", ["tf.data", "dali"])
def test_files_as_people_have_them(engine, monkeypatch):
    shutil.rmtree("images")
    for name in ("Train/cat/more", "Train/dog", "Train/.cache", "Train/empty", "valid/dog", "test"):
        Path("images", name).mkdir(parents=True)
    wide = np.full((8, 24, 3), 255, np.uint8)
    wide[:, 6:18] = 100
    files = {
        "cat/a.JPG": Image.new("RGB", (64, 48), (100,) * 3),
        "cat/b.jpeg": Image.new("L", (9, 9), 100),
        "cat/more/c é.PNG": Image.new("RGBA", (5, 7), (100, 100, 100, 255)),
        "dog/d.gif": Image.new("L", (8, 8), 100),
        "dog/e.png": Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)),
        "dog/f.bmp": Image.fromarray(wide),
    }
    for name, image in files.items():
        image.save(f"images/Train/{name}")
    for stray in ("Train/notes.txt", "Train/cat/._a.JPG", "Train/dog/Thumbs.db", "test/1.png"):
        Path("images", stray).write_text("not an image")
    Path("images/valid/dog/g.png").write_bytes(png(100))
    data = load(image_size=4, engine=engine, test_split=0.2)
    assert (data.class_names, data.validation.y.tolist()) == (["cat", "dog"], [1])
    found = np.concatenate([pixels(data, part) for part in (data.train, data.test)])
    assert found.shape == (6, 4, 4, 3)
    np.testing.assert_allclose(found, 100, atol=2)
    assert load(channels="1", engine=engine).input_shape == (48, 64, 1)


def test_dali_itself_decodes_and_resizes(monkeypatch):
    ramp = np.tile(np.arange(0, 240, 5, dtype=np.uint8)[None, :, None], (32, 1, 3))
    for path in Path("images").rglob("*.png"):
        Image.fromarray(ramp).save(path, "jpeg", quality=95)
    for resize in ("crop", "stretch"):
        plain, data = (
            load(image_size=[8, 6], resize=resize, engine=e) for e in ("tf.data", "dali")
        )
        with monkeypatch.context() as patch:
            patch.setattr(data.train.store, "read_batch", None)  # What it falls back on.
            found = pixels(data, data.train)
        np.testing.assert_allclose(found, pixels(plain, plain.train), atol=4)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["tf.data", "dali"])
def test_a_corrupt_image_is_named_and_the_run_goes_on_once_it_is_replaced(engine, capsys):
    data = load(engine=engine)
    path = Path(data.train.store.name(data.train.positions[-1]))
    whole = path.read_bytes()
    path.write_bytes(whole[:40])
    flags = ["--data.name=images", "--data.path=images", f"--data.engine={engine}", "--resume"]
    flags += ["--model.name=mlp", "--epochs=2", "--batch_size=2", "--callbacks.checkpoint_every=1"]
    assert run_here("train", *flags, "--run_dir=a") == 2
    assert f"fitrig: Cannot decode the image {path}" in capsys.readouterr().err
    path.write_bytes(whole)
    assert run_here("train", *flags, "--run_dir=a") == 0
    assert read_json("a/summary.json")["steps"] == 16


def test_other_things_that_a_function_may_return():
    data = load("own:floats", params={"width": 3})
    assert (data.input_shape, data.class_names, len(data.test)) == ((3,), ["a", "b"], 9)
    assert pixels(data, data.test)[2].tolist() == [255] * 3
    assert load("own:arrays").test.y.tolist() == [0, 1, 1]


def test_arrays_in_memory_can_be_resized():
    small, large = load("digits"), load("digits", image_size=16)
    assert (large.input_shape, large.test.y.tolist()) == ((16, 16, 1), small.test.y.tolist())
    assert pixels(large, large.test).mean() == pytest.approx(255 * small.test.x.mean(), rel=0.02)


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        ("images", {"path": "images/dark"}, "needs a folder of images for each class, and has 0"),
        ("images", {"path": "absent"}, "is not a folder"),
        ("images", {"normalize": {"mean": [1, 2]}}, "needs 1 number, or 3"),
        ("images", {"device": "gpu"}, "only data.engine dali"),
        ("tfrecords", {"path": "own.py"}, "is not a TFRecord file"),
        ("tfrecords", {"path": "none-*"}, "no TFRecord files"),
        ("tfrecords", {"label_key": "class"}, "Set data.label_key .* image/encoded, label"),
        ("own:wrong", {}, "must return an object with a length"),
        ("own:floats", {}, "cannot be called with data.params"),
        ("own:arrays", {"augment": {"cutmix": 1}}, "cutmix needs images"),
    ],
)
def test_mistakes(source, changes, message):
    with pytest.raises(BadInputError, match=message):
        load(source, **changes)


def test_an_item_of_another_shape_is_named(capsys):
    assert run_here("train", "--data.name=own:ragged", "--model.name=mlp") == 2
    assert "of own:ragged is float32 (2,), and the first is" in capsys.readouterr().err
