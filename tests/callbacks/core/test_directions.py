import pytest

from fitrig.callbacks.compat.metrics import mode_of
from fitrig.callbacks.compat.version import keras
from fitrig.callbacks.core.directions import infer_mode
from tests.support.models import constant_model, keras_3_only

NAMES = {
    "min": "val_loss val_mae dice_loss acc_head_loss precision_error KLDivergence cross_entropy "
    "binary_crossentropy vaccine_error accuracy_set/loss",
    "max": "top_5_accuracy top5acc val_acc mean_io_u mIoU r2_score f1_score auc_1 "
    "glossary_accuracy lossless_recall loss_set/accuracy f1/macro",
    None: "mystery glossary_match vaccinated layer2 terror_alerts neg_loss loss_scale "
    "one_minus_accuracy error_free_rate accuracy_drop loss_accuracy entropy dice",
}


@pytest.mark.parametrize("mode", NAMES)
def test_whole_words_tell_the_direction_or_leave_doubt(mode):
    names = NAMES[mode].split()
    assert {name: infer_mode(name) for name in names} == dict.fromkeys(names, mode)


@keras_3_only
def test_a_metric_that_knows_its_direction_is_asked_before_it_is_built():
    class Misses(keras.metrics.BinaryAccuracy):
        def result(self):
            return 1 - super().result()

    metrics = [keras.metrics.AUC(name="loss_ranking"), keras.metrics.MeanAbsoluteError(name="acc")]
    model = constant_model(
        metrics=[
            *metrics,
            keras.losses.Huber(name="robust"),
            Misses(name="misses"),
            keras.losses.cosine_similarity,
        ]
    )
    keys = ("loss_ranking", "acc", "robust", "misses", "neg_acc", "cosine_similarity")
    assert [mode_of(key, model) for key in keys] == ["max", "min", "min", None, None, "min"]
