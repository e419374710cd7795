"""A real S3 server on loopback, which can be made slow, or made to fail, and counts its requests.

As a script it prints its port, and serves until its standard input ends.
"""

import contextlib
import json
import subprocess
import sys
import threading
import time
import urllib.request
import uuid

KEY, SECRET = "dummy-key-id", "dummy/secret+key"


class Server:
    def __init__(self):
        command = [sys.executable, __file__]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.endpoint = f"http://127.0.0.1:{int(self._process.stdout.readline())}"
        self.options = {
            "endpoint_url": self.endpoint,
            "key": KEY,
            "secret": SECRET,
            "client_kwargs": {"region_name": "us-east-1"},
        }

    def new_url(self):
        """Returns the URL of a run in a new bucket."""
        name = f"b{uuid.uuid4().hex[:10]}"
        self._ask("PUT", f"/{name}")
        return f"s3://{name}/runs/a"

    def set(self, **settings):
        """Sets `delay` in seconds, or whether it `refuses` to write. Returns the requests since.

        Each is its method, its path and the size of its body.
        """
        return json.loads(self._ask("POST", "/control", json.dumps(settings).encode()))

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


def _serve():
    import logging

    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    s3, settings, requests = create_backend_app("s3"), {}, []
    one_write = threading.Lock()  # Moto checks a condition and then writes.

    def app(request, respond):
        method, path = request["REQUEST_METHOD"], request["PATH_INFO"]
        size = int(request.get("CONTENT_LENGTH") or 0)
        if path == "/control":
            settings.update(json.loads(request["wsgi.input"].read(size)))
            answer, requests[:] = json.dumps(requests).encode(), []
            respond("200 OK", [])
            return [answer]
        requests.append([method, path, size])
        time.sleep(settings.get("delay", 0))
        if settings.get("refuses") and method == "PUT":
            request["wsgi.input"].read(size)
            respond("403 Forbidden", [])
            return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
        with one_write if method == "PUT" else contextlib.nullcontext():
            return s3(request, respond)

    logging.getLogger("werkzeug").disabled = True
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    del sys.path[0]  # This folder has modules whose names are those of installed packages.
    _serve()
