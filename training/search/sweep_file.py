"""A sweep file, as W&B defines it, with its rule for ending trials early (hyperband)."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, field_validator, model_validator

from ... import configs
from ...callbacks.core.errors import BadInputError, did_you_mean
from ..fields.overrides import ConfigLayer, explain
from ..fields.sections import Count, Number, Section, key_error
from ..fields.yaml_files import read_yaml
from .parameters import Parameter


class Hyperband(Section):
    """The `early_terminate` section. An iteration is one validated checkpoint."""

    type: Literal["hyperband"]
    min_iter: Count | None = None
    max_iter: Count | None = None
    s: Count | None = None
    eta: Annotated[Number, Field(gt=1)] = 3
    strict: bool = False

    @model_validator(mode="after")
    def _has_brackets(self) -> Hyperband:
        if self.max_iter is None and self.min_iter is None:
            raise ValueError("needs min_iter, or max_iter and s")
        if self.max_iter is not None and self.s is None:
            raise ValueError("needs s, the number of brackets, beside max_iter")
        return self

    def is_bracket(self, iteration: int) -> bool:
        """Return whether trials are compared after this many iterations."""
        if self.max_iter is not None:
            return any(
                int(self.max_iter / self.eta ** (k + 1)) == iteration for k in range(self.s or 0)
            )
        bracket = float(self.min_iter or 1)
        while int(bracket) < iteration:
            bracket *= self.eta
        return int(bracket) == iteration

    def is_behind(self, costs: Sequence[float], others: Sequence[float]) -> bool:
        """Return whether a trial falls outside the best 1 / eta of those that got as far.

        Args:
            costs: Its cost after each iteration. Its best one counts or, if `strict`, its last.
            others: The other trials' costs after as many iterations.
        """
        ranked = sorted([costs[-1], *others])
        return (costs[-1] if self.strict else min(costs)) > ranked[int(len(ranked) / self.eta)]


class Metric(Section):
    name: str
    goal: Literal["maximize", "minimize"] | None = None
    target: Number | None = None
    impute: str | None = None
    impute_while_running: Any = None


class SweepFile(Section):
    """`parameters` are by dotted name. Keys that only W&B's server reads are let through."""

    method: Literal["grid", "random", "bayes"]
    parameters: dict[str, Parameter] = Field(min_length=1)
    metric: Metric | None = None
    early_terminate: Hyperband | None = None
    run_cap: Count | None = None
    command: list[str] = []  # noqa: RUF012
    program: str | None = None
    name: str | None = None
    description: str | None = None
    project: str | None = None
    entity: str | None = None
    controller: Any = None
    scheduler: Any = None
    job: str | None = None
    image_uri: str | None = None
    kind: str | None = None
    apiVersion: str | None = None

    @field_validator("command", mode="before")
    @classmethod
    def _words(cls, command: Any) -> Any:
        return [str(word) for word in command] if isinstance(command, list) else command

    @field_validator("parameters", mode="before")
    @classmethod
    def _flattened(cls, parameters: Any) -> Any:
        return dict(_leaves(parameters)) if isinstance(parameters, dict) else parameters

    @model_validator(mode="after")
    def _countable(self) -> SweepFile:
        for name, parameter in self.parameters.items() if self.method == "grid" else ():
            if parameter.choices is None:
                message = f"is grid, which needs values for {name}, not {parameter.distribution}"
                raise key_error("method", message)
        return self


def find_sweep_file(source: str) -> Path:
    folder = Path(configs.__file__).parent / "sweeps"
    packaged = {path.stem: path for path in folder.glob("*.yml")}
    if Path(source).expanduser().is_file():
        return Path(source).expanduser()
    if source in packaged:
        return packaged[source]
    raise BadInputError(
        f"{source!r} is neither a sweep file nor a packaged sweep ({', '.join(packaged)})."
        + did_you_mean(source, packaged)
    )


def read_sweep_file(path: Path) -> tuple[SweepFile, ConfigLayer]:
    """Return the sweep, and where each of its keys was written."""
    values, lines = read_yaml(path)
    values = {k: v for k, v in _with_underscores(values).items() if not k.startswith("x_")}
    layer = ConfigLayer(origins={(key,): str(path) for key in SweepFile.model_fields})
    seen: dict[tuple[str, ...], int] = {}
    for written, line in lines.items():
        key = _dotted(tuple(part.replace("-", "_") for part in written))
        if seen.setdefault(key, line) != line:
            raise BadInputError(f"{path}, line {line}: duplicate key {'.'.join(key)!r}.")
        layer.origins[key] = f"{path}, line {line}"
    try:
        return SweepFile.model_validate(values), layer
    except ValidationError as error:
        raise BadInputError(explain(error, layer)) from None


def as_written(file: SweepFile, path: Path) -> dict[str, Any]:
    """Return the parameters with any hyphens in their names, which a script's flags may have."""
    written = {
        name.replace("-", "_"): name for name, _ in _leaves(read_yaml(path)[0]["parameters"])
    }
    return {written[name]: parameter for name, parameter in file.parameters.items()}


def _with_underscores(keys: Mapping[Any, Any]) -> dict[str, Any]:
    """A parameter's `value` is the config's to read, and stays as it is."""
    return {
        str(key).replace("-", "_"): (
            _with_underscores(value) if isinstance(value, dict) and key != "value" else value
        )
        for key, value in keys.items()
    }


def _leaves(parameters: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, keys in parameters.items():
        if isinstance(keys, dict) and isinstance(keys.get("parameters"), dict):
            yield from _leaves(keys["parameters"], f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", keys


def _dotted(key: tuple[str, ...]) -> tuple[str, ...]:
    """Return the path of a nested parameter's key as it is once the nesting is flattened."""
    while key[0] == "parameters" and len(key) > 3 and key[2] == "parameters":
        key = (key[0], f"{key[1]}.{key[3]}", *key[4:])
    return key
