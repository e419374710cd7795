"""A model's metrics, and which of them are means."""

from __future__ import annotations

from typing import Any, Iterable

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
