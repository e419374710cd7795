"""Checks that need two logical CPUs, which must be set up before TensorFlow starts."""

import tensorflow as tf

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_visible_devices([], "GPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


def main():
    import keras
    import pytest

    from tests.training.models.nets import IMAGES, assert_all_close, gradients, made

    plain = made("tangled")
    split = made("tangled", pipeline_splits="join", recompute="stem,pool..logits")
    assert split.get_layer("stem").kernel.value.device.endswith("CPU:0")
    assert split.get_layer("logits").kernel.value.device.endswith("CPU:1")
    assert split(IMAGES).device.endswith("CPU:1")
    assert_all_close([split(IMAGES)], [plain(IMAGES)])
    step = tf.function(lambda: gradients(split))
    assert_all_close([*step(), *split.variables], [*gradients(plain), *plain.variables], 1e-4)
    operations = step.get_concrete_function().graph.get_operations()
    devices = {op.device[-5:] for op in operations if op.type == "MatMul"}
    assert devices == {"CPU:1"}, devices  # The head's, forward and backward.
    for model in (plain, split):
        model.compile(keras.optimizers.SGD(momentum=0.9), "mse")
        model.optimizer.build(model.trainable_weights)
        model.fit(IMAGES, IMAGES[:, 0, 0], epochs=2, shuffle=False, verbose=0)
    assert_all_close(split.variables, plain.variables, 1e-4)
    assert split.optimizer.momentums[-1].value.device.endswith("CPU:1")

    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        with pytest.raises(ValueError, match=r"model\.pipeline_splits.*2 replicas"):
            made("tangled", pipeline_splits="join")
        models = [made("tangled", recompute=entries) for entries in ([], "stem..join")]
    halves = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(IMAGES[context.replica_id_in_sync_group :: 2])
    )
    results = []
    for model in models:
        model.get_layer("inner").get_layer("inner_norm").synchronized = True
        found = tf.function(lambda m=model: strategy.run(lambda x: gradients(m, x), (halves,)))()
        results.append([*tf.nest.flatten(strategy.experimental_local_results(found))])
        results[-1] += [variable.numpy() for variable in model.variables]
    assert_all_close(*results, 1e-4)
    print("checked")


if __name__ == "__main__":
    main()
