"""PyTorch."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import torch

from ..compat.version import keras
from .base import Buffer, Device, Tensor


class _Tensor(Buffer):
    def __init__(self, shape: Sequence[int], dtype: str) -> None:
        self._tensor = keras.ops.zeros(tuple(shape), dtype)

    def get(self) -> Tensor:
        return self._tensor.clone()

    def set(self, value: Tensor) -> None:
        self._tensor[...] = value

    def add(self, value: Tensor) -> None:
        self._tensor.add_(value)

    def set_row(self, index: Tensor, value: Tensor) -> None:
        # Indexing with a tensor would wait for the device.
        self._tensor.index_copy_(0, index.reshape(1), value.unsqueeze(0))

    def to_host(self) -> Any:
        return self._tensor.cpu().numpy()


class TorchDevice(Device):
    def buffer(self, shape: Sequence[int], dtype: str) -> Buffer:
        return _Tensor(shape, dtype)

    def detach(self, value: Any, dtype: str | None = None) -> Tensor:
        tensor = keras.ops.convert_to_tensor(value).detach()
        return tensor if dtype is None else tensor.to(getattr(torch, dtype))

    def stack(self, scalars: Sequence[Any]) -> Tensor:
        return torch.stack([self.detach(scalar, "float32") for scalar in scalars])

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        squares = [gradient.detach().float().square().sum() for gradient in gradients]
        return torch.stack(squares).sum().sqrt()

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def all_to_host(self, tensors: Sequence[Tensor]) -> list[Any]:
        if not tensors or isinstance(tensors[0], np.ndarray):
            return list(tensors)
        return list(torch.stack(tuple(tensors)).cpu().numpy())

    def wait_for(self, tensors: Sequence[Tensor]) -> bool:
        elsewhere = [each for each in tensors if self.is_tensor(each) and not each.is_cpu]
        return bool(self.all_to_host(elsewhere))

    def view(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value
        tensor = keras.ops.convert_to_tensor(value).detach().cpu()
        return keras.ops.convert_to_numpy(tensor) if tensor.itemsize < 4 else tensor.numpy()

    def dtype_name(self, tensor: Tensor) -> str:
        return str(tensor.dtype).rpartition(".")[2]

    def threads(self) -> int:
        return int(torch.get_num_threads())

    def accelerators(self) -> list[str]:
        return [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]

    def peak_memory_bytes(self) -> int | None:
        if not torch.cuda.is_initialized():
            return None
        return int(max(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count()))))
