"""Work of TensorFlow's that changes no result, and that dwarfs that of a tiny model.

Processes that a test starts, and the benchmarks, have TensorFlow as it comes.
"""

import contextlib
import importlib.util

import pytest


@contextlib.contextmanager
def spared_overheads():
    if not importlib.util.find_spec("tensorflow"):
        yield
        return
    import tensorflow as tf
    from tensorflow.python.util import tf_stack

    options, iterate = tf.data.Options(), tf.data.Dataset.__iter__
    options.experimental_optimization.apply_default_optimizations = False
    # Keras's iterators wait for their autotuners too: see `untuned` in the harness.
    if hasattr(options, "autotune"):
        options.autotune.enabled = False
    else:
        options.experimental_optimization.autotune = False
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tf.data.Dataset, "__iter__", lambda data: iterate(data.with_options(options)))
        if not tf.__version__.startswith("2.6."):
            # Each operation of a graph notes where it was made, and pytest's stack is deep.
            stack = tf_stack.extract_stack()
            patch.setattr(tf_stack, "extract_stack", lambda *arguments, **named: stack)
        yield
