"""Reads back what the real W&B client wrote for an offline run."""

import json
import struct
from pathlib import Path

_BLOCK, _FILE_HEADER, _RECORD_HEADER = 32768, 7, 7
_WHOLE, _LAST = 1, 4


class OfflineRun:
    def __init__(self, path):
        self.history, self.summary, self.config, self.axes = [], {}, {}, {}
        self.run, self.exit_code, self.artifacts = None, None, []
        self.is_preempted = False
        for record in _records(path):
            kind = record.WhichOneof("record_type")
            if kind == "history":
                row = _items(record.history.item)
                self.history.append({k: v for k, v in row.items() if not k.startswith("_")})
            elif kind == "summary":
                self.summary.update(_items(record.summary.update))
            elif kind == "config":
                self.config.update(_items(record.config.update))
            elif kind == "run":
                self.run = record.run
                self.config.update(_items(record.run.config.update))
            elif kind == "metric":
                self.axes[record.metric.name] = record.metric.step_metric
            elif kind == "exit":
                self.exit_code = record.exit.exit_code
            elif kind == "preempting":
                self.is_preempted = True
            elif kind == "artifact":
                self.artifacts.append(record.artifact)

    def column(self, key):
        return [row[key] for row in self.history if key in row]


def offline_runs(folder="."):
    """Returns the finished runs under a folder, oldest first."""
    paths = Path(folder).glob("wandb/offline-run-*/*.wandb")
    return [OfflineRun(path) for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns)]


def finished_run():
    """Finishes the active run, and returns the only run there is."""
    import wandb

    wandb.finish()
    wandb.teardown()
    (run,) = offline_runs()
    return run


def _items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(path):
    """The file is a header and then a LevelDB log of protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts = path.read_bytes(), _FILE_HEADER, b""
    while at + _RECORD_HEADER <= len(data):
        if _BLOCK - at % _BLOCK < _RECORD_HEADER:
            at += _BLOCK - at % _BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        at += _RECORD_HEADER + length
        if at > len(data):
            return
        parts += data[at - length : at]
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(parts)
            parts = b""
