"""Real headless Chromium, driven through the DevTools protocol on a pipe."""

import base64
import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--remote-debugging-pipe",
)
# Chromium reads commands from descriptor 3, and answers on 4.
_WITH_PIPES = 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null'
_PATIENCE_SECONDS = 120
_UNTIL_DRAWN = """new Promise((resolve) => {
  const check = (left) =>
    document.body.dataset.drawn || !left ? resolve() : setTimeout(check, 10, left - 1);
  check(1000);
}).then(() => new Promise((painted) => requestAnimationFrame(() => setTimeout(painted))))"""


@contextlib.contextmanager
def chromium():
    """Yields a `Browser` with a fresh profile."""
    with tempfile.TemporaryDirectory() as profile:
        flags = [*_FLAGS, f"--user-data-dir={profile}"] + ["--no-sandbox"] * (os.geteuid() == 0)
        with subprocess.Popen(
            ["sh", "-c", _WITH_PIPES, "sh", CHROMIUM, *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        ) as process:
            try:
                yield Browser(process)
            finally:
                # Its helpers too, which would go on writing to the profile.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


class Browser:
    """One tab."""

    def __init__(self, process):
        self._process, self._unread, self._events, self._count = process, b"", [], 0
        self._session = {}
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self._call(f"{domain}.enable")

    def open(self, path, width=1280, height=900):
        """Loads a report, and waits until its charts are drawn and painted."""
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self._call("Emulation.setDeviceMetricsOverride", **size)
        self._events.clear()
        url = path if str(path).startswith("http://127.0.0.1:") else Path(path).absolute().as_uri()
        self._call("Page.navigate", url=url)
        while not self._seen("Page.loadEventFired"):
            self._events.append(self._receive())
        self.evaluate(_UNTIL_DRAWN)

    def evaluate(self, script):
        answer = self._call(
            "Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        found = f"document.querySelectorAll({json.dumps(selector)})"
        return self.evaluate(f"[...{found}].map((element) => element.textContent)")

    def drag(self, start, end):
        """Drags the mouse from one point of the window to another."""
        moves = [("mouseMoved", start), ("mousePressed", start), ("mouseMoved", end)]
        for kind, (x, y) in [*moves, ("mouseReleased", end)]:
            buttons = {"button": "left", "buttons": 1, "clickCount": 1}
            self._call("Input.dispatchMouseEvent", type=kind, x=x, y=y, **buttons)

    def screenshot(self, path):
        Path(path).write_bytes(base64.b64decode(self._call("Page.captureScreenshot")["data"]))

    @property
    def errors(self):
        """Exceptions, errors on the console, and what the page's policy has refused."""
        return [
            *self._seen("Runtime.exceptionThrown"),
            *(e for e in self._seen("Runtime.consoleAPICalled") if e["type"] == "error"),
            *(e for e in self._seen("Log.entryAdded") if e["entry"]["level"] == "error"),
        ]

    @property
    def requests(self):
        urls = (event["request"]["url"] for event in self._seen("Network.requestWillBeSent"))
        return [url for url in urls if not url.startswith(("data:", "blob:"))]

    def _seen(self, method):
        return [event["params"] for event in self._events if event.get("method") == method]

    def _call(self, method, **params):
        self._count += 1
        command = {"id": self._count, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        while (message := self._receive()).get("id") != self._count:
            self._events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            ready, _, _ = select.select([self._process.stdout], [], [], _PATIENCE_SECONDS)
            data = self._process.stdout.read(2**16) if ready else b""
            assert data, "Chromium has stopped answering"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)
