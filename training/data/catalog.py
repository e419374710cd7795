"""The data sources by name."""

from __future__ import annotations

from typing import Any, cast

from ..config.fields import choose
from .config import DataConfig
from .digits import Digits
from .mnist import FashionMnist, Mnist
from .npz import Npz

SOURCES: dict[str, type[DataConfig]] = {
    "digits": Digits,
    "fashion_mnist": FashionMnist,
    "mnist": Mnist,
    "npz": Npz,
}


def data_section(value: Any) -> DataConfig:
    return cast(DataConfig, choose(value, "digits", SOURCES, "data sources"))
