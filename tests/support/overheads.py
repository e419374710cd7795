"""Work of TensorFlow's that changes no result, and that dwarfs that of a tiny model.

Processes that a test starts, and the benchmarks, have TensorFlow as it comes.
"""

import importlib.util

HAS_TENSORFLOW = importlib.util.find_spec("tensorflow") is not None


def spare_stack_traces(patch):
    """Each operation of a graph notes where it was made, and pytest's stack is deep."""
    import tensorflow as tf
    from tensorflow.python.util import tf_stack

    if not tf.__version__.startswith("2.6."):
        stack = tf_stack.extract_stack()
        patch.setattr(tf_stack, "extract_stack", lambda *arguments, **named: stack)


def spare_autotuning(patch):
    """Keras's iterators wait for their autotuners: see `untuned` in the harness."""
    import tensorflow as tf

    options, iterate = tf.data.Options(), tf.data.Dataset.__iter__
    options.experimental_optimization.apply_default_optimizations = False
    if hasattr(options, "autotune"):
        options.autotune.enabled = False
    else:
        options.experimental_optimization.autotune = False
    patch.setattr(tf.data.Dataset, "__iter__", lambda data: iterate(data.with_options(options)))
