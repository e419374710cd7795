"""A real Jupyter kernel, reached through files and not through the network."""

import tempfile
import time
from pathlib import Path

import pytest

from tests.support.files import read_json, read_rows
from tests.support.processes import environment, run_python
from tests.support.wandb_files import offline_runs

jupyter_client = pytest.importorskip("jupyter_client")

SET_UP = """
import signal, wandb
from fitrig.callbacks import CallbackFactory
from tests.support.models import *
model = constant_model(2)
model.make_train_function()
before = model.train_function
"""
TRAIN = """
settings = dict(run_dir={run_dir!r}, resume=True, wandb=True, checkpoint_every="1ep")
fit(model, [1] * 50, CallbackFactory.from_hyperparams(settings), epochs={epochs})
"""
NOTHING_IS_ATTACHED = """
assert model.train_function is before and "train_step" not in vars(model)
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
"""


@pytest.fixture
def kernel():
    with tempfile.TemporaryDirectory() as sockets:
        manager = jupyter_client.KernelManager(transport="ipc", ip=f"{sockets}/kernel")
        manager.start_kernel(env=environment())
        client = manager.client()
        client.start_channels()
        try:
            client.wait_for_ready(120)
            yield manager, client
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_interrupt_a_cell_and_run_it_again(kernel):
    manager, client = kernel

    def error_of(code, interrupt_when=None):
        asked = client.execute(code, stop_on_error=False)
        if interrupt_when is not None:
            deadline = time.monotonic() + 120
            while not interrupt_when():
                assert time.monotonic() < deadline
                time.sleep(0.05)
            manager.interrupt_kernel()
        # A kernel that was slow to start also answers each time that it was asked if it is ready.
        while (reply := client.get_shell_msg(timeout=300))["parent_header"]["msg_id"] != asked:
            pass
        return reply["content"].get("ename")

    assert error_of(SET_UP) is None
    endless = TRAIN.format(run_dir="a", epochs=10**6)
    assert error_of(endless, Path("a/metrics.jsonl").exists) == "KeyboardInterrupt"
    assert error_of(NOTHING_IS_ATTACHED) is None
    lock = "from fitrig.callbacks.storage.run_directory import *; RunDirectory('a').lock()"
    assert run_python(lock).returncode == 0
    summary = read_json("a/summary.json")
    assert summary["status"] == "interrupted"

    epochs = summary["steps"] // 50 + 2
    assert error_of(TRAIN.format(run_dir="a", epochs=epochs)) is None
    assert [row["step"] for row in read_rows("a/steps.jsonl")] == list(range(1, epochs * 50 + 1))
    assert error_of(TRAIN.format(run_dir="b", epochs=1)) is None
    assert error_of("wandb.finish(); wandb.teardown()") is None
    resumed, new = offline_runs()
    assert (max(resumed.column("step")), resumed.exit_code) == (epochs * 50, 0)
    assert [row["step"] for row in new.history if "loss" in row] == [50]
