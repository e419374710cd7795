"""All that the `fitrig` command does with one config, from Python."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...callbacks.checkpoint.format import list_checkpoints
from ...callbacks.scores.ledger import Ledger
from ...callbacks.scores.results import scored
from ...callbacks.storage.run_directory import RunDirectory, is_url
from ..data.splits import Splits
from ..process.imports import start_tensorflow
from ..run.resuming import find_run
from ..run.starting import train_alone
from ..serving.inputs import split_named
from ..serving.predictor import Prediction, Predictor, evaluate
from .export import Export, export
from .loading import Loaded, load, untrained

if TYPE_CHECKING:
    from ..models.editing.freezing import Parameters


class Experiment:
    """A config and its run: evaluate, train, predict and export.

        experiment = Experiment("text", data={"path": "reviews.csv"}, run_dir="runs/reviews")
        history = experiment.train()
        experiment.predict(["A fine film."])

    Until the run has a checkpoint, the model is the one that training would begin with. From then
    on it is the best checkpoint.

    Args:
        config: A recipe's name, a config file, or a run directory to take up again.
        **keys: Keys of the config to override. A section, given as a dict, covers key by key.

    Attributes:
        run_dir: Where the run is, or will be.

    Raises:
        ValueError: If the config cannot be used.
    """

    def __init__(self, config: str | os.PathLike[str] = "digits", **keys: Any) -> None:
        if is_url(config) or RunDirectory(config).holds_run:
            keys.setdefault("run_dir", config)
        self._config, self._directory = find_run(os.fspath(config), list(keys.items()), False)
        self._loaded: Loaded | None = None
        self._is_trained = False
        name = self._directory.name
        self.run_dir: Any = name if is_url(name) else Path(name)

    def train(self, *, resume: bool = False) -> dict[str, Any]:
        """Train, validate each checkpoint and test the best one, as `fitrig train` does.

        Returns:
            A list with a value for each epoch under `loss` and `accuracy`; each checkpoint's
            metrics under `val_loss` and `val_accuracy`, with its epoch under `val_epoch`; and the
            `seconds` of training and its `samples_per_second`.
        """
        config = self._config
        if resume:
            callbacks = config.callbacks.model_copy(update={"resume": True})
            config = config.model_copy(update={"callbacks": callbacks})
        self._loaded = None
        history = train_alone(config, self._directory).history
        self._is_trained = True
        summary, rows = self._directory.read_summary(), scored(Ledger(self._directory).rows())
        return {
            **{name: history.get(name, []) for name in ("loss", "accuracy")},
            **{f"val_{n}": [row["metrics"][n] for row in rows] for n in ("loss", "accuracy")},
            "val_epoch": [row["epoch"] for row in rows],
            "seconds": summary["seconds"],
            "samples_per_second": summary["samples"] / summary["seconds"],
        }

    def evaluate(self, split: str = "validation") -> dict[str, float]:
        """Return the `loss` and the `accuracy` on `train`, `validation` or `test`."""
        runner, signature = self._model()
        return evaluate(runner, split_named(self._data, split, signature))

    def predict(self, inputs: Any) -> list[Prediction]:
        """Return what `Predictor.predict` returns."""
        return Predictor(*self._model()).predict(inputs)

    def export(self, format: str | None = None, **options: Any) -> Export:
        """Do what `fitrig.training.export` does for this run, with the same options."""
        options.setdefault("storage_options", self._config.storage_options)
        return export(self._directory.location, format, **options)

    def list_layers(self, *, each_layer: bool = False) -> dict[str, Parameters]:
        """Do what `fitrig.training.list_layers` does for this config's model."""
        start_tensorflow()
        from ..models.editing.freezing import list_layers
        from ..run.networks import blank_network

        config = self._config.in_run(self._directory)
        return list_layers(blank_network(config, self._data.signature), each_layer=each_layer)

    @cached_property
    def _data(self) -> Splits:
        return self._config.in_run(self._directory).load_data()

    def _model(self) -> Loaded:
        if self._loaded is None:
            if self._is_trained or list_checkpoints(self._directory.checkpoints):
                self._loaded = load(self._directory.location, None, self._config.storage_options)
            else:
                self._loaded = untrained(self._config, self._data)
        return self._loaded
