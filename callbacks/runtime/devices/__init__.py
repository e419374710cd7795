"""State and arithmetic inside a compiled step, with one implementation for each back end."""

from __future__ import annotations

from ..stack import BACKEND
from .base import Device

device: Device
if BACKEND == "tensorflow":
    from .on_tensorflow import TensorFlowDevice

    device = TensorFlowDevice()
elif BACKEND == "jax":
    from .on_jax import JaxDevice

    device = JaxDevice()
elif BACKEND == "torch":
    from .on_torch import TorchDevice

    device = TorchDevice()
else:
    raise ImportError(f"fitrig needs Keras on TensorFlow, JAX or PyTorch, not on {BACKEND!r}.")
