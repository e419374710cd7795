"""What differs between JAX, PyTorch, TensorFlow and the IPU: devices, variables and clusters."""

from __future__ import annotations

from ..compat.version import BACKEND
from .base import Device

device: Device
if BACKEND == "tensorflow":
    from .tensorflow import TensorFlowDevice

    device = TensorFlowDevice()
elif BACKEND == "jax":
    from .jax import JaxDevice

    device = JaxDevice()
elif BACKEND == "torch":
    from .torch import TorchDevice

    device = TorchDevice()
else:
    raise ImportError(f"fitrig needs Keras on TensorFlow, JAX or PyTorch, not on {BACKEND!r}.")
