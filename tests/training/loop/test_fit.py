from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from fitrig.callbacks import CheckpointCallback, EpochCalculationCallback
from fitrig.callbacks.compat.inputs.by_step import BatchesByStep
from fitrig.callbacks.core.pacing import Pacer
from fitrig.training.loop.fit import fit
from tests.support.models import Spy, blobs, learning_model


def train(callbacks=(), fused="auto", epochs=2):
    model = learning_model(optimizer=keras.optimizers.Adam(0.05), dropout=0.3)
    data = tf.data.Dataset.from_tensor_slices(blobs(40)).batch(6).repeat().skip
    history = fit(
        model,
        BatchesByStep(data, steps_per_epoch=7),
        epochs=epochs,
        callbacks=callbacks,
        steps_per_execution=fused,
    )
    return model, history.history


def test_it_trains_as_keras_does():
    stock = learning_model(optimizer=keras.optimizers.Adam(0.05), dropout=0.3)
    expected = stock.fit(*blobs(40), batch_size=6, epochs=2, shuffle=False, verbose=0).history
    model, history = train()
    assert history["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    for left, right in zip(model.get_weights(), stock.get_weights(), strict=True):
        np.testing.assert_allclose(left, right, atol=1e-5)


def test_steps_per_execution_never_changes_the_weights():
    results = [train([EpochCalculationCallback(7)], fused)[0] for fused in (1, 3, 100, "auto")]
    assert len({np.concatenate(m.get_weights(), axis=None).tobytes() for m in results}) == 1


def test_an_execution_ends_at_each_checkpoint_step_and_epoch():
    spy = Spy()
    train([EpochCalculationCallback(7), CheckpointCallback(6), spy], fused=4)
    assert spy.column("step") == [4, 6, 7, 11, 12, 14]
    assert sorted(path.name[:13] for path in Path("checkpoints").iterdir()) == [
        "step_00000006",
        "step_00000012",
    ]


def test_ordinary_callbacks_work_and_the_model_is_ordinary_afterwards():
    stopper = keras.callbacks.EarlyStopping("loss", min_delta=10, patience=1)
    model, history = train([stopper], epochs=9)
    assert len(history["loss"]) == 2
    model.fit(*blobs(40), batch_size=10, verbose=0)
    assert int(model.optimizer.iterations) == 14 + 4


def test_auto_aims_at_a_quarter_of_a_second():
    pacer, sizes = Pacer("auto"), []
    for steps, seconds in [(1, 30.0), (1, 1 / 64), (16, 0.001)]:
        pacer.observe(steps, seconds)
        sizes.append(pacer.next_steps)
    assert sizes == [1, 16, 1000]
