import pytest

from fitrig.training.evaluation.config import ValidationConfig
from fitrig.training.evaluation.results import reason_to_stop


@pytest.mark.parametrize(
    ("values", "settings", "stops"),
    [
        ([0.5, 0.8], {"target": 0.9, "stop_at_target": True}, False),
        ([0.5, 0.9], {"target": 0.9, "stop_at_target": True}, True),
        ([0.5, 0.9], {"target": 0.9}, False),
        ([0.5, 0.4, 0.6, 0.5], {"patience": 2}, False),
        ([0.5, 0.6, 0.6, 0.6], {"patience": 2}, True),
        ([0.5, 0.4, 0.3], {"patience": 2, "mode": "min"}, False),
        (["NaN", "NaN"], {"patience": 2}, True),
        ([0.5, None, 0.4], {"patience": 2}, False),
        ([], {"patience": 1}, False),
    ],
)
def test_when_to_stop(values, settings, stops):
    rows = [{"error": "damaged"} if v is None else {"metrics": {"accuracy": v}} for v in values]
    assert bool(reason_to_stop(rows, ValidationConfig(**settings))) == stops
