"""Taking a model's state at one step, in a form that can be written while training goes on."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any, Callable, Container, Iterator, Mapping, NamedTuple

import numpy as np
import psutil

from ..backends import device, variables
from ..backends.copies import Copier
from ..compat.layers import is_variable
from ..compat.optimizers import moving_averages
from ..compat.saving import StockLayout, saved_weights, stock_layout
from ..compat.version import IS_KERAS_2
from ..core.errors import BadInputError
from .format import FORMAT_VERSION, GROUP, TRAINABLE_FORMAT_VERSION, encode
from .frozen import FrozenWeights, lora_parts
from .writer import FileImage, Shapes

# The groups of variables that must be finite.
CHECKED_GROUPS = ("model", "optimizer", "nested_optimizer")

_SLICE = 2**20
# For the metadata, whose size is not known beforehand. Memory that is never touched costs nothing.
_ROOM = 2**26


class NonFiniteStateError(FloatingPointError):
    """A checkpoint was not written, because a variable in it is not finite."""


class _Plan(NamedTuple):
    """Where each value of a model comes from, and what it is checked for.

    Attributes:
        is_computed: Whether a layer saves values that it computes, so that the plan goes stale.
        is_written_by_keras: Whether `save_weights` must write Keras's part of the file, which it
            does on the training thread.
        adapters: With frozen weights apart: the `merged` kernels, and the `trainable` variables.
    """

    signature: list[int]
    groups: dict[str, dict[str, Any]]
    sources: dict[str, Any]
    shapes: Shapes
    variable_shapes: dict[str, list[list[int]]]
    checked: dict[str, Any]
    is_computed: bool
    is_written_by_keras: bool
    adapters: dict[str, Any]

    def without(self, names: Container[str]) -> _Plan:
        shapes, checked = (
            {name: each for name, each in part.items() if name not in names}
            for part in (self.shapes, self.checked)
        )
        return self._replace(shapes=shapes, checked=checked)


class Snapshots:
    """Takes snapshots of one model. Each snapshot reuses the memory of the previous snapshot.

    Args:
        writes: Whether this worker writes the files. If not, it only sends its shards.
        frozen: If given, it stores the frozen weights, and the snapshots leave those out.
    """

    def __init__(self, writes: bool = True, frozen: FrozenWeights | None = None) -> None:
        self._writes, self._frozen = writes, frozen
        self._plan: _Plan | None = None
        self._image: FileImage | None = None
        self._copier = Copier()

    @property
    def holds_device_memory(self) -> bool:
        """Whether the latest snapshot has yet to leave the accelerator."""
        return self._copier.holds_device_memory

    def prepare(self, model: Any) -> Callable[[], None]:
        """Find the model's values. Return a function that gets the first snapshot's memory ready.

        That function may run on another thread, and must have ended before `take`.
        """
        self._plan = _make_plan(model, {}, self._frozen is not None)
        plan = self._plan.without(self._left_out(model, self._plan))

        def lay_out() -> None:
            if self._writes and not plan.is_written_by_keras:
                self._reused_image(plan, 0).touch()

        return lay_out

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
            or plan.signature != _signature(model, self._frozen is not None)
        ):
            plan = _make_plan(model, averages, self._frozen is not None)
            self._plan = None if averages else plan
        if plan.adapters:
            left_out = self._left_out(model, plan)
            plan, metadata = (
                plan.without(left_out),
                {**metadata, **plan.adapters, "frozen": left_out},
            )
        if not self._writes:
            for value in (variables.native(plan.sources[name]) for name in plan.shapes):
                if device.is_spread(value):
                    variables.view(value)
            return lambda: None
        arrays: list[Any] = []
        encoded = {**encode(dict(metadata), arrays), "variables": plan.variable_shapes}
        text = json.dumps(encoded, allow_nan=False).encode()
        more = {array_path(position): array for position, array in enumerate(arrays)}
        sources, shapes, room = plan.sources, plan.shapes, FileImage.room_for(text, more)
        if plan.is_written_by_keras:
            shapes = {name: each for name, each in shapes.items() if name.startswith(f"{GROUP}/")}
            with _averages_in_place(model, averages):
                image = FileImage({}, shapes, room, base=saved_weights(model))
        else:
            image = self._reused_image(plan, room)
        image.set_metadata(text, more)
        finish_copying = self._copy({name: sources[name] for name in shapes}, image)
        # The values that only Keras's part holds must be checked before training changes them.
        in_keras_part = {name: v for name, v in plan.checked.items() if name not in shapes}
        diverged = _first_not_finite(in_keras_part, lambda name: variables.view(sources[name]))
        in_image = {name: v for name, v in plan.checked.items() if name in shapes}

        def write() -> None:
            finish_copying()
            variable = diverged or _first_not_finite(in_image, image.arrays.__getitem__)
            if variable is not None:
                raise NonFiniteStateError(variable)
            image.write(path)

        return write

    def _left_out(self, model: Any, plan: _Plan) -> dict[str, Any]:
        return self._frozen.left_out(model, plan.sources) if self._frozen and plan.adapters else {}

    def _copy(self, sources: Mapping[str, Any], image: FileImage) -> Callable[[], None]:
        """Copy values into the image. Return a function that waits for an accelerator's values."""
        values = {name: variables.native(source) for name, source in sources.items()}
        later = [name for name, value in values.items() if device.can_copy_later(value)]
        copies = self._copier.start([values[name] for name in later])
        for name in () if copies is None else later:
            del values[name]
        for name, array in zip(values, variables.views(values.values())):
            np.copyto(image.arrays[name], array)

        def finish() -> None:
            for position, array in enumerate(copies or ()):
                np.copyto(image.arrays[later[position]], array)

        return finish

    def _reused_image(self, plan: _Plan, room: int) -> FileImage:
        if self._image is None or self._image.shapes != plan.shapes or self._image.room < room:
            self._image = None  # Let go of the old one first.
            version = TRAINABLE_FORMAT_VERSION if plan.adapters else FORMAT_VERSION
            self._image = FileImage(plan.groups, plan.shapes, room + _ROOM, version)
        return self._image


