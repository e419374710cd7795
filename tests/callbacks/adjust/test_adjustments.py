from fitrig.callbacks import AllReduceMetricsCallback, CorrectionMetricCallback, DataRemoverCallback
from tests.support.models import Rows, constant_model, evaluate, fit, losses


def test_a_correction_reaches_windows_validation_and_evaluations_once():
    model, rows = constant_model(), Rows(2)
    callbacks = [CorrectionMetricCallback("loss", 1.5), rows]
    history = fit(model, [1, 1, 100, 2], callbacks, validation_data=losses([4])).history
    evaluate(model, [2, 10], callbacks)
    assert (rows.column("loss"), rows.column("val_loss")) == ([1.5, 76.5, 9], [6])
    assert history["loss"] == [39]


def test_a_misspelt_metric_gets_a_warning(warnings_logged):
    evaluate(constant_model(), [1], [CorrectionMetricCallback("los", 2)])
    assert "Did you mean 'loss'?" in warnings_logged()[0]


def test_removed_fields_reach_no_sink():
    model, rows = constant_model(metrics=["mse"]), Rows(1)
    callbacks = [DataRemoverCallback(["loss", "absent"]), rows]
    fit(model, [2], callbacks, validation_data=losses([3]))
    evaluate(model, [4], callbacks)
    values = [{k: v for k, v in row.items() if k not in ("step", "epoch")} for row in rows.rows]
    assert values == [{"mse": 4}, {"val_mse": 9}, {"mse": 16}]


def test_all_reduce_in_one_process_changes_nothing():
    rows = Rows(2)
    fit(constant_model(), [1, 1, 100, 1], [AllReduceMetricsCallback(), rows])
    assert rows.column("loss") == [1, 50.5]
