"""A sweep file and the config that it names, checked against each other before any trial."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import random
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...callbacks.core.errors import BadInputError
from ...callbacks.core.messages import logger
from ..config.callbacks import CallbacksConfig
from ..config.loading import DEFAULT_RECIPE, load_config, recipes
from ..config.schema import Config
from ..fields.overrides import COMMAND_LINE, split_arguments
from .objective import Objective
from .script import expanded, script_command
from .sweep_file import SweepFile, as_written, find_sweep_file, read_sweep_file

_DEFAULT_TRIALS = 20
_SAMPLED_CONFIGS = 30
_THE_AGENTS = re.compile(r"\$\{(env|interpreter|args\w*)\}")
# A sweep is found again by its name, so the keys of `callbacks` enter that in a fixed order. Any
# other counts only once it is set.
_NAMING_KEYS = (
    *("log_every", "checkpoint_every", "keep_last", "keep_best", "monitor", "monitor_mode"),
    *("per_step", "flops_per_sample", "peak_flops", "tensorboard", "wandb", "wandb_params"),
    "compile_only",
)
_LATER_DATA_KEYS = ("encoding", "pixel_range")
_SET_BY_THE_SWEEP = ("run_dir", "run-dir", "resume", "callbacks.resume")


@dataclass(frozen=True)
class Plan:
    """All that decides a sweep.

    Attributes:
        name: Changes with the search or the config, so that only the same sweep is carried on.
        base: The config, and the flags that every trial gets; or else the script's command.
        runs_script: Whether the trials run a script of the user's own, and not `fitrig train`.
    """

    name: str
    file: SweepFile
    base: tuple[str, ...]
    objective: Objective
    runs_script: bool = False

    def arguments(self, parameters: Mapping[str, Any]) -> list[str]:
        return _arguments(self.base, parameters)

    def config(self, parameters: Mapping[str, Any]) -> Config:
        return _config(self.arguments(parameters))

    def settings(self, parameters: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return what it takes to run a trial again."""
        return parameters if self.runs_script else self.config(parameters).resolved()

    def trial_count(self, asked: int | None) -> int:
        file = self.file
        sizes = (len(parameter.choices or ()) for parameter in file.parameters.values())
        limits = [asked, file.run_cap, math.prod(sizes) if file.method == "grid" else None]
        return min((limit for limit in limits if limit), default=_DEFAULT_TRIALS)


def load_plan(source: str) -> Plan:
    path = find_sweep_file(source)
    file, layer = read_sweep_file(path)
    for name in file.parameters.keys() & set(_SET_BY_THE_SWEEP):
        raise BadInputError(f"{layer.origin(('parameters', name))}: {name} cannot be swept.")
    where = layer.origin(("metric", "name")) or str(path)
    if file.job and not (file.program or file.command):
        raise BadInputError(
            f"{layer.origin(('job',))}: only W&B Launch can run a job. For `fitrig sweep`, name a "
            "program or a command too."
        )
    command = script_command(file, path)
    if command is not None:
        file = file.model_copy(update={"parameters": as_written(file, path)})
        objective = Objective.of_script(file.metric, where)
        identity = [word for word in command if word != sys.executable]
        return Plan(_name(file, path, objective, identity), file, command, objective, True)
    base = _base(file, path)
    # A combination that cannot be used fails its own trial. If none can, the file is wrong.
    configs, problem = [], ""
    for parameters in _samples(file):
        try:
            configs.append(_config(_arguments(base, parameters)))
            break
        except BadInputError as error:
            problem = problem or str(error)
    if not configs:
        named = (name for name in file.parameters if f"'{name}'" in problem)
        where = layer.origin(("parameters", next(named, ""))) or str(path)
        raise BadInputError(problem.replace(COMMAND_LINE, where, 1))
    objective = Objective.of(file.metric, where, configs[0].validation)
    config = configs[0].resolved()
    section, defaults = config["callbacks"], CallbacksConfig().model_dump(mode="json")
    if section["checkpoint_every"] is None:  # A sweep's name spells this default out.
        section["checkpoint_every"] = "1ep"
    others = (key for key in section if section[key] != defaults[key])
    config["callbacks"] = {key: section[key] for key in (*_NAMING_KEYS, *others)}
    data = config["data"].items()
    config["data"] = {k: v for k, v in data if v is not None or k not in _LATER_DATA_KEYS}
    return Plan(_name(file, path, objective, config), file, base, objective)


def _name(file: SweepFile, path: Path, objective: Objective, trained: Any) -> str:
    search = file.model_dump(include={"method", "parameters", "early_terminate"})
    identity = json.dumps([search, objective, trained], default=str)
    label = re.sub(r"[^\w-]+", "-", file.name or path.stem).strip("-")[:60] or "sweep"
    return f"{label}-{hashlib.sha256(identity.encode()).hexdigest()[:6]}"


def grid_point(file: SweepFile, number: int) -> dict[str, Any]:
    """Return a grid's point. The last parameter changes fastest."""
    point = {}
    for name, parameter in reversed(file.parameters.items()):
        choices = parameter.choices or []
        number, position = divmod(number, len(choices))
        point[name] = choices[position]
    return dict(reversed(point.items()))


def _samples(file: SweepFile) -> Iterator[dict[str, Any]]:
    draw = random.Random(0).random
    for _ in range(_SAMPLED_CONFIGS):
        yield {name: parameter.at(draw()) for name, parameter in file.parameters.items()}


def _base(file: SweepFile, path: Path) -> tuple[str, ...]:
    """Return what follows `train` in the command. The command itself is never run."""
    words = [expanded(w, file, path) for w in file.command if not _THE_AGENTS.fullmatch(w)]
    if "train" in words:
        words = [word for word in words[words.index("train") + 1 :] if word != "--resume"]
    else:
        if file.program or words:
            logger.warning(
                "fitrig: %s names no script that exists, so each trial runs `fitrig train`.", path
            )
        words = [w for w in words if w in recipes() or w.endswith((".yml", ".yaml", ".json"))]
    plain, flags = split_arguments([w for w in words if w != "--"])
    if any(key == "workers" for key, _ in flags):
        raise BadInputError(
            f"{path}: a trial of fitrig sweep is one process. Use --jobs, not --workers."
        )
    if len(plain) > 1:
        raise BadInputError(f"{path}: its command names several configs: {', '.join(plain)}.")
    config = plain[0] if plain else DEFAULT_RECIPE
    with contextlib.suppress(OSError):
        if not Path(config).is_file() and (path.parent / config).is_file():
            config = str(path.parent / config)
    return (config, *(f"--{key}={text}" for key, text in flags if key not in _SET_BY_THE_SWEEP))


def _arguments(base: Sequence[str], parameters: Mapping[str, Any]) -> list[str]:
    """Write the flags as `wandb agent` does, so that a trial is the same under both."""
    return [*base, *(f"--{name}={value}" for name, value in parameters.items())]


def _config(arguments: Sequence[str]) -> Config:
    (source,), flags = split_arguments(arguments)
    return load_config(source, flags)
