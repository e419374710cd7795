"""From a file or a recipe's name, and flags, to a checked config."""

from __future__ import annotations

import contextlib
import glob
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ... import configs
from ...callbacks.core.errors import BadInputError, did_you_mean
from ..fields.overrides import ConfigLayer, explain, file_layer, flag_layer
from ..fields.yaml_files import MAX_DEPTH, read_yaml
from .schema import SHARED_KEYS, Config

DEFAULT_RECIPE = "digits"


def recipes() -> dict[str, Path]:
    """Return the packaged recipes by name."""
    return {path.stem: path for path in sorted(Path(configs.__file__).parent.glob("*.yml"))}


def load_config(source: str | Path, flags: Iterable[tuple[str, Any]] = ()) -> Config:
    """Return the config in a file or a recipe, with (key, text) flags laid over it.

    Raises:
        BadInputError: With the file and line, or the flag, that is wrong.
    """
    layer = _read(_find(str(source), Path()), chain=())
    _cover(layer, flag_layer(flags))
    try:
        return Config.model_validate(layer.values)
    except ValidationError as error:
        raise BadInputError(explain(error, layer)) from None


def _find(source: str, folder: Path, where: str = "") -> Path:
    path, known = folder / Path(source).expanduser(), recipes()
    if path.is_file():
        return path
    if source in known:
        return known[source]
    raise BadInputError(
        f"{where}{source!r} is neither a config file nor a recipe ({', '.join(known)})."
        + did_you_mean(source, known)
    )


def _read(path: Path, chain: tuple[Path, ...]) -> ConfigLayer:
    layer = file_layer(*read_yaml(path), name=str(path))
    _anchor_paths(layer.values, path.parent)
    for key in [key for key in layer.values if key.startswith("x_")]:
        del layer.values[key]  # A place for anchors, as in Docker Compose's files.
    parent = layer.values.pop("extends", None)
    if parent is None:
        return layer
    where = f"{layer.origin(('extends',))}: "
    if not isinstance(parent, str):
        raise BadInputError(f"{where}'extends' must name one recipe or file, not {parent!r}.")
    parent_path, chain = _find(parent, path.parent, where), (*chain, path.resolve())
    if parent_path.resolve() in chain:
        cycle = " -> ".join(each.name for each in (*chain, parent_path))
        raise BadInputError(f"{where}'extends' goes round in a cycle: {cycle}.")
    if len(chain) > MAX_DEPTH:
        raise BadInputError(f"{where}'extends' goes more than {MAX_DEPTH} files deep.")
    lower = _read(parent_path, chain)
    _cover(lower, layer)
    return lower


def _cover(lower: ConfigLayer, upper: ConfigLayer) -> None:
    """Lay one layer over another. A recipe's target holds for that recipe's data and metric."""
    origin = lower.origins.get(("validation", "target"), "")
    if origin.rpartition(", line ")[0] in map(str, recipes().values()):
        for section, key in (("data", "name"), ("validation", "metric")):
            old, new = (_value(layer, section, key) for layer in (lower, upper))
            if new is not None and str(new).removeprefix("val_") != old:
                with contextlib.suppress(AttributeError):  # It is no section, and will be refused.
                    lower.values["validation"].pop("target", None)
    lower.cover_with(upper, SHARED_KEYS)


def _value(layer: ConfigLayer, section: str, key: str) -> Any:
    keys = layer.values.get(section)
    return keys.get(key) if isinstance(keys, dict) else None


def _anchor_paths(values: dict[str, Any], folder: Path) -> None:
    """Look for a relative path beside the file that names it, before the working directory."""

    def anchor(section: Any, is_a_path: Callable[[str], bool], inside: str = "") -> None:
        for key, path in section.items() if isinstance(section, dict) else ():
            if is_a_path(key) and isinstance(path, str):
                beside = folder / Path(path).expanduser()
                if (beside / inside).exists() or (not inside and glob.glob(str(beside))):
                    section[key] = str(beside.absolute())

    anchor(values, lambda key: key == "initial_checkpoint")
    anchor(values.get("data"), lambda key: key.endswith(("path", "dataset")))
    anchor(values.get("model"), lambda key: key == "name", inside="config.json")
    anchor(values.get("model"), lambda key: key == "pretrained")
