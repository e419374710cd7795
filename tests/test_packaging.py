import configparser
import re

from tests.support.processes import ROOT


def test_every_folder_of_source_is_a_listed_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    folders = {
        path.parent.relative_to(ROOT)
        for top in ("callbacks", "training", "configs")
        for path in (ROOT / top).rglob("*.py")
    }
    assert set(setup["options"]["packages"].split()) == {
        ".".join(("fitrig", *folder.parts)) for folder in folders
    }


def test_constraints_are_plain_pins():
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if line[0] != "#"]
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+(; .+)?", line) for line in lines)
