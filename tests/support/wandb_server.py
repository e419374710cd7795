"""As much of W&B's server as its real client needs in order to go online, on loopback.

A run's history is a file of lines, which the client writes at offsets. This keeps a line that is
written again unchanged, as after a lost answer, once. Any other second write is a `clash`.
"""

import dataclasses
import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ENTITY = "team"


@dataclasses.dataclass
class ServedRun:
    id: str
    project: str
    name: str = None
    lines: dict = dataclasses.field(default_factory=dict)
    clashes: list = dataclasses.field(default_factory=list)
    stored_config: dict = dataclasses.field(default_factory=dict)
    summary: dict = dataclasses.field(default_factory=dict)
    files: dict = dataclasses.field(default_factory=dict)
    exit_code: int = None

    @property
    def history(self):
        assert not self.clashes
        assert sorted(self.lines) == list(range(len(self.lines)))
        return [json.loads(self.lines[offset]) for offset in range(len(self.lines))]

    @property
    def config(self):
        return {key: each["value"] for key, each in self.stored_config.items()}

    def points(self, key):
        return [(row.get("step"), row[key]) for row in self.history if key in row]

    def definitions(self):
        """Returns each key's axis, and whether it is hidden. Fields go by protobuf's numbers."""
        metrics = self.config["_wandb"].get("m", [])
        return {
            each["1"]: (
                metrics[each["5"] - 1]["1"] if "5" in each else None,
                2 in each.get("6", ()),
            )
            for each in metrics
            if "1" in each
        }

    def take(self, update):
        for name, part in (update.get("files") or {}).items():
            if name == "wandb-summary.json":
                self.summary = json.loads(part["content"][-1])
            if name == "wandb-history.jsonl":
                for offset, line in enumerate(part["content"], part["offset"]):
                    if self.lines.setdefault(offset, line) != line:
                        self.clashes.append((offset, line))
        if update.get("complete"):
            self.exit_code = update.get("exitcode", 0)

    def as_bucket(self):
        last = [self.lines[max(self.lines)]] if self.lines else []
        return {
            "id": self.id,
            "name": self.id,
            "displayName": self.name or self.id,
            "tags": [],
            "project": {"id": "1", "name": self.project, "entity": {"id": "1", "name": ENTITY}},
            "config": json.dumps(self.stored_config),
            "wandbConfig": json.dumps({"t": {}}),
            "summaryMetrics": json.dumps(self.summary),
            "historyLineCount": len(self.lines),
            "historyTail": json.dumps(last),
            "logLineCount": 0,
            "eventsLineCount": 0,
            "eventsTail": "[]",
        }


class WandbServer:
    def __init__(self):
        self.runs, self.views, self.alerts, self._lock = {}, {}, [], threading.Lock()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Request)
        self._http.answer, self._http.handle_error = self._answer, lambda *killed_client: None
        self.port = self._http.server_port
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    @property
    def run(self):
        (run,) = self.runs.values()
        return run

    def _answer(self, path, body):
        with self._lock:
            if path == "/graphql":
                asked = json.loads(body)
                return {"data": self._graphql(asked["query"], asked.get("variables") or {})}
            if found := re.fullmatch("/upload/([^/]+)/(.+)", path):
                self.runs[found[1]].files[found[2]] = body
            elif path.endswith("/file_stream"):
                self.runs[path.split("/")[-2]].take(json.loads(body))
            return {"exitcode": None, "limits": {}}

    def _graphql(self, query, given):
        if "upsertBucket(" in query:
            key = given.get("name") or given["id"]
            is_new = key not in self.runs
            run = self.runs.setdefault(key, ServedRun(key, given.get("project") or "uncategorized"))
            run.name = given.get("displayName") or run.name
            run.stored_config = json.loads(given.get("config") or "{}") or run.stored_config
            return {"upsertBucket": {"bucket": run.as_bucket(), "inserted": is_new}}
        if "historyTail" in query:
            run = self.runs.get(given["name"])
            project = {"id": "1", "name": "p", "entity": {"id": "1", "name": ENTITY}}
            return {"model": {**project, "bucket": run and run.as_bucket()}}
        if "createRunFiles(" in query:
            folder = f"http://127.0.0.1:{self.port}/upload/{given['run']}"
            files = [{"name": name, "uploadUrl": f"{folder}/{name}"} for name in given["files"]]
            return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        if "createArtifact(" in query:  # A table is one. The client is told that it is here.
            artifact = {"id": "1", "state": "COMMITTED", "artifactSequence": {"id": "1"}}
            return {"createArtifact": {"artifact": artifact}}
        if "notifyScriptableRunAlert(" in query:
            self.alerts.append((given["title"], given["severity"]))
            return {"notifyScriptableRunAlert": {"success": True}}
        if "upsertView(" in query:
            view = {**given, "id": given.get("id") or str(len(self.views) + 1)}
            self.views[view["id"]] = view
            return {"upsertView": {"view": view, "inserted": not given.get("id")}}
        if "allViews(" in query:
            return {"project": {"allViews": {"edges": [{"node": v} for v in self.views.values()]}}}
        viewer = {"id": "1", "entity": ENTITY, "username": "me", "flags": "{}"}
        return {
            "project": {"artifact": None},
            "viewer": {**viewer, "teams": {"edges": []}},
            "serverInfo": {"features": [], "cliVersionInfo": {"max_cli_version": "9.0.0"}},
        }


class _Request(BaseHTTPRequestHandler):
    def do_POST(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            return
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        answer = json.dumps(self.server.answer(self.path, body)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_PUT = do_POST

    def log_message(self, *arguments):
        pass


def variables_for(url):
    """Returns the environment in which W&B's client talks to a server on loopback."""
    return {"WANDB_BASE_URL": url, "WANDB_API_KEY": "0" * 40, "WANDB_MODE": "online"}
