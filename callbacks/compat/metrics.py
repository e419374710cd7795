"""A model's metrics: which of them are means, and which way each is better."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Mapping

from ..core.by_value import is_users_function
from ..core.directions import infer_mode
from .version import IS_KERAS_2, keras

_CONTAINERS = (
    ("compiled_loss", "compiled_metrics") if IS_KERAS_2 else ("_compile_loss", "_compile_metrics")
)


def containers(model: Any) -> list[Any]:
    """Return the holders of the compiled losses and metrics, which build them at first use."""
    found = (getattr(model, name, None) for name in _CONTAINERS)
    return [container for container in found if container is not None]


def is_built(container: Any) -> bool:
    return bool(container._built if IS_KERAS_2 else container.built)


def all_metrics(model: Any) -> list[Any]:
    """Return each metric once, also those that an overridden `metrics` property leaves out."""
    waiting = [*model.metrics, *containers(model), getattr(model, "_loss_tracker", None)]
    if IS_KERAS_2:
        waiting.append(getattr(model.compiled_loss, "_loss_metric", None))
    found: dict[int, Any] = {}
    for metric in waiting:  # It grows as nested metrics are found.
        if metric is not None and id(metric) not in found:
            found[id(metric)] = metric
            waiting.extend(getattr(metric, "metrics", ()))
    return [metric for metric in found.values() if isinstance(metric, keras.metrics.Metric)]


def reset_unbuilt_loss(model: Any) -> None:
    """Reset the mean of the loss on Keras 2.6.

    At an epoch's start, Keras 2.6 does not reset the mean of a loss that is not built yet.
    """
    is_unbuilt = IS_KERAS_2 and model.compiled_loss and not is_built(model.compiled_loss)
    if is_unbuilt and type(model).metrics is keras.Model.metrics:
        model.compiled_loss._loss_metric.reset_state()


def output_losses(model: Any) -> list[Any]:
    """Return the mean of each output's loss, which Keras 3 keeps where there are several."""
    return list(getattr(getattr(model, "_compile_loss", None), "metrics", ()))


def is_mean(metric: Any) -> bool:
    """Return whether the result is a total over a count. RMSE inherits from Mean, and is not."""
    mean = keras.metrics.Mean
    return isinstance(metric, mean) and type(metric).result is mean.result


def metric_named(key: str, metrics: Iterable[Any]) -> Any:
    """Return the metric that a log key most likely reports, or None.

    With several outputs, Keras puts the output's name before the metric's.
    """
    named = [m for m in metrics if key == m.name or key.endswith(f"_{m.name}")]
    exact_or_compiled = [m for m in named if key == m.name or m.name != "loss"]
    return max(exact_or_compiled, key=lambda metric: len(metric.name), default=None)


def metrics_by_key(model: Any) -> dict[str, Any]:
    """Return the model's metrics by the keys that they will be logged under.

    A metric that is not built yet is as `compile` was given it: an object, a function or a name.
    """
    if not isinstance(model, keras.Model):
        return {}
    found = {each.name: each for each in all_metrics(model) if each not in containers(model)}
    held = getattr(model, _CONTAINERS[1], None)
    compiled = [getattr(held, name, None) for name in ("_user_metrics", "_user_weighted_metrics")]
    outputs = list(getattr(model, "output_names", None) or ())
    for output, given in _leaves(compiled):
        name = getattr(given, "name", None) or getattr(given, "__name__", given)
        owners = [output] if output else outputs if len(outputs) > 1 else []
        keys = [str(name), *(f"{each}_{name}" for each in owners)]
        found = {**dict.fromkeys(keys, given), **found}
    return found


def mode_of(key: str, model: Any) -> str | None:
    """Return "max" or "min" for a key without `val_`; None if neither Keras nor its name tells."""
    metric = metrics_by_key(model).get(key)
    if isinstance(metric, keras.losses.Loss) or _is_a_loss_of_keras(metric):
        return "min"
    # A subclass with its own `result` may compute the opposite of what it has inherited from.
    is_changed = is_users_function(getattr(metric, "result", None))
    direction = None if is_changed else getattr(metric, "_direction", None)
    return {"up": "max", "down": "min"}.get(direction or "") or infer_mode(key)


def _is_a_loss_of_keras(function: Any) -> bool:
    return (
        callable(function)
        and getattr(keras.losses, getattr(function, "__name__", ""), 0) is function
    )


def _leaves(given: Any, output: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each metric of nested lists and dicts, with the name of its output if it has one."""
    if isinstance(given, Mapping):
        for name, each in given.items():
            yield from _leaves(each, str(name))
    elif isinstance(given, (list, tuple)):
        for each in given:
            yield from _leaves(each, output)
    elif given is not None:
        yield output, given
