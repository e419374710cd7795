"""Writing runs and sweeps by hand, and reading a report back without a browser."""

import json
from html.parser import HTMLParser
from pathlib import Path

from fitrig.callbacks.storage import json_files
from fitrig.callbacks.storage.yaml_text import to_yaml
from fitrig.training.reporting.page.report import write_report

ACCURACY = {"metric": "accuracy", "mode": "max", "target": 0.9}


def write_run(folder, config=None, steps=(), metrics=(), validation=(), **summary):
    folder = Path(folder)
    folder.mkdir(parents=True)
    summary = {"format_version": 1, "status": "finished", **summary}
    (folder / "summary.json").write_text(json_files.dumps(summary))
    (folder / "config.yml").write_text(to_yaml(config or {}))
    for name, rows in {"steps": steps, "metrics": metrics, "validation": validation}.items():
        if rows:
            lines = "".join(f"{json_files.dumps(row)}\n" for row in rows)
            (folder / f"{name}.jsonl").write_text(lines)
    return folder


def losses(values):
    return [{"step": step, "loss": value, "lr": 0.1} for step, value in enumerate(values, 1)]


def checkpoint(at_epoch, accuracy, **fields):
    """Returns a row of validation.jsonl, at 10 steps an epoch."""
    place = {"checkpoint": f"checkpoints/{at_epoch}.h5", "step": 10 * at_epoch, "epoch": at_epoch}
    return {**place, "metrics": {"accuracy": accuracy}, **fields}


def trial(number, value, parameters, state="finished", error=None):
    fields = {"state": state, "value": value, "parameters": parameters, "error": error}
    return {"number": number, "run_dir": f"../trial_{number}", **fields}


def write_sweep(trials, objective="val_accuracy", goal="maximize", **fields):
    record = {"format_version": 1, "name": "search", "method": "random", "trials": trials}
    record |= {"objective": {"name": objective, "goal": goal}, **fields}
    Path("sweep").mkdir()
    Path("sweep/sweep.json").write_text(json_files.dumps(record))
    return "sweep"


def page_of(*sources):
    return Page(write_report(sources))


class Page(HTMLParser):
    """A report's tiles by their label, and its charts and tables by their card's title."""

    def __init__(self, path):
        super().__init__()
        self.tiles, self.charts, self.tables, self.notices, self.links = {}, {}, {}, [], []
        self._text, self._title, self._label, self._attributes = "", None, None, {}
        self.source = Path(path).read_text()
        self.feed(self.source[self.source.index("<main>") : self.source.index("</main>")])

    def trace(self, title, name):
        (found,) = (trace for trace in self.charts[title]["data"] if trace.get("name") == name)
        return found["x"], found["y"]

    def handle_starttag(self, tag, attrs):
        if tag in ("h3", "dt", "dd", "td", "th", "p", "script"):
            self._text, self._attributes = "", dict(attrs)
        elif tag == "tr":
            self.tables.setdefault(self._title, []).append([])
        elif tag == "a":
            self.links.append(dict(attrs)["href"])

    def handle_data(self, data):
        self._text += data

    def handle_endtag(self, tag):
        if tag == "h3":
            self._title = self._text
        elif tag == "dt":
            self._label = self._text
        elif tag == "dd":
            self.tiles.setdefault(self._label, []).append(self._text)
        elif tag in ("td", "th"):
            self.tables[self._title][-1].append(self._text)
        elif tag == "script":
            self.charts[self._title] = json.loads(self._text)
        elif tag == "p" and "notice" in self._attributes.get("class", ""):
            self.notices.append(self._text)
