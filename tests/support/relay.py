"""A TCP relay on loopback, with which a test cuts a client off from its own server."""

import contextlib
import socket
import socketserver
import threading


class Relay(socketserver.ThreadingTCPServer):
    """`state` is `open`, `dropping` for connections that break, or `silent` for ones that hang."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.target, self.state = ("127.0.0.1", port), "open"
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(self.server.target) as server:
            back = threading.Thread(target=self._pass_on, args=(server, self.request), daemon=True)
            back.start()
            self._pass_on(self.request, server)
            back.join()

    def _pass_on(self, source, target):
        with contextlib.suppress(OSError):
            while (data := source.recv(2**16)) and self.server.state != "dropping":
                if self.server.state == "open":
                    target.sendall(data)
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
