import json
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks.core.errors import BadInputError
from fitrig.training.config.loading import load_config
from fitrig.training.data.batches import Shard, TrainingBatches, evaluation_batches
from fitrig.training.data.tokens import Tokens
from fitrig.training.evaluation.held_out import HeldOut
from tests.support.text_models import reviews, write_model, write_reviews

pytest.importorskip("tokenizers")


@pytest.fixture(autouse=True)
def _files():
    write_model("tiny")
    write_reviews("r.csv", 100)


def load(seed=0, model="tiny", **data):
    flags = [("data", data or {"path": "r.csv"}), ("model.name", model), ("seed", seed)]
    return load_config("text", flags).load_data()


def tokens(lengths, max_length=512):
    """Sample i is the number i + 1, repeated."""
    ends, numbers = np.cumsum(lengths), np.arange(len(lengths), dtype="int32")
    return Tokens(np.repeat(numbers + 1, lengths), ends - lengths, ends, numbers, 0, max_length)


def test_texts_become_the_models_tokens():
    texts = ["Good  Café films", "[PAD] xyz", "the " * 20] * 4
    data = load(texts=texts, labels=[10, 2, 10] * 4, max_length=7, shuffle_split=[0.5, 0.5])
    assert (data.class_names, data.test) == (["2", "10"], None)
    samples = data.tokenizer.encode(texts[:3])
    assert samples.inputs(np.arange(3)).tolist() == [
        [2, 4, 16, 11, 17, 3, 0],
        [2, 1, 1, 1, 1, 3, 0],
        [2, 10, 10, 10, 10, 10, 3],
    ]


def test_a_file_lists_and_folders_give_the_same_samples():
    texts, labels = reviews(100)
    assert load(texts=texts, labels=np.array(labels)).fingerprint == load().fingerprint
    for number, (text, label) in enumerate(zip(texts, labels, strict=True)):
        folder = Path("tree", "test" if number < 30 else "train", label)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.txt").write_text(text)
    data = load(path="tree")
    assert [len(data.train), len(data.validation), len(data.test)] == [63, 7, 30]


def test_a_data_set_keeps_the_order_of_its_classes(monkeypatch):
    datasets = pytest.importorskip("datasets")
    texts, labels = reviews(40)
    names = ["praise", "blame"]
    features = datasets.Features(
        body=datasets.Value("string"), label=datasets.ClassLabel(names=names)
    )
    whole = datasets.Dataset.from_dict(
        {"body": texts, "label": list(map(names.index, labels))}, features
    )
    datasets.DatasetDict(train=whole, held=whole.select(range(7))).save_to_disk("set")
    data = load(dataset="set", text_column="body", split="train[:20]", test_split_name="held")
    assert (data.class_names, len(data.train), data.test.y.tolist()) == (
        names,
        18,
        [0, 1] * 3 + [0],
    )


def test_shuffle_split_depends_on_its_own_seed_alone():
    def sets(seed, shares):
        data = load(seed, path="r.csv", shuffle_split=shares)
        return [(len(each), each.fingerprint) for each in (data.train, data.validation, data.test)]

    first = sets(0, "0.5,0.2")
    assert [size for size, _ in first] == [50, 20, 30]
    assert sets(1, [0.5, 0.2]) == first != sets(0, {"train": 0.5, "validation": 0.2, "seed": 1})


def test_lengths_are_rounded_up_to_few_buckets():
    assert tokens([1, 8, 9, 64, 65, 129, 300], 300).buckets.tolist() == [8, 8, 16, 64, 80, 160, 300]
    assert len(set(tokens(range(1, 513)).buckets)) == 20


def test_an_epoch_has_each_text_once_with_little_padding():
    lengths = np.random.RandomState(0).randint(1, 65, 803)
    batches = TrainingBatches(tokens(lengths), 8, seed=0)
    both = [(x.numpy(), y.numpy()) for x, y in batches.dataset().take(202)]
    for epoch in (both[:101], both[101:]):
        assert sorted(np.concatenate([y for _, y in epoch])) == list(range(803))
        assert all(((x == y[:, None] + 1).sum(1) == lengths[y]).all() for x, y in epoch)
        widths = [x.shape[1] for x, _ in epoch]
        assert np.mean(widths) < 38  # Buckets alone give 36, and batches drawn at random 60.
        assert 30 < np.count_nonzero(np.diff(widths) < 0) < 70
    assert both[0][1].tolist() != both[101][1].tolist()
    assert next(iter(batches.dataset(150)))[1].numpy().tolist() == both[150][1].tolist()


def test_held_out_texts_are_the_same_for_any_batch_size_and_shards():
    samples = tokens(np.arange(1, 40))
    halves = (HeldOut(evaluation_batches(samples, 3, Shard(n, 2))).fingerprint for n in (0, 1))
    whole = HeldOut(evaluation_batches(samples, 16))
    assert (whole.samples, int(whole.fingerprint, 16)) == (
        39,
        sum(int(h, 16) for h in halves) % 2**64,
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"path": None}, "Say where the texts are"),
        ({"path": "r.csv", "dataset": "imdb"}, "'data.dataset' cannot be set beside data.path"),
        ({"texts": ["a"]}, "must be given together"),
        ({"texts": ["a", "b"], "labels": ["x", "x"]}, "every text has the same label"),
        ({"path": "r.csv", "augment": {"mixup": 0.2}}, "'data.augment' is for images"),
        ({"path": "r.csv", "engine": "dali"}, "'data.engine' is for images"),
        ({"path": "r.csv", "max_length": 129}, "takes 128"),
        ({"path": "r.csv", "test_path": "other.jsonl"}, "test data has the label 'meh'"),
        ({"path": "r.csv", "shuffle_split": [0.9, 0.2]}, "add up to more than 1"),
        ({"path": "r.csv", "shuffle_split": 0.9}, "must be two shares"),
        ({"path": "r.csv", "shuffle_split": [0.9, 0.001]}, "and 0 to validation"),
        ({"path": "r.csv", "model": "mlp"}, "mlp is not a model for text"),
        ({"path": "r.csv", "model": "./gone"}, "there is no such folder"),
    ],
)
def test_bad_input_is_named(keys, message):
    Path("other.jsonl").write_text(json.dumps({"text": "a", "label": "meh"}))
    with pytest.raises(BadInputError, match=message):
        load(**keys)
