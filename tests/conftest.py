import gc
import logging
import os
import platform
import re
import shutil
import sys
import tempfile

import pytest

import tests.support.startup.sitecustomize  # noqa: F401
from tests.support.overheads import HAS_TENSORFLOW, spare_autotuning, spare_stack_traces
from tests.support.s3 import Server

os.environ.update(
    TF_CPP_MIN_LOG_LEVEL="3",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    AWS_EC2_METADATA_DISABLED="true",
    NNCF_CI="1",
    OPENVINO_TELEMETRY_OPTOUT="1",
    ORT_DISABLE_TELEMETRY="1",
    JAX_DISABLE_MOST_OPTIMIZATIONS="1",  # Tiny models compile for far longer than they run.
    # Should anything go online by mistake, it gets no further than this machine.
    WANDB_BASE_URL="http://127.0.0.1:9",
)
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
# Many tests build the same tiny model, and JAX then compiles it once in each of pytest's workers.
_compiled = tempfile.TemporaryDirectory()
os.environ.update(
    JAX_COMPILATION_CACHE_DIR=_compiled.name,
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES="-1",
)
if sys.version_info >= (3, 10) and platform.machine() == "x86_64":
    # The harness chooses so too, and its processes must match this one in their last bits.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
for name in ("WANDB_API_KEY", "WANDB_SWEEP_ID", "WANDB_DIR", "FORCE_COLOR", "FITRIG_WORK_DIR"):
    os.environ.pop(name, None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Each process would compile the source again.
pytest.register_assert_rewrite("tests.support.resuming")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if re.search(r"\[.*tf[._]?data", item.name, re.I):
            item.add_marker(pytest.mark.tf_data)
    items.sort(key=lambda item: item.get_closest_marker("early") is None)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _without_stack_traces():
    with pytest.MonkeyPatch.context() as patch:
        if HAS_TENSORFLOW:
            spare_stack_traces(patch)
        yield


@pytest.fixture(autouse=True)
def _without_autotuning(request):
    """Resuming depends on how far tf.data reads ahead, so tests that resume get stock tf.data."""
    resumes = re.search("resum|release|test_inputs|test_data_position", request.node.nodeid)
    with pytest.MonkeyPatch.context() as patch:
        if HAS_TENSORFLOW and not resumes:
            spare_autotuning(patch)
        yield


@pytest.fixture(scope="session")
def s3_server():
    """Returns the server of a kind, which is started when it is first asked for."""
    servers = {}

    def server(kind):
        if kind == "seaweedfs" and not shutil.which("weed"):
            pytest.skip("SeaweedFS is not installed")
        if kind not in servers:
            servers[kind] = Server(kind)
        return servers[kind]

    yield server
    for each in servers.values():
        each.close()


# A store does not depend on the back end, so the second one is tried on one of them.
@pytest.fixture(params=["moto", "seaweedfs"][: 1 + (os.environ["KERAS_BACKEND"] == "tensorflow")])
def s3(s3_server, request):
    yield s3_server(request.param)
    s3_server(request.param).reset()


@pytest.fixture
def bucket(s3):
    from tests.support.buckets import Bucket  # It imports Keras.

    return Bucket(s3)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"):  # Artifacts are staged there.
        monkeypatch.setenv(name, str(tmp_path / "wandb_files"))
    if os.environ["KERAS_BACKEND"] == "torch" and "torch._dynamo" in sys.modules:
        sys.modules["torch._dynamo"].reset()  # It stops compiling a function after 8 versions.
    yield
    wandb = sys.modules.get("wandb")
    if wandb is not None and (wandb.run is not None or (tmp_path / "wandb").exists()):
        wandb.finish()
        wandb.teardown()


@pytest.fixture
def warnings_logged(caplog):
    """Returns the messages of fitrig's warnings so far."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name == "fitrig" and record.levelno == logging.WARNING
    ]


def pytest_terminal_summary(terminalreporter):
    for report in _skipped_for_a_missing_package(terminalreporter):
        terminalreporter.write_line(f"CI must install everything: {report.longrepr[2]}", red=True)


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter is not None and _skipped_for_a_missing_package(reporter):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def _skipped_for_a_missing_package(reporter):
    skipped = reporter.stats.get("skipped", []) if os.environ.get("CI") else []
    reasons = ("could not import", "not installed")
    return [report for report in skipped if any(r in report.longrepr[2] for r in reasons)]
