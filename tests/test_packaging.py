import re
import subprocess
import sys

from tests.support.processes import ROOT

PACKAGES = """
from setuptools import Distribution
found = Distribution()
found.parse_config_files()
found.set_defaults()
print(*found.packages)
"""


def test_setuptools_finds_every_folder_of_source_and_no_other():
    found = subprocess.check_output([sys.executable, "-c", PACKAGES], cwd=ROOT, text=True).split()
    folders = {
        path.parent.relative_to(ROOT)
        for top in ("callbacks", "training", "configs")
        for path in (ROOT / top).rglob("*")
        if path.suffix in (".py", ".yml")
    }
    assert set(found) == {".".join(("fitrig", *folder.parts)) for folder in folders}


def test_constraints_are_plain_pins():
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if line[0] != "#"]
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+(; .+)?", line) for line in lines)
