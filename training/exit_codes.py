"""The exit codes of a run that did not finish, apart from those of signals."""

FAILED, BAD_INPUT, DIVERGED = 1, 2, 3
