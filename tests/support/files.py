"""Reading a run's files as a strict parser would."""

import json
from pathlib import Path


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def read_json(path):
    return json.loads(Path(path).read_text(), parse_constant=_refuse)


def read_rows(path):
    lines = Path(path).read_text().splitlines()
    return [json.loads(line, parse_constant=_refuse) for line in lines]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
