"""An error, a lost answer and a kill at each request of a short run, its resume and a takeover.

On `file://` every second request meets one of the three, chosen by a seed, and on the S3 servers
every fortieth does. With `EVERY_CASE=1` each meets all three on every store.
"""

import contextlib
import logging
import math
import os
import random
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest

from fitrig.callbacks.buckets import manifests, mirror
from fitrig.callbacks.buckets.run import run_directory
from fitrig.callbacks.checkpoint.format import verify
from fitrig.callbacks.compat.random_state import global_states, restore_global
from fitrig.callbacks.compat.version import BACKEND, keras
from fitrig.callbacks.run import record
from fitrig.callbacks.storage import json_files
from tests.support.buckets import on_another_machine
from tests.support.files import list_checkpoints, read_rows, step_in_name
from tests.support.inputs import X, Y
from tests.support.resuming import Script, dropout_model, killed_after, outcome

if BACKEND != "torch":
    pytest.skip("the requests are the same, and PyTorch starts fastest", allow_module_level=True)

import fsspec

from tests.support.store_faults import WRITES, Store, failure

pytestmark = pytest.mark.slow

FOREIGN = ("files/train.csv", "logs/2026/app.log", "inbox/mail", "manifests/list.json")
FAULTS = ("error", "lost answer", "kill")
EVERY_CASE = bool(os.environ.get("EVERY_CASE"))
MIRRORS, URL_TO_FS = [], fsspec.core.url_to_fs


@pytest.fixture(autouse=True)
def _whatever_the_clock_says(monkeypatch, caplog):
    caplog.set_level(logging.ERROR, "fitrig")
    caplog.set_level(logging.ERROR, "logging_callback")
    monkeypatch.setattr(json_files, "_SECONDS_BETWEEN_WRITES", -1)
    monkeypatch.setattr(record, "_SECONDS_BETWEEN_UPDATES", math.inf)
    monkeypatch.setattr(mirror, "_FIRST_SECONDS_BETWEEN_TRIES", 0.001)
    monkeypatch.setattr(mirror, "_SECONDS_BETWEEN_MANIFESTS", 1e6)
    monkeypatch.setattr(manifests, "_SECONDS_TO_FINISH_A_WRITE", 0)
    # A checkpoint is sent when the test says so, and the requests always come in one order.
    monkeypatch.setattr(mirror.Mirror, "start", lambda self: MIRRORS.append(self))


class Uploads(keras.callbacks.Callback):
    """Does the uploading thread's work before each step, and rides out an error as that does."""

    def on_train_batch_begin(self, batch, logs=None):
        for thread in threading.enumerate():
            if thread.name == "fitrig-checkpoint":
                thread.join()
        self.mirror = getattr(self, "mirror", None) or MIRRORS[-1]
        with contextlib.suppress(OSError):
            if self.mirror.backlog.waiting():
                self.mirror._send_news()


class Place:
    """A run's URL, on which two epochs of two steps are trained, with a checkpoint at each step."""

    def __init__(self, url, options, keep_last):
        self.url, self.options = url, options
        self.store, self.root = fsspec.core.url_to_fs(url, **options)
        data = {"x": X[:4], "y": Y[:4], "batch_size": 2, "epochs": 2}
        data["validation_data"] = X[:2], Y[:2]
        settings = {"checkpoint_every": 1, "log_every": 1, "keep_last": keep_last}
        self.script = Script(
            lambda: (dropout_model(), dict(data)), storage_options=options, **settings
        )

    def train(self, machine, *more):
        with on_another_machine(f"machines/{machine}"):
            return self.script.run(self.url, Uploads(), *more)

    def objects(self):
        self.store.invalidate_cache()
        keys = self.store.find(self.root)
        return {key[len(self.root) + 1 :]: self.store.cat_file(key) for key in keys}

    def put_back(self, objects):
        shutil.rmtree("machines", ignore_errors=True)
        self.store.invalidate_cache()
        with contextlib.suppress(FileNotFoundError):
            self.store.rm(self.root, recursive=True)
        self.add(objects)

    def add(self, objects):
        for key, content in objects.items():
            if not self.store.async_impl:
                Path(self.root, key).parent.mkdir(parents=True, exist_ok=True)
            self.store.pipe_file(f"{self.root}/{key}", content)

    def read(self):
        """Returns the run, the steps of its whole checkpoints, and its rows, set aside or not."""
        run = run_directory(self.url, self.options)
        run.refresh(all_logs=True)
        paths = list_checkpoints(run.checkpoints)
        steps = {step_in_name(path) for path in paths if verify(run.fetch(path))}
        logs = [
            log.read_bytes() for log in (run.steps, run.metrics, run.validation) if log.exists()
        ]
        logs += [content for key, content in self.objects().items() if "set_aside/" in key]
        return run, steps, {line for log in logs for line in log.split(b"\n")[:-1]}


