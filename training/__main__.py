"""`python -m fitrig.training` is the `fitrig` command."""

from .cli.main import main

main()
