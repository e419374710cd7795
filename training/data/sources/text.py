"""Texts with labels: `data.name: text`."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, field_serializer, field_validator, model_validator

from ....callbacks.core.errors import BadInputError
from ....callbacks.core.messages import logger
from ....callbacks.storage.files import write_text
from ...fields.encodings import known_encoding
from ...fields.sections import Count, FullPath, key_error
from ..arrays import class_numbers
from ..config import DataConfig
from ..feed import Feed
from ..splits import HIDDEN_LABEL, Samples, SampleSet, Source, Splits
from ..text.reading import (
    TEXT_FILES,
    Columns,
    Labelled,
    class_order,
    from_lists,
    read_dataset,
    read_labelled,
)
from ..tokens import Tokenizer, Tokens

_LISTS_FILE = "texts.jsonl"
_Split = str | None


class Text(DataConfig):
    """Labelled texts from files or from a data set.

    Its samples are strings until `tokenized` is given the model's tokenizer.
    """

    path: FullPath | None = None
    """A CSV, TSV or JSON Lines file, or a folder of texts for each class."""
    validation_path: FullPath | None = None
    """The validation set, if apart."""
    test_path: FullPath | None = None
    """The test set, if apart."""
    dataset: str | None = None
    """A name or a folder for Hugging Face datasets."""
    split: str = "train"
    """The data set's split to train on."""
    validation_split_name: _Split = None
    """The data set's split to validate on."""
    test_split_name: _Split = None
    """The data set's split to test on."""
    texts: Any = Field(default=None, exclude=True)
    """The texts as a list. The run keeps it in `assets/`."""
    labels: Any = Field(default=None, exclude=True)
    """A label for each of those."""
    text_column: str = "text"
    """The column or key that holds the texts."""
    label_column: str = "label"
    """The column or key that holds the labels."""
    encoding: str | None = None
    """That of the files, such as `cp1251` or `gbk`. By default it is detected."""
    max_length: Annotated[Count, Field(ge=3)] = 128
    """Tokens to keep of a text."""

    @field_validator("encoding")
    @classmethod
    def _known(cls, encoding: str | None) -> str | None:
        return encoding and known_encoding(encoding)

    @model_validator(mode="after")
    def _consistent(self) -> Text:
        given = [key for key in ("path", "dataset", "texts") if getattr(self, key) is not None]
        if len(given) > 1:
            raise key_error(given[1], f"cannot be set beside data.{given[0]}")
        if (self.texts is None) != (self.labels is None):
            raise key_error("labels", "and data.texts must be given together")
        for key in ("validation_split_name", "test_split_name"):
            if getattr(self, key) and not self.dataset:
                raise key_error(key, "needs a data.dataset")
        plain = Feed()
        for key in ("augment", "normalize", "engine", "image_size", "pixel_range"):
            if getattr(self, key) != getattr(plain, key, None):
                raise key_error(key, "is for images, and cannot be used with text")
        return self

    @field_serializer("path")
    def _path_of_lists(self, path: str | None) -> str | None:
        return path if self.texts is None else f"assets/{_LISTS_FILE}"

    def read(self) -> Source:
        sets = self._read_sets()
        names = sets["train"].class_names or class_order(sets["train"].labels)
        if len(names) < 2:
            where = self.path or self.dataset or "data.labels"
            raise BadInputError(f"{where}: every text has the same label.")
        if HIDDEN_LABEL not in names and any(HIDDEN_LABEL in e.labels for e in sets.values()):
            names = [*names, HIDDEN_LABEL]
        numbered = {
            key: Samples(np.array(each.texts, object), class_numbers(each.labels, names, key))
            for key, each in sets.items()
        }
        return Source(numbered["train"], numbered.get("test"), names, numbered.get("validation"))

    def tokenized(self, data: Splits, tokenizer: Tokenizer) -> Splits:
        def encode(samples: SampleSet) -> Tokens:
            assert isinstance(samples, Samples)
            return tokenizer.encode(samples.x.tolist(), samples.y)

        tokenizer.limit(self.max_length)
        train = encode(data.train)
        cut = np.mean(train.ends - train.starts >= self.max_length)
        if cut > 0.05:
            logger.warning(
                "fitrig: %.0f%% of the texts are cut at data.max_length, %d tokens.",
                100 * cut,
                self.max_length,
            )
        held_out = {"validation": encode(data.validation), "test": data.test and encode(data.test)}
        return dataclasses.replace(data, train=train, **held_out, tokenizer=tokenizer)  # type: ignore[arg-type]

    def save_assets(self, folder: Path) -> None:
        if self.texts is not None:
            texts, labels, _ = from_lists(self.texts, self.labels)
            keys = self.text_column, self.label_column
            rows = (dict(zip(keys, row, strict=True)) for row in zip(texts, labels, strict=True))
            write_text(folder / _LISTS_FILE, "".join(json.dumps(row) + "\n" for row in rows))

    def _read_sets(self) -> dict[str, Labelled]:
        columns = Columns(self.text_column, self.label_column)
        files = TEXT_FILES._replace(follows_links=self._rule.reads_avif_and_links)
        how = columns, self.encoding, files
        if self.texts is not None:
            sets = {"train": from_lists(self.texts, self.labels)}
        elif self.dataset is not None:
            splits = {"validation": self.validation_split_name, "test": self.test_split_name}
            wanted = {key: name for key, name in {"train": self.split, **splits}.items() if name}
            sets = {key: read_dataset(self.dataset, name, columns) for key, name in wanted.items()}
        elif self.path is not None:
            sets = read_labelled(self.path, *how)
        else:
            raise BadInputError("Say where the texts are, as in --data.path=reviews.csv.")
        for key, path in (("validation", self.validation_path), ("test", self.test_path)):
            if path is not None:
                sets[key] = read_labelled(path, *how)["train"]
        return sets
