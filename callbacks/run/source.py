"""Where a run came from: the commit, the changes to it, the command, the host and the packages."""

from __future__ import annotations

import functools
import importlib.metadata
import socket
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

from ..core.secrets import without_secrets
from ..storage.files import read_if_present, write_bytes
from ..storage.run_directory import RunDirectory
from ..storage.set_aside import unused_place

_SECONDS_FOR_GIT = 10
_LONGEST_DIFF = 2**20


def record_source(directory: RunDirectory) -> dict[str, Any]:
    """Write the diff and the packages under `source/`, and return the summary's `source`.

    A file that differs from an earlier start's goes in a numbered folder beside that file.
    """
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    is_users = script is not None and "-packages" not in script and not _is_installed(script)
    commit, diff = _state_of_repository(
        Path(script if is_users and script else "x").absolute().parent
    )
    command = list(getattr(sys, "orig_argv", None) or [sys.executable, *sys.argv])
    files = {"changes.diff": diff, "packages.txt": _packages()}
    for name, text in without_secrets(files, directory.given_config).items():
        content = text.encode(errors="replace")
        earlier = map(read_if_present, directory.source.rglob(name))
        if content and content not in earlier:
            directory.check_ownership()
            write_bytes(unused_place(directory.source, name), content)
    source = {
        "commit": commit,
        "dirty": commit and bool(diff),
        "command": command,
        "host": socket.gethostname(),
        "started": datetime.now().astimezone().isoformat(timespec="seconds"),
    }
    hidden: dict[str, Any] = without_secrets(source, directory.given_config)
    return hidden


def _is_installed(script: str) -> bool:
    """Return whether a script is a command that pip has put beside Python, such as `fitrig`."""
    return Path(script).parent == Path(sys.executable).parent


@functools.lru_cache(maxsize=None)  # The code that is running stays as it was imported.
def _state_of_repository(folder: Path) -> tuple[str | None, str]:
    """Return the commit that is checked out, if any, and the diff of the tracked files."""
    commit = _git(folder, "rev-parse", "HEAD").strip()
    diff = commit and _git(folder, "diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD")
    if len(diff) > _LONGEST_DIFF:
        diff = diff[:_LONGEST_DIFF].rpartition("\n")[0] + "\n(The rest is left out.)\n"
    return commit or None, diff


def _git(folder: Path, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(command, capture_output=True, check=True, timeout=_SECONDS_FOR_GIT)
    except (OSError, subprocess.SubprocessError):  # No git, no repository, or no commit yet.
        return ""
    return done.stdout.decode(errors="replace")


@functools.lru_cache(maxsize=None)
def _packages() -> str:
    found = (each.metadata for each in importlib.metadata.distributions())
    # Of two with one name, Python imports the first on its path.
    versions = {each["Name"]: each["Version"] for each in reversed(list(found)) if each["Name"]}
    return "".join(f"{name}=={versions[name]}\n" for name in sorted(versions, key=str.lower))
