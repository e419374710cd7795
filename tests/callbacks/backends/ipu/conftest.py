import pytest


@pytest.fixture(autouse=True)
def _two_replicas(monkeypatch):
    monkeypatch.setattr("tests.support.poplar.IPUOutfeedQueue.replicas", 2)
