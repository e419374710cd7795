"""A real S3 server on loopback, which can be made slow, or made to fail, and counts its requests.

It is moto or SeaweedFS, behind a front that does those things. As a script it prints its port,
and serves until its standard input ends.
"""

import contextlib
import io
import json
import logging
import subprocess
import sys
import threading
import time
import urllib.request
import uuid

from tests.support import seaweedfs
from tests.support.processes import ROOT

KEY, SECRET = "dummy-key-id", "dummy/secret+key"


class Server:
    def __init__(self, kind="moto"):
        self.kind = kind
        command, pipe = [sys.executable, "-m", __name__, kind], subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=ROOT)
        self.endpoint = f"http://127.0.0.1:{int(self._process.stdout.readline())}"
        self.options = {
            "endpoint_url": self.endpoint,
            "key": KEY,
            "secret": SECRET,
            "client_kwargs": {"region_name": "us-east-1"},
        }
        if kind == "moto":
            self._ask("PUT", "/runs")

    def new_url(self):
        """Returns the URL of a run that nobody has used."""
        return f"s3://runs/{uuid.uuid4().hex[:10]}/a"

    def set(self, **settings):
        """Changes how it answers, and returns the requests since the last call.

        Each request is its method, its path and the size of its body.

        Args:
            delay: Seconds before each answer.
            refuses: Whether each write is refused.
            condition: "ignored" or "unknown", for a store that has no conditional write.
            lost_answers: How many conditional writes are to be stored, and then answered with 500.
        """
        return json.loads(self._ask("POST", "/control", json.dumps(settings).encode()))

    def reset(self):
        self.set(delay=0, refuses=False, condition=None, lost_answers=0)

    def keys(self, url):
        import fsspec

        store, root = fsspec.core.url_to_fs(url, **self.options)
        store.invalidate_cache()
        return [key[len(root) + 1 :] for key in store.find(root)]

    def close(self):
        self._process.communicate()

    def _ask(self, method, path, body=None):
        request = urllib.request.Request(self.endpoint + path, body, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return answer.read()


def _forwarding_to(port):
    from werkzeug.wrappers import Request, Response

    def forward(request):
        headers = [(k, v) for k, v in request.headers if k not in ("Expect", "Authorization")]
        path, body = request.environ["REQUEST_URI"], request.get_data()
        status, headers, body = seaweedfs.request(port, request.method, path, body, headers)
        answer = Response([body], status)
        answer.headers.clear()
        answer.headers.extend((k, v) for k, v in headers if k != "Transfer-Encoding")
        return answer

    return Request.application(forward)


def _front_of(s3):
    from werkzeug.wrappers import Request, Response

    settings, requests = {}, []
    one_write = threading.Lock()  # Moto checks a condition and then writes.

    def error(status, code):
        return Response(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", status)

    def answer(request):
        if request.path == "/control":
            settings.update(json.loads(request.get_data()))
            since, requests[:] = json.dumps(requests), []
            return Response(since)
        requests.append([request.method, request.path, request.content_length or 0])
        time.sleep(settings.get("delay", 0))
        request.environ["wsgi.input"] = io.BytesIO(request.get_data())
        has_condition = "If-None-Match" in request.headers
        if settings.get("refuses") and request.method == "PUT":
            return error(403, "AccessDenied")
        if has_condition and settings.get("condition") == "unknown":
            return error(501, "NotImplemented")
        if has_condition and settings.get("condition") == "ignored":
            del request.environ["HTTP_IF_NONE_MATCH"]
        with one_write if request.method == "PUT" else contextlib.nullcontext():
            real = Response.from_app(s3, request.environ, buffered=True)
        if has_condition and settings.get("lost_answers"):
            settings["lost_answers"] -= 1
            return error(500, "InternalError")
        return real

    return Request.application(answer)


def _serve(s3):
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").disabled = True
    server = make_server("127.0.0.1", 0, _front_of(s3), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    if sys.argv[1] == "moto":
        from moto.server import create_backend_app

        _serve(create_backend_app("s3"))
    else:
        with seaweedfs.running() as port:
            _serve(_forwarding_to(port))
