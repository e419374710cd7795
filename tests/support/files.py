"""Reading a run's files as a strict parser would."""

import json
import re
from pathlib import Path


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def read_json(path):
    return json.loads(Path(path).read_text(), parse_constant=_refuse)


def read_rows(path):
    lines = Path(path).read_text().splitlines()
    return [json.loads(line, parse_constant=_refuse) for line in lines]


def read_values(path):
    """Returns the rows of metrics.jsonl as a sink gets them, without their kind and time."""
    own = ("kind", "unix_seconds")
    return [{key: row[key] for key in row if key not in own} for row in read_rows(path)]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def saved_weights(path):
    """Returns what a checkpoint holds for the layers, by its place in the file."""
    import h5py

    found = {}
    with h5py.File(path) as file:
        file["layers"].visititems(
            lambda name, item: found.update({name: item[()]} if hasattr(item, "shape") else {})
        )
    return found


def step_in_name(path):
    found = re.fullmatch(r"step_(\d{8,})(_epoch_[\d.]+)?(\.weights\.h5|\.h5|\.orbax)", path.name)
    return found and int(found[1])


def list_checkpoints(folder):
    """Returns the files that are named as the manual says, in order of step."""
    return sorted(
        (p for p in Path(folder).glob("step_*") if step_in_name(p) is not None), key=step_in_name
    )
