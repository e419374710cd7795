"""SeaweedFS on loopback: an S3 server that, unlike moto, people really store runs on."""

import contextlib
import http.client
import json
import socket
import subprocess
import tempfile
import time
from pathlib import Path

_PARTS = ("master", "volume", "filer", "s3")


@contextlib.contextmanager
def running():
    """Yields the port of its S3 service."""
    with contextlib.ExitStack() as sockets:
        held = [sockets.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
        ports = [each.getsockname()[1] for each in held]
    with tempfile.TemporaryDirectory() as folder:
        # The front that tests talk to changes requests, so their signatures cannot be checked.
        anyone = {"name": "anonymous", "actions": ["Admin", "Read", "List", "Write"]}
        Path(folder, "s3.json").write_text(json.dumps({"identities": [anyone]}))
        flags = [
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}", "-master.telemetry=false"),
            *(f"-{part}.port={port}" for part, port in zip(_PARTS, ports)),
            *(f"-{part}.port.grpc={port}" for part, port in zip(_PARTS, ports[4:])),
            *(f"-{part}.localSocket={folder}/{part}.sock" for part in ("filer", "s3")),
            *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.peers=none"),
            *("-volume.max=100", "-master.volumeSizeLimitMB=64"),
        ]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        server = subprocess.Popen(["weed", "server", *flags], cwd=folder, **quiet)
        try:
            _wait_until_it_stores(server, ports[3])
            yield ports[3]
        finally:
            server.kill()
            server.wait()


def request(port, method, path, body=None, headers=()):
    """Returns the status, the headers and the body of the answer."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as server:
        server.request(method, path, body, dict(headers))
        answer = server.getresponse()
        return answer.status, answer.getheaders(), answer.read()


def _wait_until_it_stores(server, port):
    deadline = time.monotonic() + 60
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            request(port, "PUT", "/runs")
            if request(port, "PUT", "/runs/first", b"x" * 5000)[0] == 200:
                return
        time.sleep(0.2)
    raise RuntimeError("SeaweedFS has not started.")
