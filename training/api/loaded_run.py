"""Reading a run in Python, and loading its model without the script that trained it."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...callbacks.buckets.run import run_directory
from ...callbacks.checkpoint.format import verify
from ...callbacks.checkpoint.frozen_files import read_trainable
from ...callbacks.core.cluster import ALONE
from ...callbacks.core.datasets import prefix_of
from ...callbacks.core.errors import BadInputError
from ...callbacks.core.rows import KIND, TIME
from ...callbacks.scores.ledger import Ledger
from ...callbacks.storage.json_files import number_in, parse_row, read_lines
from ...callbacks.storage.run_directory import RunDirectory, is_url
from ..data.signature import Signature
from ..evaluation.folders import Options, RunName, checkpoint_named, place_of
from ..run.resuming import config_of_run
from ..runs.finding import recorded_config
from ..runs.values import section
from .loading import network_of

if TYPE_CHECKING:
    import keras

Row = dict[str, Any]


def load_run(run: RunName, *, storage_options: Options = None) -> LoadedRun:
    """Return a run's summary, its rows and its model. The run may be live, and is not written to.

        run = fitrig.training.load_run("runs/mine")
        curve, model = pandas.DataFrame(run.steps), run.load_model()

    Args:
        run: A run directory, its URL, or the list from `from_hyperparams` that has recorded it.
        storage_options: For a run at a URL, what fsspec needs to open it.

    Raises:
        ValueError: If it is not a run.
    """
    return LoadedRun(run_directory(*place_of(run, storage_options)))


class LoadedRun:
    """A run, as `load_run` gives it. Each log is read when it is first used.

    Attributes:
        path: Its folder, or its URL as text.
        summary: Its summary.json. The `status` of a run whose trainer has died is `killed`.
        config: Its hyperparameters.
    """

    def __init__(self, directory: RunDirectory) -> None:
        status, summary = directory.status_and_summary()
        self.path: Path | str = directory.name if is_url(directory.location) else directory.path
        self.summary: Row = {**summary, "status": status}
        self.config: Row = recorded_config(directory) or {}
        self._directory = directory

    def __repr__(self) -> str:
        return f"<run {self._directory.name}: {self.summary['status']}>"

    @functools.cached_property
    def steps(self) -> list[Row]:
        """A row for each step."""
        return self._rows(self._directory.steps)

    @functools.cached_property
    def metrics(self) -> list[Row]:
        """A row for each window of training."""
        rows = self._rows(self._directory.metrics)
        return [_without(row, KIND) for row in rows if not _is_validation(row)]

    @functools.cached_property
    def validation(self) -> list[Row]:
        """A row for each step that was validated, in `fit` or by a sweep, with any `checkpoint`."""
        found: dict[tuple[int, str], Row] = {}
        for row in filter(_is_validation, self._rows(self._directory.metrics)):
            found.setdefault((row["step"], ""), {"checkpoint": None}).update(
                _without(row, KIND, TIME)
            )
        for group in reversed(Ledger(self._directory).groups()):
            for row in (each for each in group.rows.values() if each.get("metrics")):
                prefix, average = prefix_of(group.scoring.dataset), "averaged" in row
                own = found.setdefault((row["step"] or 0, row["checkpoint"] * average), {})
                own.update({key: row.get(key) for key in ("checkpoint", "step", "epoch")})
                own.update({prefix + key: number_in(v) for key, v in row["metrics"].items()})
        return [found[key] for key in sorted(found)]

    @functools.cached_property
    def layers(self) -> list[Row]:
        """A row for each layer, at each step of `layer_stats_every`."""
        return self._rows(self._directory.layers)

    def load_model(
        self,
        checkpoint: str = "best",
        *,
        model: keras.Model | None = None,
        custom_objects: Mapping[str, Any] | None = None,
        compile: bool = True,
        safe_mode: bool = True,
    ) -> keras.Model:
        """Return the run's model, with a checkpoint's weights.

        The model of a `fitrig train` run takes raw inputs as its export does, and is not compiled.

        Args:
            checkpoint: `best`, `last`, or a file's name.
            model: A model to load the weights into, for one that Keras cannot serialize.
            custom_objects: Your own classes and functions, by name, unless they are registered.
            compile: Whether to give the model its loss and metrics, and an optimizer that is new.
            safe_mode: As in `keras.saving.load_model`. With False, a run's lambdas are run.

        Raises:
            ValueError: If the model cannot be made. The message says what to pass.
        """
        directory = self._directory
        path = directory.fetch(self._checkpoint(checkpoint))
        whole = verify(path)
        if model is None and directory.class_names.exists():
            return _classifier(directory, path)
        _choose_the_backend(self.summary)
        from ...callbacks.checkpoint import loading, model_definition

        definition, is_given = directory.model_definition, model is not None
        try:
            if not is_given:
                model = model_definition.model_from(definition, custom_objects, safe_mode, compile)
        except model_definition.NoDefinitionError as error:
            raise BadInputError(
                f"The model of {directory.name} cannot be loaded without its script: {error}. "
                "Pass your classes and functions as custom_objects={name: ...}, or build the "
                "model and pass it as model=. For a lambda in a run that you trust, pass "
                "safe_mode=False."
            ) from error
        loading.restore_weights(model, path, whole.metadata if whole else {}, ALONE)
        if not is_given:
            model_definition.load_assets(model, definition)
        return model

    def load_adapter(self, checkpoint: str = "best") -> dict[str, Any]:
        """Return only the trainable variables, such as LoRA's, as arrays by their paths.

        They are in the order of `model.trainable_weights`. No frozen weight is read or downloaded.

        Args:
            checkpoint: `best`, `last`, or a file's name.

        Raises:
            ValueError: If the run's `checkpoint_format` was not `trainable`.
        """
        path = self._directory.fetch(self._checkpoint(checkpoint), with_frozen=False)
        whole = verify(path)
        return read_trainable(path, whole.metadata if whole else {})

    def _checkpoint(self, name: str) -> Path:
        directory = self._directory
        directory.refresh()
        if name == "best" and not directory.read_summary().get("best"):
            raise BadInputError(f'{directory.name} has no best checkpoint. Pass checkpoint="last".')
        return checkpoint_named(directory, name)

    def _rows(self, log: Path) -> list[Row]:
        self._directory.refresh(all_logs=True)
        rows = filter(None, map(parse_row, read_lines(log)))
        return [{k: number_in(v) if type(v) is str else v for k, v in row.items()} for row in rows]


def _is_validation(row: Row) -> bool:
    """Rows of version 0.2 have no kind."""
    return row[KIND] == "validation" if KIND in row else not ("loss" in row or "lr" in row)


def _without(row: Row, *keys: str) -> Row:
    return {key: value for key, value in row.items() if key not in keys}


def _classifier(directory: RunDirectory, checkpoint: Path) -> keras.Model:
    config, signature = config_of_run(directory), Signature.read(directory.assets)
    network = network_of(config, signature, checkpoint)
    from ..compression.quantization import for_serving
    from ..serving.wrapping import with_preprocessing

    return with_preprocessing(for_serving(network, False), signature, config.data.normalize)


def _choose_the_backend(summary: Row) -> None:
    """Keras's own choice is TensorFlow, which need not be installed."""
    if "keras" not in sys.modules and "KERAS_BACKEND" not in os.environ:
        backends = sorted(
            ("tensorflow", "jax", "torch"), key=lambda n: n not in section(summary, "versions")
        )
        os.environ["KERAS_BACKEND"] = next(filter(importlib.util.find_spec, backends), backends[0])
