"""These tests need an environment of their own, so they run only when they are named."""

from pathlib import Path

_HERE = Path(__file__).resolve().parent


def pytest_ignore_collect(config):
    start = config.invocation_params.dir
    named = ((start / argument.partition("::")[0]).resolve() for argument in config.args)
    return None if any(path.is_relative_to(_HERE) for path in named) else True
