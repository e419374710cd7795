from pathlib import Path

import pytest

from tests.support.datasets import write_npz


@pytest.fixture
def tiny_config():
    """A config that trains an MLP on 50 samples, at 5 steps an epoch."""
    write_npz("tiny.npz")
    Path("tiny.yml").write_text(
        "epochs: 3\n"
        "batch_size: 11\n"
        "data: {name: npz, path: tiny.npz, validation_split: 0.5}\n"
        "model: {name: mlp, hidden: [8], dropout: 0.2}\n"
        "optimizer: {learning_rate: 0.05}\n"
        "validation: {target: 0.6}\n"
    )
    return "tiny.yml"
