import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

from fitrig.training import find_checkpoint
from fitrig.training.data.feed import Augment
from fitrig.training.data.transforms import draw_mix, mixed
from fitrig.training.loop.classifier_step import use_own_step
from tests.support.command_line import run_here
from tests.support.files import read_json, read_rows

IMAGES = np.arange(4, dtype="uint8")[:, None, None, None] * np.ones((4, 4, 4, 1), "uint8")
LABELS = np.arange(4, dtype="int32")
SYNTHETIC = [
    "--data={name: synthetic, samples: 60, classes: 3, shape: [6, 6, 3]}",
    "--model={name: mlp, hidden: [8]}",
    "--batch_size=10",
    "--epochs=3",
]


def column(run, file, key):
    return [row[key] for row in read_rows(f"{run}/{file}.jsonl")]


def test_mixup_blends_each_real_sample_with_the_next():
    x, partners, share = mixed(IMAGES, LABELS, 3, [0.0, 0.75, 0.5, 0.5])
    assert (partners.numpy().tolist()[:3], float(share)) == ([1, 2, 0], 0.75)
    assert x[:3, 0, 0, 0].numpy().tolist() == [0.25, 1.25, 1.5]


@pytest.mark.parametrize(("place", "pasted"), [(0.5, 4), (0.0, 1)])
def test_cutmix_weights_the_labels_by_the_pixels_that_were_pasted(place, pasted):
    x, _, share = mixed(IMAGES, LABELS, 4, [1.0, 0.75, place, place])
    assert sorted(x[0].numpy().ravel()) == [0] * (16 - pasted) + [1] * pasted
    assert float(share) == 1 - pasted / 16


def test_the_draws_follow_each_ones_beta_distribution():
    config = Augment(mixup=0.2, cutmix=1)
    seeds = tf.data.Dataset.range(2000).map(
        lambda step: draw_mix(tf.stack([step * 0, step]), config)
    )
    cuts, shares = next(iter(seeds.batch(2000))).numpy().T[:2]
    assert cuts.mean() == pytest.approx(0.5, abs=0.04)
    variances = [shares[cuts == kind].var() for kind in (0, 1)]
    assert variances == pytest.approx([1 / (4 * 1.4), 1 / 12], rel=0.1)


def test_the_loss_matches_the_mix_and_the_smoothing_and_leaves_out_filling():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, use_bias=False)])
    kernel = np.array([[1.0, 0, -1], [0, 2, 1]])
    model.set_weights([kernel])
    model.compile("sgd", "sparse_categorical_crossentropy", weighted_metrics=["accuracy"])
    use_own_step(model, label_smoothing=0.3)
    x, y = tf.constant([[1.0, 0], [0, 1], [50, 50]]), tf.constant([0, 1, 2])
    extras = {"real": tf.constant([1.0, 1, 0]), "mix": tf.constant([0, 0.8, 0, 0])}
    logs = model.train_step((x, y, extras))
    inputs = np.array([[0.8, 0.2], [0.2, 0.8]])
    chances = np.exp(inputs @ kernel) / np.exp(inputs @ kernel).sum(1, keepdims=True)
    targets = 0.7 * np.array([[0.8, 0.2, 0], [0.2, 0.8, 0]]) + 0.1
    assert float(logs["loss"]) == pytest.approx(-(targets * np.log(chances)).sum() / 2)
    assert float(logs["accuracy"]) == pytest.approx(0.8)
    expected = kernel - 0.01 * inputs.T @ (chances - targets) / 2
    np.testing.assert_allclose(model.get_weights()[0], expected, atol=1e-6)


@pytest.mark.slow
def test_filling_and_the_place_of_normalization_change_no_number():
    normalize = "--data.normalize={mean: [0.4, 0.5, 0.6], std: 0.25, place: %s}"
    assert run_here("train", *SYNTHETIC, "--run_dir=a", normalize % "host") == 0
    flags = [normalize % "model", "--data.last_batch=fill"]
    assert run_here("train", *SYNTHETIC, "--run_dir=b", *flags) == 0
    for file, key in (("steps", "loss"), ("metrics", "loss"), ("metrics", "accuracy")):
        assert column("b", file, key) == pytest.approx(column("a", file, key), abs=1e-5)
    assert read_json("b/summary.json")["test"] == pytest.approx(
        read_json("a/summary.json")["test"], abs=1e-5
    )


@pytest.mark.slow
def test_a_mixed_run_resumes_exactly():
    flags = [*SYNTHETIC, "--data.augment={mixup: 0.4, cutmix: 1, flip: true}", "--resume"]
    flags += [
        "--label_smoothing=0.1",
        "--callbacks.checkpoint_every=7",
        "--data.normalize.place=model",
    ]
    assert run_here("train", *flags, "--run_dir=a") == 0
    losses, last = column("a", "steps", "loss"), read_rows("a/validation.jsonl")[-1]
    for _ in range(2):
        find_checkpoint("a", "last").unlink()
    assert run_here("train", *flags, "--run_dir=a") == 0
    assert read_json("a/summary.json")["resumes"][0]["step"] == 7
    assert column("a", "steps", "loss") == losses
    assert read_rows("a/validation.jsonl")[-1]["metrics"] == last["metrics"]


@pytest.mark.parametrize(
    ("flags", "dtype", "scale"),
    [
        (["--precision=16.32"], "float32", 2**15),
        (["--precision=16.32", "--loss_scale=128"], "float32", None),
        (["--precision=16.16"], "float16", 2**15),
    ],
)
def test_the_ipus_precisions_learn(tiny_config, flags, dtype, scale):
    assert run_here("train", tiny_config, "--run_dir=a", "--epochs=8", *flags) == 0
    assert read_json("a/summary.json")["test"]["accuracy"] > 0.7
    with h5py.File(find_checkpoint("a", "last")) as file:
        assert file["layers/dense/vars/0"].dtype == dtype
    logged = read_rows("a/metrics.jsonl")[-1].get("loss_scaling_factor")
    assert logged is None if scale is None else 1 < logged <= scale
