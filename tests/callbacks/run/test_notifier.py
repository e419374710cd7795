"""`notify_url`, with Apprise and a server on loopback."""

import math
from pathlib import Path

import pytest

from fitrig.callbacks import CallbackFactory, DivergedError
from fitrig.callbacks.run.notifier import wait_for_messages
from tests.support.files import read_json
from tests.support.models import Raiser, constant_model, fit, keras_3_only, losses, on_one_backend
from tests.support.resuming import as_a_new_process
from tests.support.webhook import TOKEN, webhook

pytestmark = [keras_3_only, on_one_backend]


def listed(url, run_dir="run"):
    return CallbackFactory.from_hyperparams({"run_dir": run_dir, "notify_url": url, "resume": True})


def test_the_end_a_divergence_and_a_failure_are_told_and_the_url_is_never_shown(capsys):
    with webhook() as server:
        server.may_answer.clear()
        for _ in range(2):  # The second call trains nothing, and so says nothing.
            as_a_new_process()
            fit(constant_model(), [1, 2], listed(server.url), validation_data=losses([9]))
        assert server.messages == []  # `fit` has not waited for the server.
        server.may_answer.set()
        with pytest.raises(DivergedError):
            fit(constant_model(), [1, math.inf], listed(server.url, "nan"))
        with pytest.raises(KeyError):
            fit(
                constant_model(), [1, 2], [*listed(server.url, "bug"), Raiser(KeyError(server.url))]
            )
        wait_for_messages()
    failed, diverged, finished = sorted(server.messages)
    best = "It has trained 2 steps. Its best checkpoint is of step 2: loss 9."
    assert finished == (
        "run: finished",
        "success",
        f"{best}\nThe run is {Path('run').absolute()}",
    )
    assert (diverged[:2], "diverged at step 2" in diverged[2]) == (
        ("nan: diverged", "failure"),
        True,
    )
    assert (failed[0], "KeyError: (hidden)" in failed[2]) == ("bug: failed", True)
    written = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert TOKEN.encode() not in written + "".join(capsys.readouterr()).encode()


def test_a_failure_to_send_is_one_warning(warnings_logged, caplog):
    with webhook(status=500) as server:
        fit(constant_model(), [1], listed(server.url))
        wait_for_messages()
    assert read_json("run/summary.json")["status"] == "finished"
    assert warnings_logged() == ["fitrig: notify_url has not taken the message 'run: finished'."]
    assert TOKEN not in caplog.text


def test_a_url_that_cannot_be_used_is_refused_at_once_and_not_shown(caplog):
    with pytest.raises(ValueError, match="notify_url is no URL that Apprise knows") as refusal:
        listed(f"nothing://127.0.0.1/{TOKEN}")
    assert TOKEN not in str(refusal.value) + caplog.text
