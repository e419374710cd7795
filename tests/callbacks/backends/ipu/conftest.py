import importlib.util

import pytest

# The doubles of the Poplar SDK are built on TensorFlow.
collect_ignore_glob = [] if importlib.util.find_spec("tensorflow") else ["test_*.py"]


@pytest.fixture(autouse=True)
def _two_replicas(monkeypatch):
    monkeypatch.setattr("tests.support.poplar.IPUOutfeedQueue.replicas", 2)
