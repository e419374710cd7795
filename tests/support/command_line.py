"""The `fitrig` command inside the test's process, which spares it the start of TensorFlow."""

import sys
from unittest import mock

import pytest

from fitrig.training.cli.main import main


def run_here(*arguments):
    """Returns the exit code."""
    with mock.patch.object(sys, "argv", ["fitrig", *arguments]), pytest.raises(SystemExit) as stop:
        main()
    return stop.value.code