def refuse_if_too_large(model: Any) -> None:
    """Raise if the host has no room for a snapshot of JAX's state, shards and all."""
    held = (each for group in variables.state_variables(model).values() for each in group)
    size = sum(variables.native(each).nbytes for each in held)
    available = psutil.virtual_memory().available
    if size > available:
        raise BadInputError(
            f"A checkpoint takes {size / 1e9:.3g} GB, and this host has {available / 1e9:.3g} GB "
            "of memory free. Set checkpoint_format to 'orbax', with which each host saves only "
            "its own shards."
        )


def write_weights(model: Any, metadata: Mapping[str, Any], path: Path) -> None:
    """Write a checkpoint of the weights alone, such as an average. No run can resume from it."""
    text = json.dumps({**metadata, "resumable": False}, allow_nan=False).encode()
    image = FileImage({}, {}, FileImage.room_for(text, {}), base=saved_weights(model))
    image.set_metadata(text, {})
    image.write(path)


def variable_path(group: str, position: int) -> str:
    return f"{GROUP}/variables/{group}/{position}"


def array_path(position: int) -> str:
    return f"{GROUP}/arrays/{position}"


def _signature(model: Any, is_frozen_apart: bool) -> list[int]:
    flags = [each.trainable for each in model.weights] if is_frozen_apart else []
    return [*variables.signature(model), *flags]


def _make_plan(model: Any, averages: Mapping[int, Any], is_frozen_apart: bool) -> _Plan:
    found: StockLayout | None
    if IS_KERAS_2:
        weights = (weight for layer in model.layers for weight in layer.weights)
        found = StockLayout({}, {f"layers/{i}": weight for i, weight in enumerate(weights)})
    else:
        found = stock_layout(model)
    # Where it is not known what Keras saves, fitrig's own group holds every variable too.
    stock = found or StockLayout({}, {})
    sources = {name: averages.get(id(value), value) for name, value in stock.datasets.items()}
    sums = lora_parts(model, sources) if is_frozen_apart else {}
    sources = {name: source for name, source in sources.items() if name not in sums}
    is_computed = not all(map(is_variable, sources.values()))
    paths = {id(source): name for name, source in sources.items()}
    shapes, checked = {}, {}
    for group, members in variables.state_variables(model).items():
        shapes[group] = [list(variable.shape) for variable in members]
        for position, variable in enumerate(members):
            # Such as random state, and the kernel and the adapters that LoRA saves as their sum.
            name = paths.get(id(variable), variable_path(group, position))
            sources[name], paths[id(variable)] = variable, name
            if group in CHECKED_GROUPS:
                checked[name] = variable
    layout = {name: variables.shape_and_type(source) for name, source in sources.items()}
    has_text = any(dtype.kind in "OSU" for _, dtype in layout.values())
    by_keras = IS_KERAS_2 or found is None or has_text
    adapters = _adapters(model, sums, paths, averages) if is_frozen_apart and not by_keras else {}
    signature = _signature(model, is_frozen_apart)
    return _Plan(
        signature, stock.groups, sources, layout, shapes, checked, is_computed, by_keras, adapters
    )


def _adapters(
    model: Any, sums: Mapping[str, Any], paths: Mapping[int, str], averages: Mapping[int, Any]
) -> dict[str, Any]:
    """Return the metadata that names the datasets of LoRA's parts, and of each trained variable."""
    merged = {name: [*(paths[id(e)] for e in each[:3]), each[3]] for name, each in sums.items()}
    trainable: dict[str, str] = {}
    for variable in model.trainable_weights:
        name = variable.path + f"_{len(trainable)}" * (variable.path in trainable)
        trainable[name] = paths[id(averages.get(id(variable), variable))]
    return {"merged": merged, "trainable": trainable}


def _first_not_finite(checked: Mapping[str, Any], read: Callable[[str], Any]) -> str | None:
    """Return the name of the first variable that shows that training has diverged."""
    for name, variable in checked.items():
        values = read(name).reshape(-1)
        if "float" not in values.dtype.name:
            continue
        for start in range(0, len(values), _SLICE):
            part = values[start : start + _SLICE]
            # A mask or a running minimum may hold an infinity on purpose; a weight may not.
            if not np.isfinite(part).all() and (variable.trainable or np.isnan(part).any()):
                return str(getattr(variable, "path", variable.name))
    return None


@contextlib.contextmanager
def _averages_in_place(model: Any, averages: Mapping[int, Any]) -> Iterator[None]:
    held = [(w, np.array(variables.view(w))) for w in model.weights if id(w) in averages]
    try:
        for weight, _ in held:
            weight.assign(averages[id(weight)])
        yield
    finally:
        for weight, value in held:
            weight.assign(value)
