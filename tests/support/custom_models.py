"""Models as users write them. Like `constant_model`, each predicts 0."""

from fitrig.callbacks.compat.version import BACKEND, keras


class Counter:
    count = 0


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1, use_bias=False)
        self.calls = Counter()

    def call(self, x):
        self.calls.count += 1
        return self.dense(x)


class OwnLoss(Subclassed):
    """Its step skips `compute_loss`, and returns its own loss with no metric behind it."""

    def report(self, loss):
        return {"loss": loss}

    def train_step(self, *arguments):
        return getattr(self, f"step_on_{BACKEND}")(*arguments)

    def step_on_tensorflow(self, data):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(abs(self(data[0]) - data[1]))
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return self.report(loss)

    def step_on_torch(self, data):
        import torch

        self.zero_grad()
        loss = abs(self(data[0]) - data[1]).mean()
        loss.backward()
        with torch.no_grad():
            weights = self.trainable_weights
            self.optimizer.apply([weight.value.grad for weight in weights], weights)
        return self.report(loss.detach())

    def step_on_jax(self, state, data):
        import jax

        trainable, others, optimizer, metrics = state
        loss, gradients = jax.value_and_grad(
            lambda weights: abs(self.stateless_call(weights, others, data[0])[0] - data[1]).mean()
        )(trainable)
        trainable, optimizer = self.optimizer.stateless_apply(optimizer, gradients, trainable)
        with keras.StatelessScope(list(zip(self.metrics_variables, metrics))) as scope:
            logs = self.report(loss)
        metrics = [scope.get_current_value(variable) for variable in self.metrics_variables]
        return logs, (trainable, others, optimizer, metrics)


class OwnTracker(OwnLoss):
    """It reports a mean of its own, whose name is not the key's."""

    def __init__(self, name="total"):
        super().__init__()
        self.tracker = keras.metrics.Mean(name=name)

    @property
    def metrics(self):
        return [self.tracker]

    def report(self, loss):
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}


class TracedOwnTracker(OwnTracker):
    def __init__(self):
        super().__init__("loss")

    if BACKEND == "tensorflow":
        import tensorflow as tf

        @tf.function
        def train_step(self, data):
            return self.step_on_tensorflow(data)


def two_outputs(**compile_arguments):
    x = keras.Input((1,))
    model = keras.Model(x, [keras.layers.Dense(1, use_bias=False, name=name)(x) for name in "ab"])
    model.compile("sgd", ["mae", "mae"], metrics=[["mse"], ["mse"]], **compile_arguments)
    return model
