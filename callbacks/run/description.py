"""Describing a call to `fit`: its model, optimizer, loss, seed, data and hyperparameters."""

from __future__ import annotations

import math
import random
import sys
import threading
from typing import Any, Mapping

from ..backends import device, variables
from ..compat.describing import describe_layers, describe_loss, global_seed
from ..compat.inputs.by_step import batches_by_step_in
from ..compat.inputs.describing import arrays_in, describe_arrays, describe_stream
from ..compat.inputs.held_out import GivenData
from ..compat.layers import all_layers
from ..compat.optimizer_settings import labelled_optimizers, settings_of
from ..compat.version import BACKEND, IS_KERAS_2, KERAS_VERSION
from ..core.by_value import by_value, digest_of
from ..core.continuation import Description
from ..core.datasets import VALIDATION
from ..core.differences import flattened
from ..core.fingerprints import fingerprint_of_samples
from ..core.messages import logger
from ..core.secrets import without_secrets
from ..core.settings import OWN_KEYS
from ..loop.loop import Loop

_DEFAULT_BATCH_SIZE = 32
# With several processes and no seed, Keras draws one of up to nine digits, and sets that.
_LEAST_DRAWN_SEED = 10**5
_SAMPLED_VARIABLES, _LARGEST_SAMPLED_VARIABLE = 4, 2**22


class CallDescription:
    """Describes a call as it begins. Its arrays are read on another thread, beside training.

    Args:
        loop: The call.
        hyperparams: The script's hyperparameters, as plain data.
        validation_sets: The run's other data sets. They get ids, and are not described.

    Attributes:
        of_model: The parts that callbacks may change as training goes, such as the learning rate.
    """

    def __init__(
        self, loop: Loop, hyperparams: Mapping[str, Any], validation_sets: Mapping[str, GivenData]
    ) -> None:
        model, call, epochs = loop.model, loop.call, loop.params.get("epochs")
        self.of_model = describe_model(model)
        self._parts: Description = {
            "hyperparams": comparable_hyperparams(hyperparams, epochs),
            "call": {
                "epochs": epochs,
                "initial_epoch": call.initial_epoch,
                "workers": loop.state.cluster.size,
                "built": all(layer.built for layer in all_layers(model)),
                "keras": KERAS_VERSION,
                "python": "{}.{}".format(*sys.version_info),
            },
        }
        self._arrays: dict[str, list[Any]] = {}
        self._whole: Description | None = None
        self._describe_seed(loop)
        if call.is_found:
            self._describe_data(loop)
        self._workers, self._held_out = loop.state.cluster.size, dict(validation_sets)
        if call.has_validation_data:
            self._held_out[VALIDATION] = GivenData.of(call.validation_data, call.validation_steps)
        self._data_ids: dict[str, str] = {}
        self._find_ids(of_arrays=False)  # What a stream holds may change as it is read.
        self._reader = threading.Thread(target=self._read, name="fitrig-fingerprint", daemon=True)
        self._reader.start()

    @property
    def is_ready(self) -> bool:
        return not self._reader.is_alive()

    def whole(self) -> Description:
        """Return the description, once the arrays have been read."""
        self._reader.join()
        if self._whole is None:
            parts = {**self._parts, **self.of_model}
            parts["loss"] = {**parts["loss"], **parts.pop("class_weight", {})}
            self._whole = {name: _without_secrets(part) for name, part in parts.items()}
        return self._whole

    def data_ids(self) -> dict[str, str]:
        """Return the id of each data set that the call validates on, by the set's name."""
        self._reader.join()
        return self._data_ids

    def _find_ids(self, of_arrays: bool) -> None:
        for name, data in list(self._held_out.items()):
            if bool(data.arrays) == of_arrays:
                del self._held_out[name]
                self._data_ids[name] = data.id(self._workers)

    def _describe_seed(self, loop: Loop) -> None:
        seed = global_seed()
        is_drawn = BACKEND == "jax" and loop.state.cluster.size > 1
        self._parts["seed"] = {
            "seed": None if is_drawn and (seed or 0) > _LEAST_DRAWN_SEED else seed
        }

    def _describe_data(self, loop: Loop) -> None:
        call, parts = loop.call, self._parts
        by_step, given = batches_by_step_in(call.x), call.batching
        if by_step is None:
            parts["data"] = {"steps_per_epoch": call.steps_per_epoch}
            batch_size = self._note("data", call.training_data)
            if "data" in self._arrays:
                batch_size = given.get("batch_size") or _DEFAULT_BATCH_SIZE
                parts["data"]["shuffle"] = given.get("shuffle")
            parts["batch_size"] = {"batch_size": batch_size and int(batch_size)}
        else:
            of_source = parts_of_identity(by_step.identity())
            parts.update({**of_source, "seed": {**parts["seed"], **of_source["seed"]}})
            self._note("data", by_step.data)
        parts["validation_data"] = {}
        self._note("validation_data", call.validation_data)
        parts["class_weight"] = _flat({"class_weight": by_value(call.class_weight)})

    def _note(self, part: str, data: Any) -> int | None:
        """Describe a stream at once, and leave arrays for the thread. Return a known batch size."""
        if arrays := arrays_in(data):
            self._arrays[part] = arrays
            return None
        held, batch_size = describe_stream(data[0] if isinstance(data, tuple) else data)
        self._parts[part].update(held)
        return batch_size

    def _read(self) -> None:
        while self._arrays:
            part, arrays = self._arrays.popitem()
            try:
                self._parts[part].update(describe_arrays(arrays))
            except Exception as error:  # If Keras cannot read the arrays either, it will say so.
                logger.warning("fitrig: a change of the %s would go unnoticed: %s", part, error)
        for part in self._parts.keys() & {"data", "validation_data"}:
            self._parts[part] = _flat({part: self._parts[part]})
        self._find_ids(of_arrays=True)


