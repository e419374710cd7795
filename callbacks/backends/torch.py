"""PyTorch."""

from __future__ import annotations

import os
from typing import Any, Iterator, Sequence

import numpy as np
import torch

from ..compat.version import keras
from ..core.process import handed_out
from .base import Buffer, Device, Tensor, too_late_to_set

_CUBLAS, _CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG", ":4096:8"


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
        # A row of plain numbers is on the CPU. Indexing with a tensor would wait for the device.
        row = value.unsqueeze(0).to(self._tensor.device, non_blocking=True)
        self._tensor.index_copy_(0, index.reshape(1), row)

    def to_host(self) -> Any:
        return self._tensor.cpu().numpy()


def _dense(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


class TorchDevice(Device):
    def buffer(self, shape: Sequence[int], dtype: str) -> Buffer:
        return _Tensor(shape, dtype)

    def detach(self, value: Any, dtype: str | None = None) -> Tensor:
        tensor = value if type(value) is torch.Tensor else keras.ops.convert_to_tensor(value)
        tensor = tensor.detach() if tensor.requires_grad else tensor
        wanted = tensor.dtype if dtype is None else getattr(torch, dtype)
        return tensor if tensor.dtype is wanted else tensor.to(wanted)

    def stack(self, scalars: Sequence[Any]) -> Tensor:
        values = [s if type(s) in (int, float) else self.detach(s, "float32") for s in scalars]
        devices = [each.device for each in values if self.is_tensor(each)]
        where = next((each for each in devices if each.type != "cpu"), "cpu")
        # To copy a number to a GPU is to wait for it, and to fill a tensor there is not.
        return torch.stack(
            [
                each.to(where)
                if self.is_tensor(each)
                else torch.full((), each, dtype=torch.float32, device=where)
                for each in values
            ]
        )

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        norms = [torch.linalg.vector_norm(each.detach().float()) for each in map(_dense, gradients)]
        return torch.linalg.vector_norm(torch.stack(norms))

    def dense(self, gradient: Tensor) -> Tensor:
        return gradient.to_dense()

    def stack_tensors(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(tensors))

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def joined_on_host(self, tensors: Sequence[Tensor]) -> Any:
        if isinstance(tensors[0], np.ndarray):
            return np.concatenate(tensors, axis=None)
        return torch.cat(tuple(tensors)).cpu().numpy()

    def wait_for(self, tensor: Tensor) -> bool:
        is_elsewhere = self.is_tensor(tensor) and not tensor.is_cpu
        if is_elsewhere:
            tensor.cpu()
        return is_elsewhere

    def view(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value
        tensor = value if self.is_tensor(value) else keras.ops.convert_to_tensor(value)
        tensor = tensor.detach().cpu()
        return keras.ops.convert_to_numpy(tensor) if tensor.itemsize < 4 else tensor.numpy()

    def can_copy_later(self, value: Any) -> bool:
        return self.is_tensor(value) and bool(value.is_cuda)

    def is_on_an_accelerator(self, value: Any) -> bool:
        return self.is_tensor(value) and not value.is_cpu

    def start_copies(self, values: Sequence[Any], on_device: bool) -> Iterator[Any]:
        # A copy to the host that does not block goes to pinned memory.
        copies = [
            each.detach().to(each.device if on_device else "cpu", non_blocking=True, copy=True)
            for each in values
        ]
        gpus = {each.device for each in values if each.is_cuda}
        events = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

        def arrays() -> Iterator[Any]:
            for event in events:
                event.synchronize()
            streams = {gpu: torch.cuda.Stream(gpu) for gpu in gpus}  # Training has its own.
            for copy in handed_out(copies):
                with torch.cuda.stream(streams.get(copy.device)):
                    array = self.view(copy)
                yield array

        return arrays()

    def copies(self, values: Sequence[Any], to_host: bool) -> list[Any]:
        return [each.detach().to("cpu" if to_host else each.device, copy=True) for each in values]

    def spare_memory_bytes(self) -> int:
        # PyTorch keeps for itself all that it has once used.
        return int(torch.cuda.mem_get_info()[0]) if torch.cuda.is_initialized() else 0

    def dtype_name(self, tensor: Tensor) -> str:
        return str(tensor.dtype).rpartition(".")[2]

    def threads(self) -> int:
        return int(torch.get_num_threads())

    def is_deterministic(self) -> bool:
        return torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark

    def make_deterministic(self) -> None:
        if torch.cuda.is_initialized() and _CUBLAS not in os.environ:
            raise too_late_to_set(f"{_CUBLAS}={_CUBLAS_WORKSPACE}")
        os.environ.setdefault(_CUBLAS, _CUBLAS_WORKSPACE)
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False

    def accelerators(self) -> list[str]:
        return [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]

    def peak_memory_bytes(self) -> int | None:
        if not torch.cuda.is_initialized():
            return None
        return int(max(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count()))))
