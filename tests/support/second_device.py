"""Runs benchmarks/main_paths.py with the model on a simulated accelerator. It needs a new process.

JAX and TensorFlow get a second CPU device, which fitrig is told is an accelerator. PyTorch has its
`lazy` device, under CUDA's rule that the tensors of an operation must be on one device.
"""

import contextlib
import itertools
import os
import sys

from tests.support.processes import ROOT


def on_jax():
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    second = jax.devices()[1]
    jax.config.update("jax_default_device", second)
    from fitrig.callbacks.backends import device

    type(device).can_copy_later = lambda self, value: isinstance(value, jax.Array)
    return contextlib.nullcontext(), lambda value: value.devices() == {second}


def on_tensorflow():
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    from fitrig.callbacks.backends import device

    type(device).is_on_an_accelerator = lambda self, value: "CPU:1" in value.device
    return tf.device("CPU:1"), lambda value: "CPU:1" in value.device


def on_torch():
    os.environ["KERAS_TORCH_DEVICE"] = "lazy:0"
    import torch
    import torch._lazy.ts_backend
    from torch.utils._pytree import tree_leaves

    torch._lazy.ts_backend.init()

    class AsOnCuda(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            name, kwargs = getattr(function, "__name__", ""), kwargs or {}
            tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
            # A scalar on the CPU counts as a number, except in a list of tensors.
            places = {e.device.type for e in tensors if e.ndim or not e.is_cpu or name == "stack"}
            if {"cpu", "lazy"} <= places and name not in (
                "copy_",
                "to",
                "__getitem__",
                "__setitem__",
            ):
                raise RuntimeError(f"{name} is given tensors on {places}")
            if name in ("numpy", "__array__") and places == {"lazy"}:
                raise TypeError("A tensor must be copied to the host first.")
            if name == "backward":  # Else each step would compute all the steps before it again.
                torch._lazy.mark_step()
            return function(*args, **kwargs)

    from fitrig.callbacks.backends import device

    type(device).can_copy_later = lambda self, value: torch.is_tensor(value) and not value.is_cpu
    # Unlike a GPU, the lazy device cannot be read from one thread while another trains on it.
    start = type(device).start_copies
    type(device).start_copies = lambda *given, **named: iter(list(start(*given, **named)))
    return AsOnCuda(), lambda value: value.device.type == "lazy"


if __name__ == "__main__":
    simulation, is_there = globals()[f"on_{os.environ['KERAS_BACKEND']}"]()
    sys.path.insert(0, str(ROOT / "benchmarks"))
    import main_paths

    from fitrig.callbacks.backends import device

    type(device).accelerators = lambda self: ["simulated"]
    room = itertools.cycle([0, 2**40, 2**40])  # Copies go to the host and to the device in turn.
    type(device).spare_memory_bytes = lambda self: next(room)
    with simulation:
        assert is_there(main_paths.new_model().weights[0].value)
        sys.exit(not main_paths.main())
