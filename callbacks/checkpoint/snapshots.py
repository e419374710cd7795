"""Taking a model's state at one step, in a form that can be written while training goes on."""

from __future__ import annotations

import json
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple

import h5py
import numpy as np

from ..backends import variables
from ..compat.layers import is_variable
from ..compat.optimizers import moving_averages
from ..compat.saving import StockLayout, saved_weights, stock_layout
from ..compat.version import IS_KERAS_2
from ..storage.files import replacing, write_large
from .format import BLANK_CHECKSUM, CHECKSUM, GROUP, METADATA, checksum_of, encode
from .writer import FileImage, Shapes, add_datasets

_SLICE = 2**20


class NonFiniteStateError(FloatingPointError):
    """A checkpoint was not written, because a variable in it is not finite."""


class _Plan(NamedTuple):
    """Where each value of a model comes from, and what it is checked for."""

    signature: list[int]
    groups: dict[str, dict[str, Any]]
    sources: dict[str, Any]
    shapes: Shapes
    variable_shapes: dict[str, list[list[int]]]
    checked: dict[str, Any]
    is_computed: bool


class Snapshots:
    """Takes snapshots of one model, each into the memory of the one before."""

    def __init__(self) -> None:
        self._plan: _Plan | None = None
        self._image: FileImage | None = None

    def take(
        self, model: Any, metadata: Mapping[str, Any], path: Path, final: bool
    ) -> Callable[[], None]:
        """Copy the state. Return the function that checks it and writes it to `path`.

        Args:
            model: The model.
            metadata: What else to keep.
            path: The file.
            final: Whether `fit` is about to end, and so to put moving averages in the weights.
        """
        averages = moving_averages(model) if final else {}
        plan = self._plan
        if (
            plan is None
            or averages
            or plan.is_computed
            or plan.signature != variables.signature(model)
        ):
            plan = _make_plan(model, averages)
            self._plan = None if averages else plan
        arrays: list[Any] = []
        encoded = {**encode(dict(metadata), arrays), "variables": plan.variable_shapes}
        text = json.dumps(encoded, allow_nan=False).encode()
        more = {array_path(position): array for position, array in enumerate(arrays)}
        sources = {**plan.sources, **more}
        shapes = {**plan.shapes, **{name: (a.shape, a.dtype) for name, a in more.items()}}
        if IS_KERAS_2 or any(dtype.kind in "OSU" for _, dtype in shapes.values()):
            written: Future[None] = Future()  # Its caller expects to hear of divergence later.
            try:
                _write_now(model, plan, sources, text, path)
                written.set_result(None)
            except NonFiniteStateError as error:
                written.set_exception(error)
            return written.result
        if self._image is None or self._image.shapes != shapes or self._image.room < len(text):
            self._image = None  # Let go of the old one first.
            self._image = FileImage(plan.groups, shapes, 2 * len(text))
        image, checked = self._image, plan.checked
        for name, values in zip(sources, variables.views(sources.values())):
            np.copyto(image.arrays[name], values)
        image.set_metadata(text)

        def write() -> None:
            _check(checked, image.arrays.__getitem__)
            with replacing(path) as partial:
                image.write(partial)

        return write


def variable_path(group: str, position: int) -> str:
    return f"{GROUP}/variables/{group}/{position}"


def array_path(position: int) -> str:
    return f"{GROUP}/arrays/{position}"


def _make_plan(model: Any, averages: Mapping[int, Any]) -> _Plan:
    if IS_KERAS_2:
        weights = (weight for layer in model.layers for weight in layer.weights)
        stock = StockLayout({}, {f"layers/{i}": weight for i, weight in enumerate(weights)})
    else:
        stock = stock_layout(model)
    sources = {name: averages.get(id(value), value) for name, value in stock.datasets.items()}
    is_computed = not all(map(is_variable, sources.values()))
    paths = {id(source): name for name, source in sources.items()}
    shapes, checked = {}, {}
    for group, members in variables.state_variables(model).items():
        shapes[group] = [list(variable.shape) for variable in members]
        for position, variable in enumerate(members):
            # Such as random state, and the kernel and the adapters that LoRA saves as their sum.
            name = paths.get(id(variable), variable_path(group, position))
            sources[name] = variable
            if group in ("model", "optimizer", "nested_optimizer"):
                checked[name] = variable
    layout = {name: variables.shape_and_type(source) for name, source in sources.items()}
    signature = variables.signature(model)
    return _Plan(signature, stock.groups, sources, layout, shapes, checked, is_computed)


def _check(checked: Mapping[str, Any], read: Callable[[str], Any]) -> None:
    for name, variable in checked.items():
        values = read(name).reshape(-1)
        if "float" not in values.dtype.name:
            continue
        for start in range(0, len(values), _SLICE):
            part = values[start : start + _SLICE]
            # A mask or a running minimum may hold an infinity on purpose; a weight may not.
            if not np.isfinite(part).all() and (variable.trainable or np.isnan(part).any()):
                raise NonFiniteStateError(getattr(variable, "path", variable.name))


def _write_now(
    model: Any, plan: _Plan, sources: Mapping[str, Any], text: bytes, path: Path
) -> None:
    """Let Keras write the weights, on this thread, and add the rest to its file."""
    _check(plan.checked, lambda name: variables.view(sources[name]))
    own = {name: variables.view(v) for name, v in sources.items() if name.startswith(f"{GROUP}/")}
    shapes: Shapes = {name: (array.shape, array.dtype) for name, array in own.items()}
    parts = {**{name: array.tobytes() for name, array in own.items()}, METADATA: text}
    with replacing(path) as partial:
        content = saved_weights(model, partial)
        with h5py.File(content, "a") as file:
            offsets = add_datasets(file, shapes, len(text))
        for name, part in {**parts, CHECKSUM: BLANK_CHECKSUM}.items():
            content.seek(offsets[name])
            content.write(part)
        whole, at = content.getbuffer(), offsets[CHECKSUM]
        whole[at : at + len(BLANK_CHECKSUM)] = checksum_of(whole, at)
        write_large(partial, whole)
