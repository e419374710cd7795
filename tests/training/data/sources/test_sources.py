import gzip
import struct
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks.core.errors import BadInputError
from fitrig.training.data.sources.catalog import data_section
from fitrig.training.data.sources.published import FashionMnist
from tests.support.datasets import write_npz


def load(seed=0, **section):
    return data_section(section).load(seed)


def load_npz(**changes):
    write_npz("d.npz", **changes)
    return load(name="npz", path="d.npz")


def as_set(samples):
    return {x.tobytes() for x in samples.x}


def test_the_splits_are_apart_and_only_validation_follows_the_seed():
    first, again, other = (load(seed, name="digits") for seed in (0, 0, 1))
    parts = (first.train, first.validation, first.test)
    assert [len(part) for part in parts] == [1293, 144, 360]
    assert len(set().union(*map(as_set, parts))) == 1797
    assert as_set(first.validation) == as_set(again.validation) != as_set(other.validation)
    assert as_set(first.test) == as_set(other.test)


@pytest.mark.skipif(not FashionMnist.installed_at.exists(), reason="Fashion-MNIST is not installed")
def test_fashion_mnist_from_debian():
    data = load(name="fashion_mnist")
    assert (len(data.train), len(data.validation), data.input_shape) == (54000, 6000, (28, 28, 1))
    assert np.bincount(data.test.y).tolist() == [1000] * 10
    assert data.class_names[data.test.y[0]] == "Ankle boot"


def write_idx(folder, pack):
    images = np.arange(10 * 6, dtype=np.uint8).reshape(10, 2, 3)
    for part in ("train", "t10k"):
        for name, array in (("images-idx3", images), ("labels-idx1", np.arange(10, dtype="u1"))):
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            Path(folder, f"{part}-{name}-ubyte").write_bytes(pack(header + array.tobytes()))
    return images


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist", "idx"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx_files_at_a_path(name, pack):
    images = write_idx(".", pack)
    np.testing.assert_array_equal(load(name=name, path=".").test.x[..., 0], images)


@pytest.mark.parametrize(
    ("classes", "y_test", "tested"),
    [([0, 1], [-1, -1], None), ([0, 1], [-1, 1], [1]), ([-1, 1], [-1, 1], [0, 1])],
)
def test_a_test_label_of_minus_one_is_hidden_unless_training_has_it(classes, y_test, tested):
    x = np.arange(22.0)
    np.savez("d.npz", x_train=x[:20], y_train=classes * 10, x_test=x[20:], y_test=y_test)
    data = load(name="npz", path="d.npz")
    assert (data.class_names, set(data.train.y)) == (list(map(str, classes)), {0, 1})
    assert (data.test and data.test.y.tolist(), len(data.train)) == (tested, 18)


def test_a_run_that_took_the_hidden_label_for_a_class_keeps_its_classes():
    x = np.arange(22.0)
    np.savez("d.npz", x_train=x[:20], y_train=[0, 1] * 10, x_test=x[20:], y_test=[-1, -1])
    Path("class_names.json").write_text('["-1", "0", "1"]')
    section = data_section({"name": "npz", "path": "d.npz"}).with_assets(Path())
    assert section.load(0).class_names == ["-1", "0", "1"]


def test_a_cut_idx_file_is_named():
    write_idx(".", lambda raw: raw[:-1])
    with pytest.raises(BadInputError, match="train-images-idx3-ubyte: it holds 59 of 60 values"):
        load(name="mnist", path=".")


@pytest.mark.parametrize(
    ("spell", "names"),
    [
        (lambda y: y.astype("float64"), ["0", "1", "2"]),
        (lambda y: y[:, None], ["0", "1", "2"]),
        (lambda y: np.eye(3)[y], ["0", "1", "2"]),
        (lambda y: y - 1, ["-1", "0", "1"]),
        (lambda y: np.array(["ant", "bee", "émeu"])[y], ["ant", "bee", "émeu"]),
    ],
)
def test_labels_in_any_usual_form(spell, names):
    plain = write_npz("plain.npz")
    data = load_npz(y_train=spell(plain["y_train"]), y_test=spell(plain["y_test"]))
    assert data.test.y.tolist() == plain["y_test"].tolist()
    assert data.class_names == names


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x_test": None}, "lacks x_test. It holds x_train, y_train, y_test"),
        ({"y_train": np.zeros(3)}, "x_train has 100 samples and y_train 3"),
        ({"y_train": np.full(100, 0.5)}, "y_train must hold one class for each sample"),
        ({"x_test": np.zeros((37, 5))}, "They must be alike"),
        ({"x_test": np.full((37, 4), np.nan)}, r"x_test\[0\] holds a NaN"),
        ({"y_test": np.array([{}] * 37)}, "Object arrays cannot be loaded"),
        ({"train": 3}, "gives 0 of 3 samples to validation"),
    ],
)
def test_bad_arrays_are_named(changes, message):
    with pytest.raises(BadInputError, match=message):
        load_npz(**changes)


def test_a_file_that_is_not_an_npz():
    Path("d.npz").write_text("a,b")
    with pytest.raises(BadInputError, match=r"is not an \.npz file"):
        load(name="npz", path="d.npz")


def test_cifar_10_in_its_binary_version():
    planes = np.arange(3).repeat(1024)
    records = np.array([[label, *(planes + label)] for label in range(10)], np.uint8)
    for name in ("data_batch_1", "data_batch_2", "test_batch"):
        records.tofile(f"{name}.bin")
    data = load(name="cifar10", path=".")
    assert (len(data.train) + len(data.validation), data.class_names[8]) == (20, "ship")
    assert (data.test.y[4], data.test.x[4, 31, 0].tolist()) == (4, [4, 5, 6])
    Path("test_batch.bin").write_bytes(b"cut")
    with pytest.raises(BadInputError, match=r"test_batch\.bin is cut short"):
        load(name="cifar10", path=".")
