"""The data sources by name."""

from __future__ import annotations

from typing import Any, cast

from ..config.fields import choose
from .cifar import Cifar10
from .config import DataConfig
from .digits import Digits
from .external import FromFunction
from .folders import ImageFolder
from .idx import Idx
from .mnist import FashionMnist, Mnist
from .npz import Npz
from .synthetic import Synthetic
from .text.source import Text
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
