"""fitrig-light: the same source as fitrig, without the packages that its extras can bring."""

import configparser
import re
from pathlib import Path

from setuptools import find_namespace_packages, setup

LEFT_TO_EXTRAS = ("harness", "report", "tensorboard", "wandb")

full = configparser.ConfigParser()
full.read(Path(__file__).parent.parent / "setup.cfg")


def lines(section: str, key: str) -> list[str]:
    return full[section][key].strip().splitlines()


def package_in(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


extras = {name: lines("options.extras_require", name) for name in full["options.extras_require"]}
left_out = {package_in(each) for name in LEFT_TO_EXTRAS for each in extras[name]}
folders = dict(re.split(r" *= *", line) for line in lines("options", "package_dir"))

setup(
    name="fitrig-light",
    version=full["metadata"]["version"],
    description=full["metadata"]["description"],
    python_requires=">=3.10",
    package_dir={package: f"../{folder}" for package, folder in folders.items()},
    packages=[
        ".".join(filter(None, (package, below)))
        for package, folder in folders.items()
        for below in ("", *find_namespace_packages(f"../{folder}", exclude=["*__pycache__"]))
    ],
    package_data={"": full["options.package_data"]["*"].split(", ")},
    install_requires=[
        each for each in lines("options", "install_requires") if package_in(each) not in left_out
    ],
    extras_require=extras,
    entry_points={"console_scripts": lines("options.entry_points", "console_scripts")},
)