def describe_model(model: Any) -> Description:
    """Return the parts of a description that the model and its optimizers hold."""
    own, *layers = describe_layers(model)
    weights = model.weights if model.built or not IS_KERAS_2 else []
    shapes = [[int(size) for size in each.shape] for each in weights]
    own.update(parameters=sum(map(math.prod, shapes)), shapes=digest_of(sorted(shapes)))
    optimizers = labelled_optimizers(model)
    return {
        "model": _flat({"model": own, **{f"layer_{n}": e for n, e in enumerate(layers, 1)}}),
        "optimizer": {label: type(each).__name__ for label, each in optimizers.items()},
        "optimizer_settings": _flat({k: by_value(settings_of(v)) for k, v in optimizers.items()}),
        "loss": _flat(describe_loss(model)),
    }


def comparable_hyperparams(hyperparams: Mapping[str, Any], epochs: int | None) -> dict[str, Any]:
    """Return the hyperparameters, without fitrig's own keys and the number of epochs."""
    own = {key: value for key, value in hyperparams.items() if key not in OWN_KEYS}
    return {
        key: value
        for key, value in flattened(without_secrets(own))
        if key != "epochs" and not ("epochs" in key.lower() and value == epochs)
    }


def parts_of_identity(identity: Mapping[str, Any]) -> Description:
    """Return what a `BatchesByStep` says of itself, as parts of a description."""
    data = dict(identity)
    batch_size, seed = data.pop("batch_size", None), data.pop("seed", None)
    if batch_size and data.get("steps_per_epoch") == -(-data["samples"] // batch_size):
        del data["steps_per_epoch"]  # It follows from the batch size.
    return {"data": data, "batch_size": {"batch_size": batch_size}, "seed": {"data.seed": seed}}


def id_of(description: Description) -> str:
    """Return what stands for `{id}`. It is the same for more `epochs` or other devices."""
    first_epoch = description["call"]["initial_epoch"]
    return digest_of({**description, "call": first_epoch}, digits=10)


def brief(description: Description) -> dict[str, Any]:
    """Return the `description` of summary.json, in which a hash stands for the layers."""
    model = description["model"]
    return {
        "model": {
            "class": model["model.class"],
            "parameters": model["model.parameters"],
            "fingerprint": digest_of(model),
        },
        **{k: v for k, v in description.items() if k not in ("model", "hyperparams")},
    }


def first_weights_of(model: Any) -> str:
    """Return a hash of a few of the weights, which tells two random beginnings apart."""
    weights = model.trainable_weights if model.built or not IS_KERAS_2 else []
    small = [each for each in weights if len(each.shape) > 1 and _can_sample(each)]
    if not small:  # The seeds of weights that are still to be made come from Python's generator.
        return digest_of(random.getstate())
    sampled = small[:_SAMPLED_VARIABLES] + small[-_SAMPLED_VARIABLES:]
    return digest_of([fingerprint_of_samples([variables.view(each)[:8]]) for each in sampled])


def _can_sample(weight: Any) -> bool:
    is_small = math.prod(weight.shape) <= _LARGEST_SAMPLED_VARIABLE
    return is_small and not device.is_spread(variables.native(weight))


def _flat(values: Mapping[str, Any]) -> dict[str, Any]:
    return dict(flattened(values))


def _without_secrets(part: Mapping[str, Any]) -> dict[str, Any]:
    return {**part, **without_secrets({k: v for k, v in part.items() if isinstance(v, str)})}