def a_new_run(place):
    return lambda: place.train("a")


def a_resume(place):
    """The run has rows beyond its newest checkpoint, which a new machine sets aside."""
    with contextlib.suppress(KeyboardInterrupt):
        place.script.hyperparams["checkpoint_every"] = 2
        place.train("first", killed_after(3))
    place.script.hyperparams["checkpoint_every"] = 1
    return lambda: place.train("a")


def a_takeover(place):
    """Before the third step, a second machine takes the run over and finishes it."""

    def take_over(batch, logs=None):
        steps.append(batch)
        if len(steps) == 3:
            own = global_states()
            with contextlib.suppress(OSError, ValueError):
                place.train("b")
            restore_global(own)

    def train():
        steps.clear()
        hook = keras.callbacks.Callback()
        hook.on_train_batch_begin = take_over
        place.train("a", hook)

    steps = []
    return train


def with_a_fault(place, train, fault, point):
    """Returns the checkpoints and the rows that had been committed when the point came."""
    committed = []
    # fitrig repeats a request to a store with folders once, so there the repeat fails too.
    failing = [point] if place.store.async_impl else [point, (*point[:2], point[2] + 1)]

    def around(at, request, half):
        if at == point:
            with mock.patch.object(fsspec.core, "url_to_fs", URL_TO_FS):
                committed.extend(place.read()[1:])
            getattr(request(), "close", int)() if fault == "lost answer" else half()
            if fault == "kill" and Path("machines").exists():
                shutil.copytree("machines", "as the kill left them")
        if at in failing or (committed and fault == "kill"):
            raise failure()
        return request()

    with Store(place.url, around).watching():
        try:
            train()
        except (OSError, ValueError) as error:
            expected = ("has failed", "has been taken over" if train.__name__ == "train" else "\0")
            assert any(text in str(error) for text in expected), error  # noqa: PT017
    if Path("as the kill left them").exists():
        shutil.rmtree("machines")
        os.rename("as the kill left them", "machines")
    return committed


@pytest.mark.parametrize("store", ["file", "moto", "seaweedfs"])
@pytest.mark.parametrize(
    ("scene", "keep_last"), [(a_new_run, None), (a_resume, 1), (a_takeover, None)]
)
def test_after_any_fault_nothing_foreign_kept_or_committed_is_gone(
    store, scene, keep_last, s3_server
):
    server = None if store == "file" else s3_server(store)
    url = server.new_url() if server else Path("bucket").absolute().as_uri()
    place = Place(url, server.options if server else {}, keep_last)
    expected = outcome(place.script.run("unbroken"), "unbroken")
    kept = {step_in_name(path) for path in list_checkpoints(Path("unbroken/checkpoints"))}
    train = scene(place)
    foreign = dict.fromkeys(FOREIGN if place.objects() else ["data/train.csv"], b"mine")
    start = {**place.objects(), **foreign}

    points = []
    place.put_back(start)
    _, steps_at_start, rows_at_start = place.read()
    noting = Store(url, lambda at, request, half: (points.append(at), request())[1])
    with noting.watching(), contextlib.suppress(OSError):  # A trainer that is replaced says so.
        train()
    assert len(points) > 40

    chance, cases, injected = random.Random(0), [], 0
    for point in points:
        faults = FAULTS if point[0] in WRITES else ("error", "kill")  # A read's answer is an error.
        cases += [(point, each) for each in (faults if EVERY_CASE else [chance.choice(faults)])]
    for number, (point, fault) in enumerate(cases):
        if number % (40 if server else 2) and not EVERY_CASE:
            continue
        print(fault, "at", point)
        place.put_back(start)
        steps_committed, rows_committed = with_a_fault(place, train, fault, point)
        _, steps, rows = place.read()
        assert rows >= rows_committed >= rows_at_start
        if keep_last:
            assert max(steps) >= max(steps_committed) >= max(steps_at_start)
        else:
            assert steps >= steps_committed
        injected += 1
        machine = chance.choice(["a", "new"])
        model = place.train(machine)
        run, steps_at_end, rows_at_end = place.read()
        assert outcome(model, run.path) == expected
        assert [row["step"] for row in read_rows(run.validation)] == [2, 4]
        assert rows_at_end >= rows
        assert steps_at_end >= (kept if scene is not a_takeover else steps | {4})
        assert foreign.items() <= place.objects().items()
    print(f"{store}, {scene.__name__}: {len(points)} requests, {injected} faults")
    assert injected
