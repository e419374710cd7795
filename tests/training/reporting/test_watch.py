"""`fitrig watch`, in a real browser."""

import http.client
import json
import threading
from pathlib import Path

import pytest

from fitrig.callbacks.storage.log_tail import LogTail
from fitrig.training.reporting.live import server as live
from fitrig.training.reporting.page.sources import Sources
from tests.support.browser import CHROMIUM, chromium
from tests.support.buckets import wait_until
from tests.training.reporting.pages import losses, write_run

LOSS = 'document.querySelector(".plot")'


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(live, "_FRESH_SECONDS", -1)
    write_run("run", steps=losses([1 + step % 7 for step in range(50_000)]))
    with live.WatchServer(Sources(["run"], None), 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def get(server, path, host="localhost:9"):
    connection = http.client.HTTPConnection("127.0.0.1", server.server_port)
    connection.request("GET", path, headers={"Host": host})
    answer = connection.getresponse()
    return answer.status, answer.read()


def add_step(step, loss):
    with Path("run/steps.jsonl").open("a") as file:
        file.write(json.dumps({"step": step, "loss": loss}) + "\n")


def test_it_serves_only_its_page_and_only_under_its_own_name(server):
    assert server.server_address[0] == "127.0.0.1"
    assert get(server, "/")[0] == 200
    assert get(server, "/", "localhost.example.org")[0] == 403
    for path in ("/summary.json", "/../run/summary.json", "/steps?run=1&key=loss&from=0&to=1"):
        assert get(server, path)[0] == 404


def test_it_reads_only_what_a_log_has_gained_and_follows_a_cut(server, monkeypatch):
    read, lines = LogTail.read, []
    monkeypatch.setattr(LogTail, "read", lambda tail: (e := read(tail), lines.extend(e[0]))[0])
    add_step(50_001, 40)
    assert b"50,001" in get(server, "/main")[1]
    assert len(lines) == 1
    Path("run/steps.jsonl").write_text("")
    add_step(1, 5)
    get(server, "/main")
    assert json.loads(get(server, "/steps?run=0&key=loss&from=0&to=9")[1]) == {"x": [1], "y": [5]}


@pytest.mark.slow
@pytest.mark.skipif(CHROMIUM is None, reason="chromium is not installed")
def test_the_page_stays_current_keeps_its_zoom_and_fetches_every_step(server):
    with chromium() as browser:
        browser.open(server.url)
        assert len(browser.evaluate(f"{LOSS}.data[0].x")) < 10_000
        box = browser.evaluate(f"{LOSS}.getBoundingClientRect().toJSON()")
        middle = box["top"] + box["height"] / 2
        browser.drag((box["left"] + 200, middle), (box["left"] + 260, middle))
        wait_until(lambda: browser.evaluate(f"{LOSS}.data[0].x[0]") > 1)
        zoom = browser.evaluate(f"{LOSS}.layout.xaxis.range")
        add_step(50_001, 40)
        wait_until(lambda: "50,001" in browser.texts("dd"))
        steps, values = (browser.evaluate(f"{LOSS}.data[0].{axis}") for axis in "xy")
        assert browser.evaluate(f"{LOSS}.layout.xaxis.range") == zoom
        assert steps == list(range(int(zoom[0]), int(zoom[1]) + 2))
        assert values == [1 + (step - 1) % 7 for step in steps]
        browser.evaluate(f"""{LOSS}.querySelector('[data-title="Reset axes"]').click()""")
        wait_until(lambda: browser.evaluate(f"{LOSS}.data[0].y.at(-1)") == 40)
        assert browser.errors == []
        assert all(url.startswith(server.url) for url in browser.requests)
