"""The contract of a callback, for the library's and the harness's alike."""

from fitrig.callbacks.loop import open_loops
from tests.support.models import evaluate, fit, losses


def check_twice_and_under_evaluate(callbacks, constant_model):
    for _ in range(2):
        history = fit(constant_model, [1, 2, 3, 6], callbacks, validation_data=losses([5])).history
        assert (history["loss"], history["val_loss"]) == ([3], [5])
        assert evaluate(constant_model, [5, 7], callbacks) == {"loss": 6}
        assert not open_loops.of_model(constant_model)


def check_hooks_by_hand(callbacks, model):
    """The model must run two steps an execution. No hook is given any logs."""

    def call(hook, *arguments):
        for callback in callbacks:
            getattr(callback, hook)(*arguments)

    call("set_model", model)
    call("on_train_begin")
    before = callbacks[0].progress.step
    call("on_epoch_begin", 0)
    call("on_train_batch_begin", 0)
    call("on_train_batch_end", 1)
    call("on_epoch_end", 0)
    call("on_train_end")
    assert callbacks[0].progress.step == before + 2
    call("on_test_begin")
    call("on_test_batch_begin", 0)
    call("on_test_batch_end", 0)
    call("on_test_end")
    assert not open_loops.of_model(model)
