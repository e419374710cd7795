"""A model's own tokenizer, and texts that are tokenized once and padded a batch at a time."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from ...callbacks.core.errors import BadInputError
from ...callbacks.storage.files import write_text
from ..process.imports import import_extra

_FINEST_STEP = 8

FILE = "tokenizer.json"

_PADDING_TOKENS = ("[PAD]", "<pad>")
_TEXTS_AT_A_TIME = 4096


@dataclasses.dataclass(frozen=True)
class Tokens:
    """Tokenized texts.

    Sample `i` is `ids[starts[i]:ends[i]]`, and `y[i]` is the number of its class.
    """

    ids: NDArray[Any]
    starts: NDArray[Any]
    ends: NDArray[Any]
    y: NDArray[Any]
    pad_id: int
    max_length: int

    def __len__(self) -> int:
        return len(self.y)

    def take(self, indices: NDArray[Any]) -> Tokens:
        parts = {name: getattr(self, name)[indices] for name in ("starts", "ends", "y")}
        return dataclasses.replace(self, **parts)

    @cached_property
    def buckets(self) -> NDArray[Any]:
        """Each sample's length, rounded up to 8, 16, ..., 64, 80, 96, 112, 128, 160 and so on.

        A compiler that needs fixed shapes then sees 20 of them up to 512 tokens.
        """
        lengths = np.maximum(self.ends - self.starts, 1)
        steps = np.maximum(2 ** np.log2(lengths).astype(np.int64) // 4, _FINEST_STEP)
        return np.asarray(np.minimum(-(-lengths // steps) * steps, self.max_length))

    def inputs(self, indices: NDArray[Any]) -> NDArray[Any]:
        """Return these samples, padded to the bucket of the longest."""
        width = self.buckets[indices].max(initial=min(_FINEST_STEP, self.max_length))
        places = self.starts[indices, None] + np.arange(width)
        is_text = places < self.ends[indices, None]
        return np.where(is_text, self.ids.take(places, mode="clip"), np.int32(self.pad_id))

    @property
    def first(self) -> NDArray[Any]:
        return np.asarray(self.inputs(np.arange(1))[0])

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256((self.ends - self.starts).tobytes() + self.y.tobytes())
        for start, end in zip(self.starts.tolist(), self.ends.tolist(), strict=True):
            digest.update(self.ids[start:end].data)
        return digest.hexdigest()


class Tokenizer:
    """A model's tokenizer.

    Its file records the padding and the length limit, so `tokenizers` can use it as it is.
    """

    def __init__(self, definition: Any, name: object) -> None:
        self._definition = definition
        self._compiled = definition.compile()
        vocabulary = self._compiled.get_vocab()
        token = next((each for each in _PADDING_TOKENS if each in vocabulary), None)
        if token is None:
            raise BadInputError(f"The tokenizer of {name} has no token for padding.")
        self.pad_id: int = vocabulary[token]
        definition.padding = _library().Padding(pad_id=self.pad_id, pad_token=token)

    @classmethod
    def read(cls, path: Path) -> Tokenizer:
        library = _library()
        try:
            definition = library.Tokenizer.from_file(path)
        except Exception as error:  # The library raises a bare Exception.
            raise BadInputError(f"Cannot read the tokenizer {path}: {error}") from None
        return cls(definition, path)

    @classmethod
    def of_model(cls, name: str, find: Callable[[str], Path | None]) -> Tokenizer:
        """Read a model's `tokenizer.json`, or else the `vocab.txt` of an older BERT."""
        if path := find(FILE):
            return cls.read(path)
        vocabulary, settings = find("vocab.txt"), find("tokenizer_config.json")
        if vocabulary is None:
            raise BadInputError(
                f"{name} has neither {FILE} nor vocab.txt, so it is not a model for text."
            )
        options = json.loads(settings.read_text("utf-8")) if settings else {}
        return cls(_word_pieces(vocabulary, options), name)

    def limit(self, max_length: int) -> None:
        """Cut longer texts at their end. The special tokens count."""
        self._definition.truncation = _library().Truncation(max_length)

    def encode(self, texts: Sequence[str], labels: Any = None) -> Tokens:
        parts = []
        lengths: list[int] = []
        for start in range(0, len(texts), _TEXTS_AT_A_TIME):
            encodings = self._compiled.encode_batch(
                [normalize("NFC", text) for text in texts[start : start + _TEXTS_AT_A_TIME]],
                encode_special_tokens=True,  # A "[PAD]" or a "[SEP]" in a text is only text.
                padding=None,
                truncation=self._definition.truncation,
            )
            ids = [each.ids for each in encodings]
            parts.append(np.fromiter(itertools.chain.from_iterable(ids), np.int32))
            lengths += map(len, ids)
        ends = np.cumsum(lengths)
        y = np.zeros(len(texts), np.int32) if labels is None else labels
        longest = self._definition.truncation.max_length
        return Tokens(np.concatenate(parts), ends - lengths, ends, y, self.pad_id, longest)

    def save(self, folder: Path) -> None:
        write_text(folder / FILE, self._definition.to_str())


def _word_pieces(vocabulary: Path, options: dict[str, Any]) -> Any:
    library = _library()
    words = vocabulary.read_text("utf-8").removesuffix("\n").split("\n")
    ids = {word: number for number, word in enumerate(words)}
    for missing in sorted({"[CLS]", "[SEP]", "[UNK]"} - ids.keys()):
        raise BadInputError(f"{vocabulary} is not a BERT vocabulary: it has no {missing}.")
    definition = library.Tokenizer(library.models.WordPiece(ids))
    definition.normalizer = library.normalizers.BertNormalizer(
        lowercase=options.get("do_lower_case", True), strip_accents=options.get("strip_accents")
    )
    definition.pre_tokenizer = library.pre_tokenizers.BertPreTokenizer()
    template = [{"ids": [ids["[CLS]"]]}, {"seq": "A"}, {"ids": [ids["[SEP]"]]}]
    definition.post_processor = library.processors.TemplateProcessing(template)
    return definition


def _library() -> Any:
    return import_extra("tokenizers", "transfer", "Text")
