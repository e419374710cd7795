import keras
import pytest
import tensorflow as tf
from keras import layers

from fitrig.callbacks.core.errors import BadInputError
from fitrig.training.models.editing.recompute import find_recomputed
from tests.training.models.nets import IMAGES, assert_all_close, gradients, made

PATHS = [["stem"], ["b1_conv"], ["b1_relu"], ["b10_conv"], ["net"], ["net", "dense"], ["head"]]


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        (["b1"], [(1, 3)]),
        (["b*"], [(1, 3), (3, 4)]),
        (["net", "stem..b1"], [(0, 3), (4, 6)]),
        (["dense..head"], [(5, 7)]),
    ],
)
def test_entries_name_stretches(entries, expected):
    assert find_recomputed(PATHS, entries) == [range(*ends) for ends in expected]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["b1_cnov"], "'b1_cnov' matches no layer. Near names: 'b1_conv'"),
        (["head..stem"], "'stem' runs first"),
        (["b1", "stem..b1_conv"], "overlap: 'b1_conv' would be in both"),
    ],
)
def test_bad_entries_are_refused(entries, message):
    with pytest.raises(BadInputError, match=message):
        find_recomputed(PATHS, entries)


@pytest.mark.parametrize("mode", ["eager", "graph", pytest.param("xla", marks=pytest.mark.slow)])
@pytest.mark.parametrize("recompute", ["inner", "stem..join,pool"])
def test_gradients_statistics_and_dropout_are_those_of_the_plain_model(recompute, mode):
    results = []
    for model in (made("tangled"), made("tangled", recompute=recompute)):
        step = gradients if mode == "eager" else tf.function(gradients, jit_compile=mode == "xla")
        images = tf.constant(IMAGES)
        results.append([*step(model, images), *step(model, images), *model.variables])
    assert_all_close(*results, 1e-4)


def test_mixed_precision_and_frozen_layers():
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        models = [made("tangled", recompute=entries) for entries in ([], "stem..join")]
    finally:
        keras.config.set_dtype_policy("float32")
    for model in models:
        model.get_layer("inner").trainable = False
    assert_all_close(*([*gradients(model), *model.variables] for model in models), 1e-2)


@pytest.mark.parametrize(("recompute", "runs"), [([], 1), ("counted", 2)])
def test_the_optimized_graph_runs_a_stretch_twice(recompute, runs):
    seen = []

    def noted(x):
        seen.append(1)
        return x

    def counted(x):
        return x * tf.ensure_shape(tf.numpy_function(noted, [x], x.dtype, stateful=False), x.shape)

    def make():
        return layers.Lambda(counted, output_shape=(2,), name="counted")

    model = made("around", params={"make": make}, recompute=recompute)
    tf.function(gradients)(model, tf.constant(IMAGES))
    assert len(seen) == runs


def test_a_profile_has_the_layers_names():
    model = made("resnet8", width=2, recompute="stage*_block*")
    graph = tf.function(lambda: gradients(model)).get_concrete_function().graph
    names = [op.name for op in graph.get_operations() if op.type == "Conv2D"]
    found = [name for name in names if "stage2_block1_conv1" in name]
    assert ["recompute" in name for name in found] == [False, True]


class AddsLoss(layers.Layer):
    def call(self, x):
        self.add_loss(keras.ops.sum(x))
        return x


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.ActivityRegularization(0.1, name="odd"), "lose the activity loss of odd"),
        (lambda: AddsLoss(name="odd"), "lose what a layer gives to add_loss"),
        (lambda: layers.Masking(name="odd"), "lose a Keras mask"),
        (lambda: layers.Lambda(lambda x: tf.nn.dropout(x, 0.5), (2,), name="odd"), "other random"),
    ],
)
def test_what_cannot_be_repeated_is_refused(make, message):
    with pytest.raises(BadInputError, match=message):
        made("around", params={"make": make}, recompute="odd")
