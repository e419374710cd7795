import shutil

import pytest

from fitrig.training import Experiment
from tests.support.datasets import write_images


@pytest.fixture(scope="session")
def trained_on_images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    write_images(folder / "pets", 30)
    data = {"name": "images", "path": folder / "pets", "validation_split": 0.3}
    Experiment(
        run_dir=folder / "run",
        epochs=2,
        batch_size=4,
        data={**data, "normalize": {"mean": [0.5, 0.2, 0.4], "std": 0.3}},
        model={"name": "small_cnn", "filters": [8], "hidden": [64], "recompute": "conv_1"},
        validation={"metric": "loss", "target": None},
    ).train()
    return folder


@pytest.fixture
def run(trained_on_images):
    """A copy of a run on red and blue images, under a name that a shell would choke on."""
    return str(shutil.copytree(trained_on_images / "run", 'it\'s a "run"; é $HOME'))
