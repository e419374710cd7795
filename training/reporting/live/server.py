"""Serving a report that keeps itself current. No request names a file, so none can be served."""

from __future__ import annotations

import hashlib
import json
import math
import re
import sys
import threading
import time
from collections.abc import Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import numpy as np

from ....callbacks.core.errors import BadInputError
from ...runs.series import thinned
from ..page.families import without_shared_history
from ..page.markup import Document, encoded
from ..page.sources import Sources

# Another name could be a stranger's, which leads here. The port may be that of a tunnel.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.I)
_FRESH_SECONDS = 1.0
_MOST_POINTS = 20_000


class WatchServer(ThreadingHTTPServer):
    """Listens on loopback. `/` is the page, `/main` its content, and `/steps` a stretch of a curve.

    Raises:
        BadInputError: If the sources cannot be shown, or the port is taken.
    """

    def __init__(self, sources: Sources, port: int) -> None:
        self._sources, self._reading = sources, threading.Lock()
        self._read_at = -math.inf
        self.document().as_bytes(is_live=True)  # What is wrong is said in the terminal.
        try:
            super().__init__(("127.0.0.1", port), _Request)
        except OSError as error:
            raise BadInputError(f"Cannot listen on port {port}: {error.strerror}.") from None
        self.url = f"http://127.0.0.1:{self.server_port}/"

    def document(self) -> Document:
        """Return the page. Several readers share one reading of the runs."""
        with self._reading:
            if time.monotonic() - self._read_at > _FRESH_SECONDS:
                self._document = self._sources.document(live_first=True)
                self._read_at = time.monotonic()
            return self._document

    def steps(self, run: int, key: str, first: float, last: float) -> dict[str, list[Any]]:
        """Return a key's values between two steps, and one more at each end."""
        series = without_shared_history(self._sources.runs)[run].series(key)
        if series is None:
            raise LookupError(key)
        start, stop = np.searchsorted(series.steps, sorted([first, last]))
        part = series.at(np.arange(max(start - 1, 0), min(stop + 1, len(series))))
        part = thinned(part, _MOST_POINTS)
        values = [value if math.isfinite(value) else None for value in part.values.tolist()]
        return {"x": part.steps.tolist(), "y": values}

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A reader that closes the page in the middle of an answer is no error."""
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, client_address)


class _Request(BaseHTTPRequestHandler):
    server: WatchServer

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        if not _OWN_HOST.fullmatch(self.headers.get("Host", "")):
            self._send(HTTPStatus.FORBIDDEN, b"Open this page as localhost.")
            return
        try:
            self._answer(url.path, dict(parse_qsl(url.query)))
        except BadInputError as error:  # A run may have been deleted.
            self._send(HTTPStatus.SERVICE_UNAVAILABLE, encoded(str(error)))
        except (LookupError, ValueError):
            self._send(HTTPStatus.NOT_FOUND, b"There is no such thing.")

    def log_message(self, format: str, *arguments: Any) -> None:
        pass

    def _answer(self, path: str, asked: Mapping[str, str]) -> None:
        if path == "/":
            self._send(HTTPStatus.OK, self.server.document().as_bytes(is_live=True), "text/html")
        elif path == "/main":
            main = encoded(self.server.document().main)
            version = hashlib.sha256(main.rpartition(b"<footer>")[0]).hexdigest()[:16]
            self._send(HTTPStatus.OK, main * (version != asked.get("version")), version=version)
        elif path == "/steps":
            stretch = float(asked["from"]), float(asked["to"])
            points = self.server.steps(int(asked["run"]), asked["key"], *stretch)
            self._send(HTTPStatus.OK, json.dumps(points).encode(), "application/json")
        else:
            raise LookupError(path)

    def _send(
        self, status: HTTPStatus, body: bytes, kind: str = "text/plain", version: str = ""
    ) -> None:
        self.send_response(status)
        headers = {
            "Content-Type": f"{kind}; charset=utf-8",
            "Content-Length": str(len(body)),
            "Cache-Control": "no-store",
            "X-Content-Type-Options": "nosniff",
            "X-Frame-Options": "DENY",
            "X-Version": version,
        }
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
