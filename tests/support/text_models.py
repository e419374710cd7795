"""Tiny BERT and DistilBERT folders, laid out as on the Hugging Face Hub, and texts for them."""

import csv
import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

# It is not imported here, since tests are also collected on a Keras that it fails on.
needs_keras_hub = pytest.mark.skipif(
    not find_spec("keras_hub"), reason="keras-hub is not installed"
)

GOOD, BAD = ["good", "fine", "great"], ["bad", "dull", "awful"]
FILLING = ["the", "film", "was", "a", "plot", "very", "cafe"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *GOOD, *BAD, *FILLING, "##s"]
WIDTH, INNER, POSITIONS = 16, 24, 128

_DISTILBERT = {
    "config": {"n_layers": 1, "n_heads": 2, "dim": WIDTH, "hidden_dim": INNER, "dropout": 0.1},
    "layer": "transformer.layer",
    "square": [f"attention.{name}_lin" for name in ("q", "k", "v", "out")],
    "feed": ["ffn.lin1", "ffn.lin2"],
    "norms": ["sa_layer_norm", "output_layer_norm"],
}
_BERT = {
    "config": {
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
    },
    "layer": "encoder.layer",
    "square": [f"attention.{n}" for n in ("self.query", "self.key", "self.value", "output.dense")],
    "feed": ["intermediate.dense", "output.dense"],
    "norms": ["attention.output.LayerNorm", "output.LayerNorm"],
}


def write_model(folder, kind="distilbert"):
    from safetensors.numpy import save_file

    layout, random, weights = _BERT if kind == "bert" else _DISTILBERT, np.random.default_rng(0), {}

    def add(name, *shape, bias=True):
        weights[f"{kind}.{name}.weight"] = random.normal(0, 0.2, shape).astype("float32")
        if bias:
            weights[f"{kind}.{name}.bias"] = np.zeros(shape[0], "float32")

    def add_norm(name):
        for scale, offset in (("weight", "bias"), ("gamma", "beta")):  # Both spellings are in use.
            weights[f"{kind}.{name}.{scale}"] = np.ones(WIDTH, "float32")
            weights[f"{kind}.{name}.{offset}"] = np.zeros(WIDTH, "float32")

    for name, rows in (("word", len(VOCABULARY)), ("position", POSITIONS), ("token_type", 2)):
        add(f"embeddings.{name}_embeddings", rows, WIDTH, bias=False)
    add_norm("embeddings.LayerNorm")
    add("pooler.dense", WIDTH, WIDTH)
    prefix = f"{layout['layer']}.0"
    for name in layout["square"]:
        add(f"{prefix}.{name}", WIDTH, WIDTH)
    add(f"{prefix}.{layout['feed'][0]}", INNER, WIDTH)
    add(f"{prefix}.{layout['feed'][1]}", WIDTH, INNER)
    for name in layout["norms"]:
        add_norm(f"{prefix}.{name}")
    folder = Path(folder)
    folder.mkdir()
    sizes = {"vocab_size": len(VOCABULARY), "max_position_embeddings": POSITIONS}
    (folder / "config.json").write_text(
        json.dumps({"model_type": kind, **sizes, **layout["config"]})
    )
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    save_file(weights, folder / "model.safetensors")
    return folder


def reviews(count=120, seed=0):
    """Returns texts of 2 to 20 words, in which the words of praise or blame tell the label."""
    random, texts, labels = np.random.default_rng(seed), [], []
    for number in range(count):
        length = random.integers(1, 11)
        words = [*random.choice(FILLING, length), *random.choice((GOOD, BAD)[number % 2], length)]
        texts.append(" ".join(random.permutation(words)))
        labels.append(("praise", "blame")[number % 2])
    return texts, labels


def write_reviews(path, count=120, seed=0):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *zip(*reviews(count, seed))])
