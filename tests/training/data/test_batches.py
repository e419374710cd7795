import numpy as np
import pytest

from fitrig.training.data.batches import Shard, TrainingBatches, evaluation_batches
from fitrig.training.data.feed import Feed
from fitrig.training.data.splits import Samples
from tests.support.processes import run_python

SAMPLES = Samples(np.arange(10, dtype="float32")[:, None], np.arange(10, dtype="int32"))


def labels(dataset, count=-1):
    return [batch[1].tolist() for batch in dataset.take(count).as_numpy_iterator()]


def test_each_epoch_is_every_sample_once_in_a_new_order():
    batches = labels(TrainingBatches(SAMPLES, 4, seed=0).dataset(), 6)
    assert [len(batch) for batch in batches] == [4, 4, 2] * 2
    first, second = np.concatenate(batches[:3]).tolist(), np.concatenate(batches[3:]).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert batches != labels(TrainingBatches(SAMPLES, 4, seed=1).dataset(), 6)


@pytest.mark.parametrize("done", [1, 3, 5])
def test_starting_at_any_step_gives_the_same_batches(done):
    batches = TrainingBatches(SAMPLES, 4, seed=0)
    assert labels(batches.dataset(done), 7) == labels(batches.dataset(), done + 7)[done:]


def test_starting_late_replays_nothing():
    batches = TrainingBatches(SAMPLES, 4, seed=0)
    assert labels(batches.dataset(10**9 + 1), 2) == labels(batches.dataset(10**9), 3)[1:]


def test_no_pipeline_has_an_autotuner_to_wait_for():
    filled = TrainingBatches(SAMPLES, 4, seed=0, feed=Feed(last_batch="fill"))
    for dataset in (filled.dataset(), evaluation_batches(SAMPLES, 4)):
        assert dataset.options().autotune.enabled is False


def test_shards_divide_each_batch():
    batches = TrainingBatches(SAMPLES, 4, seed=0)
    shards = [labels(batches.dataset(1, Shard(number, 3)), 4) for number in range(3)]
    for whole, *parts in zip(labels(batches.dataset(1), 4), *shards, strict=True):
        assert sorted(label for part in parts for label in part) == sorted(whole)


@pytest.mark.parametrize(
    ("policy", "sizes", "real"),
    [("partial", [4, 4, 2], 10), ("drop", [4, 4], 8), ("fill", [4, 4, 4], 10)],
)
def test_the_last_batch(policy, sizes, real):
    batches = TrainingBatches(SAMPLES, 4, 0, Feed(last_batch=policy), with_extras=True)
    assert batches.steps_per_epoch == len(sizes)
    assert [len(each) for each in labels(batches.dataset(), 2 * len(sizes))] == 2 * sizes
    assert batches.dataset().element_spec[0].shape[0] == (None if policy == "partial" else 4)
    counted = [
        label
        for number in range(3)
        for _, y, extras in batches.dataset(len(sizes), Shard(number, 3)).take(len(sizes))
        for label in y[extras["real"] > 0].numpy().tolist()
    ]
    assert len(counted) == len(set(counted)) == real


def test_dropping_everything_is_refused():
    with pytest.raises(ValueError, match="10 samples make no batch of 11"):
        TrainingBatches(SAMPLES, 11, 0, Feed(last_batch="drop"))


@pytest.mark.slow
def test_the_next_batch_is_copied_to_the_device():
    result = run_python("""
import tensorflow as tf
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from fitrig.training.data.batches import on_device
print(*((int(x), x.device[-5:]) for x in on_device(tf.data.Dataset.range(2), "/device:CPU:1")))
""")
    assert result.stdout == "(0, 'CPU:1') (1, 'CPU:1')\n", result.stderr


def test_evaluation_is_every_sample_once():
    assert labels(evaluation_batches(SAMPLES, 4)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_bytes_become_fractions():
    images = Samples(np.full((1, 1, 1, 1), 51, "uint8"), np.zeros(1, "int32"))
    ((x, _),) = evaluation_batches(images, 1).as_numpy_iterator()
    assert x.item() == pytest.approx(0.2)


def test_augmentation_flips_and_shifts_each_sample_alike_on_any_shard():
    image = np.arange(1, 10, dtype="float32").reshape(3, 3)
    samples = Samples(np.tile(image[None, :, :, None], (8, 1, 1, 1)), np.zeros(8, "int32"))
    batches = TrainingBatches(samples, 8, seed=0, feed=Feed(augment={"flip": True, "crop": 1}))

    def images(*arguments):
        taken = batches.dataset(*arguments).take(40).as_numpy_iterator()
        return np.stack([x[..., 0] for x, _ in taken])

    crops = {
        np.pad(each, 1)[top : top + 3, left : left + 3].tobytes()
        for each in (image, image[:, ::-1])
        for top in range(3)
        for left in range(3)
    }
    assert {each.tobytes() for each in images().reshape(-1, 3, 3)} == crops
    np.testing.assert_array_equal(images(5, Shard(1, 2))[:35], images()[5:, 1::2])
