"""The data sources by name."""

from __future__ import annotations

from typing import Any, cast

from ...fields.sections import choose
from ..config import DataConfig
from .array_files import Idx, Npz
from .from_function import FromFunction
from .image_folder import ImageFolder
from .published import Cifar10, Digits, FashionMnist, Mnist
from .synthetic import Synthetic
from .text import Text
from .tfrecords import TfRecords

SOURCES: dict[str, type[DataConfig]] = {
    "cifar10": Cifar10,
    "digits": Digits,
    "fashion_mnist": FashionMnist,
    "idx": Idx,
    "images": ImageFolder,
    "mnist": Mnist,
    "npz": Npz,
    "synthetic": Synthetic,
    "text": Text,
    "tfrecords": TfRecords,
    "module:function": FromFunction,
}


def data_section(value: Any) -> DataConfig:
    if isinstance(value, dict) and ":" in str(value.get("name")):
        return FromFunction.model_validate(value)
    return cast(DataConfig, choose(value, "digits", SOURCES, "data sources"))
