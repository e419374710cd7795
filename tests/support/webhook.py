"""A server on loopback that takes Apprise's `json://` messages."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "T0k3n-0f-the-h00k"


class _Request(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.may_answer.wait()
        self.server.messages.append((body["title"], body["type"], body["message"]))
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def webhook(status=200):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Request) as server:
        server.messages, server.status, server.may_answer = [], status, threading.Event()
        server.url = f"json://127.0.0.1:{server.server_port}/{TOKEN}"
        server.may_answer.set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.may_answer.set()
            server.shutdown()
