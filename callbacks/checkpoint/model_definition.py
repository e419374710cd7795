"""What a run keeps of its model beside the weights, so that it can be loaded without the script.

It is a zip file. `model.json` has Keras's `config` of the model and the `shapes` of its weights, or
else the `problem` that there is with it. A folder for each layer holds that layer's assets, such
as a vocabulary, which no file of weights has.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
import tempfile
import zipfile
from pathlib import Path
from typing import Any, Mapping

from ..compat.describing import serializing
from ..compat.layers import all_layers
from ..compat.version import keras
from ..core.secrets import HIDDEN, without_secrets

_INDEX = "model.json"
_MOST_BYTES, _LONGEST_SECRET = 2**26, 10_000


class NoDefinitionError(Exception):
    """A model cannot be made from its definition. The message says why."""


def definition_of(model: Any) -> bytes:
    """Return the file's content, which is the same for the same model."""
    files: dict[str, bytes] = {}
    try:
        with serializing(), tempfile.TemporaryDirectory() as scratch:
            config = _recordable(keras.saving.serialize_keras_object(model))
            text = json.dumps({"config": config, "shapes": _shapes(model)})
            for number, layer in enumerate(all_layers(model)):
                if hasattr(layer, "save_assets"):
                    Path(scratch, str(number)).mkdir()
                    layer.save_assets(str(Path(scratch, str(number))))
            for path in filter(Path.is_file, sorted(Path(scratch).rglob("*"))):
                files[path.relative_to(scratch).as_posix()] = path.read_bytes()
        if len(text) > _MOST_BYTES:
            raise ValueError(f"its config has {len(text) // 2**20} MB")
    except Exception as error:  # A user's `get_config` may raise anything.
        text, files = json.dumps({"problem": without_secrets(_first_cause(error))}), {}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in {_INDEX: text.encode(), **files}.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, 1)
    return content.getvalue()


def model_from(
    path: Path, custom_objects: Mapping[str, Any] | None, safe_mode: bool, compiles: bool
) -> Any:
    """Return a model with the definition's layers, and with weights that are still to be loaded.

    With `compiles`, it has its loss, its metrics and a new optimizer, if Keras can make them.
    """
    if not path.exists():
        raise NoDefinitionError(
            "the run has no record of its layers, as those of fitrig 0.2 have not"
        )
    with zipfile.ZipFile(path) as archive:
        text = archive.read(_INDEX).decode()
    found = json.loads(text)
    if "problem" in found:
        raise NoDefinitionError(f"Keras could not serialize it ({found['problem']})")
    config, options = found["config"], {"custom_objects": custom_objects, "safe_mode": safe_mode}
    compile_config = config.pop("compile_config", None)
    if HIDDEN in json.dumps(config):
        raise NoDefinitionError("its config held a secret, which was not recorded")
    try:
        model = keras.saving.deserialize_keras_object(config, **options)
    except Exception as error:
        raise NoDefinitionError(f"Keras cannot make it ({_first_cause(error)})") from error
    if _shapes(model) != found["shapes"]:
        raise NoDefinitionError("its config does not build all of its weights")
    if compiles and compile_config:
        with contextlib.suppress(Exception):  # The loss may be a function of the script's.
            model.compile(**keras.saving.deserialize_keras_object(compile_config, **options))
    return model


def load_assets(model: Any, path: Path) -> None:
    """Give each layer its assets. Keras does this after it has loaded the weights."""
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as scratch:
        archive.extractall(scratch)
        for number, layer in enumerate(all_layers(model)):
            if Path(scratch, str(number)).is_dir():
                layer.load_assets(str(Path(scratch, str(number))))


def _shapes(model: Any) -> list[list[int]]:
    return sorted([int(size) for size in weight.shape] for weight in model.weights)


def _recordable(value: Any, key: str = "") -> Any:
    """Return a config without secrets, and without first weights, such as an embedding's."""
    if isinstance(value, dict):
        is_array = value.get("class_name") == "Constant" and type(value["config"]["value"]) is dict
        if is_array and key.endswith("initializer"):
            return "zeros"
        return {name: _recordable(each, str(name)) for name, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_recordable(each) if isinstance(each, (dict, list)) else each for each in value]
    is_text = isinstance(value, str) and len(value) < _LONGEST_SECRET
    return HIDDEN if is_text and _holds_a_secret(key, value) else value


@functools.lru_cache(maxsize=1024)
def _holds_a_secret(key: str, text: str) -> bool:
    return key != "name" and HIDDEN in without_secrets({key: text})[key]


def _first_cause(error: BaseException) -> str:
    """Each level of nesting repeats the whole config in its own error."""
    while error.__context__ is not None:
        error = error.__context__
    return " ".join(str(error).partition(" Full object config")[0].split())[:300]
