"""The few operations that a run needs of any store that fsspec knows."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping
from urllib.parse import unquote

from ..core.errors import BadInputError
from ..core.installation import needs_extra
from ..core.secrets import without_secrets

_REQUESTS_AT_ONCE = 8
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_S3_WITH_KEYS = re.compile(r"(s3a?://)([^/:@]+):(\S+)@(.*)")


class Bucket:
    """The objects under one URL, by their keys. Any failure is an `OSError` that holds no secret.

    Attributes:
        name: The URL without its credentials.

    Raises:
        BadInputError: If the URL or the options cannot be used, or a package is missing.
    """

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.name: str = without_secrets(url).rstrip("/")
        self._secrets = {"url": url, "storage_options": options}
        self._has_conditional_write = True
        if keys := _S3_WITH_KEYS.fullmatch(url):  # s3fs would take them for the bucket's name.
            url = keys[1] + keys[4]
            options = {**options, "key": unquote(keys[2]), "secret": unquote(keys[3])}
        self._url, self._options = url, dict(options)
        try:
            import fsspec

            self._root = fsspec.core.url_to_fs(url, **options)[1].rstrip("/")
        except ImportError as error:
            if extra := _EXTRAS.get(url.partition(":")[0]):
                raise needs_extra(self.name, extra, error) from None
            advice = "pip install fsspec, and its package for this store"
            raise BadInputError(f"{self.name} needs {advice} ({error}).") from None
        except Exception as error:
            raise BadInputError(f"Cannot open {self.name}: {self._described(error)}") from None
        if not self._root:
            raise BadInputError(f"{self.name} names no bucket.")

    @property
    def _store(self) -> Any:
        import fsspec

        # fsspec keeps one for each process. That of a parent does not work after a fork.
        return fsspec.core.url_to_fs(self._url, **self._options)[0]

    def list(self, folder: str) -> dict[str, int]:
        """Return the size of each object under a folder."""
        with self._reporting(), contextlib.suppress(FileNotFoundError):
            store = self._store
            store.invalidate_cache()
            found = store.find(self._path(folder), detail=True)
            root = self._root.lstrip("/")
            return {path.lstrip("/")[len(root) + 1 :]: e["size"] for path, e in found.items()}
        return {}

    def read(self, key: str) -> bytes:
        with self._reporting():
            return bytes(self._store.cat_file(self._path(key)))

    def write(self, key: str, content: bytes) -> None:
        with self._reporting():
            self._store.pipe_file(self._new_path(key), content)

    def create(self, key: str, content: bytes) -> None:
        """Write an object, or raise `FileExistsError`: in one move, where the store can."""
        with self._reporting():
            store, path = self._store, self._new_path(key)
            if getattr(store, "local_file", False):
                with store.open(path, "xb") as file:
                    file.write(content)
                return
            try:
                if self._has_conditional_write:
                    store.pipe_file(path, content, mode="create")
                    return
            except OSError as error:
                if "NotImplemented" not in f"{error} {error.__cause__}":
                    raise
                self._has_conditional_write = False
            if store.exists(path):
                raise FileExistsError(key)
            store.pipe_file(path, content)

    def upload(self, path: Path, key: str) -> None:
        with self._reporting():
            self._store.put_file(os.fspath(path), self._new_path(key))

    def download(self, key: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._reporting():
            self._store.get_file(self._path(key), os.fspath(path))

    def delete(self, keys: Iterable[str]) -> None:
        self.each(self._delete, keys)

    def each(self, work: Callable[[Any], Any], items: Iterable[Any]) -> Any:
        """Return a list of the results, for which several requests are made at a time."""
        items = tuple(items)
        if len(items) < 2 or not self._store.async_impl:
            return [work(item) for item in items]
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "fitrig-bucket") as pool:
            return [*pool.map(work, items)]

    def _delete(self, key: str) -> None:
        store = self._store
        with self._reporting(), contextlib.suppress(FileNotFoundError):
            store.rm_file(self._path(key))
        # A store with real folders would be left with one for each file.
        while key.startswith("files/") and not store.async_impl and key.count("/") > 1:
            key = posixpath.dirname(key)
            with contextlib.suppress(OSError):
                store.rmdir(self._path(key))

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}"

    def _new_path(self, key: str) -> str:
        if not self._store.async_impl:  # Object stores have no folders, and would make the bucket.
            self._store.makedirs(posixpath.dirname(self._path(key)), exist_ok=True)
        return self._path(key)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each client has exceptions of its own.
            kinds = (FileNotFoundError, FileExistsError)
            kind = next((kind for kind in kinds if isinstance(error, kind)), OSError)
            raise kind(self._described(error)) from None

    def _described(self, error: Exception) -> str:
        return str(without_secrets(f"{type(error).__name__}: {error}", self._secrets))
