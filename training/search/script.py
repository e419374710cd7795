"""The command of a trial that runs a script of the user's own."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...callbacks.core.errors import BadInputError
from ...callbacks.core.settings import RUN_DIR_VARIABLE
from .sweep_file import SweepFile

_DEFAULT_COMMAND = ("${interpreter}", "${program}", "${args}")
_CONFIGS = (".yml", ".yaml", ".json")
_MACRO = re.compile(r"\$\{(program|interpreter|envvar:(\w+))\}")

# The words that each of W&B's macros gives for one parameter.
_FLAGS: dict[str, Callable[[str, Any], list[str]]] = {
    "${args}": lambda name, value: [f"--{name}={value}"],
    "${args_no_equals}": lambda name, value: [f"--{name}", str(value)],
    "${args_no_hyphens}": lambda name, value: [f"{name}={value}"],
    "${args_append_hydra}": lambda name, value: [f"+{name}={value}"],
    "${args_override_hydra}": lambda name, value: [f"++{name}={value}"],
    "${args_no_boolean_flags}": lambda name, value: (
        [f"--{name}"] * value if isinstance(value, bool) else [f"--{name}={value}"]
    ),
}


def expanded(word: str, file: SweepFile, path: Path) -> str:
    """Fill in the macros that are the same for every trial."""

    def value(macro: re.Match[str]) -> str:
        if macro[2] == RUN_DIR_VARIABLE:
            return macro[0]
        own = {"program": file.program, "interpreter": sys.executable}
        found = own[macro[1]] if macro[2] is None else os.environ.get(macro[2])
        if found is None:
            raise BadInputError(f"{path}: its command has {macro[0]}, which is not set.")
        return found

    return _MACRO.sub(value, word)


def script_command(file: SweepFile, path: Path) -> tuple[str, ...] | None:
    """Return the command if it runs a script that exists, here or beside the sweep file."""
    command = file.command or (_DEFAULT_COMMAND if file.program else ())
    words = [expanded(word, file, path) for word in command if word != "${env}"]
    for place, word in enumerate(words):
        if word == "fitrig" or word.startswith("fitrig."):
            break
        if word.endswith(".py") or (word == file.program and not word.endswith(_CONFIGS)):
            for script in filter(Path.is_file, (Path(word), path.parent / word)):
                return (*words[:place], os.path.join(os.curdir, script), *words[place + 1 :])
    return None


def command_of_trial(
    command: Sequence[str], parameters: Mapping[str, Any], run_dir: str, json_file: Path
) -> list[str]:
    """Write the parameters as `wandb agent` does, so that a trial is the same under both."""
    words = []
    for word in command:
        if word in _FLAGS:
            words += [part for item in parameters.items() for part in _FLAGS[word](*item)]
        elif word == "${args_json}":
            words.append(json.dumps(parameters))
        elif word == "${args_json_file}":
            json_file.write_text(json.dumps(parameters), "utf-8")
            words.append(str(json_file))
        else:
            words.append(word.replace(f"${{envvar:{RUN_DIR_VARIABLE}}}", run_dir))
    return words
