"""The few operations that a run needs of any store that fsspec knows."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Callable, Container, Iterable, Iterator, Mapping, TypeVar
from urllib.parse import unquote

from ..core.errors import BadInputError
from ..core.installation import needs_extra
from ..core.secrets import without_credentials, without_secrets

Result = TypeVar("Result")

_REQUESTS_AT_ONCE = 8
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# How a store with real files opens one only if it is new. paramiko's "x" alone cannot write.
_EXCLUSIVE_MODES = {"file": "xb", "sftp": "wxb"}
_S3_WITH_KEYS = re.compile(r"(s3a?://)([^/:@]+):(\S+)@(.*)")


class Bucket:
    """The objects under one URL, by their keys. Any failure is an `OSError` that holds no secret.

    Only the store's own "no such object" counts as absence. So fsspec's `exists`, `isdir` and
    `walk` are not used: they answer "nothing there" to any error.

    Attributes:
        name: The URL without its credentials.
        refuses_overwrites: Whether `create` is known to fail on a key that is taken.

    Raises:
        BadInputError: If the URL or the options cannot be used, or a package is missing.
    """

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.name: str = without_credentials(url).rstrip("/")
        self.refuses_overwrites = False
        self._credentials = {"url": url, "storage_options": options}
        if keys := _S3_WITH_KEYS.fullmatch(url):  # s3fs would take them for the bucket's name.
            url = keys[1] + keys[4]
            options = {**options, "key": unquote(keys[2]), "secret": unquote(keys[3])}
        self._url, self._options = url, dict(options)
        try:
            import fsspec

            store, root = fsspec.core.url_to_fs(url, **options)
        except ImportError as error:
            if extra := _EXTRAS.get(url.partition(":")[0]):
                raise needs_extra(self.name, extra, error) from None
            advice = "pip install fsspec, and its package for this store"
            raise BadInputError(f"{self.name} needs {advice} ({error}).") from None
        except Exception as error:
            raise BadInputError(f"Cannot open {self.name}: {self._described(error)}") from None
        self._root, self._has_folders = root.rstrip("/"), not store.async_impl
        protocols = [store.protocol] if isinstance(store.protocol, str) else store.protocol
        self._exclusive_mode = next(filter(None, map(_EXCLUSIVE_MODES.get, protocols)), None)
        self._accepts_a_condition = not self._has_folders or self._exclusive_mode is not None
        if not self._root:
            raise BadInputError(f"{self.name} names no bucket.")

    def list(self, folder: str) -> dict[str, int]:
        """Return the size of each object under a folder, or with "" of all objects."""

        def find(store: Any) -> dict[str, int]:
            store.invalidate_cache()
            if _lists_a_prefix_at_once(store):
                entries = store.find(self._path(folder), detail=True).values()
            else:
                entries = _walk(store, _entries(store, self._path(folder)))
            sizes = {self._key_of(entry): entry["size"] for entry in entries}
            return {key: size for key, size in sizes.items() if _is_under(folder, key)}

        with contextlib.suppress(FileNotFoundError):
            return self._request(find)
        return {}

    def first_key(self, names: Container[str], but: Callable[[str], Any]) -> str | None:
        """Return the key of any object that has one of these names, or is in a folder that has."""

        def find(store: Any) -> str | None:
            store.invalidate_cache()
            entries = _entries(store, self._root)
            named = [entry for entry in entries if self._key_of(entry).rstrip("/") in names]
            keys = map(self._key_of, _walk(store, named))
            return next((key for key in keys if not key.endswith("/") and not but(key)), None)

        return self._request(find)

    def read(self, key: str, most_bytes: int | None = None) -> bytes:
        part = {} if most_bytes is None else {"start": 0, "end": most_bytes}
        return bytes(self._request(lambda store: store.cat_file(self._path(key), **part)))

    def write(self, key: str, content: bytes) -> None:
        self._request(lambda store: store.pipe_file(self._new_path(store, key), content))

    def create(self, key: str, content: bytes) -> None:
        """Write an object, on the condition that its key is free if the store takes one.

        Raises:
            FileExistsError: If the store says that the key is taken.
        """

        def create(store: Any) -> None:
            path = self._new_path(store, key)
            if self._has_folders:
                with store.open(path, self._exclusive_mode) as file:
                    file.write(content)
                return
            try:
                store.pipe_file(path, content, mode="create")
            except Exception as error:
                # s3fs knows a refusal only in AWS's own words, which other servers do not use.
                answer = f"{error!r} {error.__cause__}"
                if "PreconditionFailed" in answer:
                    raise FileExistsError(key) from None
                self._accepts_a_condition = "NotImplemented" not in answer
                raise

        try:
            if self._accepts_a_condition:
                return self._request(create)
        except OSError:
            if self._accepts_a_condition:
                raise
        return self.write(key, content)

    def test_the_condition(self, key: str, content: bytes) -> None:
        """Find out whether the store refuses overwrites, by creating an object of ours again."""
        try:
            self.create(key, content)
        except OSError as error:
            self.refuses_overwrites = isinstance(error, FileExistsError)

    def upload(self, path: Path, key: str) -> None:
        self._request(lambda store: store.put_file(os.fspath(path), self._new_path(store, key)))

    def download(self, key: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._request(lambda store: store.get_file(self._path(key), os.fspath(path)))

    def delete(self, keys: Iterable[str]) -> None:
        self.each(self._delete, keys)

    def each(self, work: Callable[[Any], Any], items: Iterable[Any]) -> Any:
        """Call a function on each item, several at a time, and return the results."""
        items = tuple(items)
        if len(items) < 2 or self._has_folders:
            return [work(item) for item in items]
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "fitrig-bucket") as pool:
            return [*pool.map(work, items)]

    def _delete(self, key: str) -> None:
        def delete(store: Any) -> None:
            with contextlib.suppress(FileNotFoundError):
                store.rm_file(self._path(key))
            folder = key
            # Each upload has a folder of its own, which would be left empty.
            while self._has_folders and folder.startswith("files/") and folder.count("/") > 1:
                folder = posixpath.dirname(folder)
                with contextlib.suppress(OSError):
                    store.rmdir(self._path(folder))

        self._request(delete)

    def _request(self, work: Callable[[Any], Result]) -> Result:
        """Call a function with the store's client. Every request in this file is safe to repeat."""
        try:
            return self._try(work)
        except OSError as error:
            # The clients of object stores try again by themselves. sftp's stays disconnected.
            if type(error) is not OSError or not self._has_folders:
                raise
        return self._try(work)

    def _try(self, work: Callable[[Any], Result]) -> Result:
        import fsspec

        store = None
        try:
            # fsspec keeps one for each process. That of a parent does not work after a fork.
            store = fsspec.core.url_to_fs(self._url, **self._options)[0]
            return work(store)
        except Exception as error:  # Each client has exceptions of its own.
            kinds = (FileNotFoundError, FileExistsError) if store is not None else ()
            kind = next((kind for kind in kinds if isinstance(error, kind)), OSError)
            if kind is OSError and store is not None and self._has_folders:
                store.clear_instance_cache()  # The next request makes a new connection.
            raise kind(self._described(error)) from None

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}"

    def _key_of(self, entry: Mapping[str, Any]) -> str:
        return str(entry["name"]).lstrip("/")[len(self._root.lstrip("/")) + 1 :]

    def _new_path(self, store: Any, key: str) -> str:
        if self._has_folders:  # An object store would make the bucket.
            store.makedirs(posixpath.dirname(self._path(key)), exist_ok=True)
        return self._path(key)

    def _described(self, error: Exception) -> str:
        return str(without_secrets(f"{type(error).__name__}: {error}", self._credentials))


def _lists_a_prefix_at_once(store: Any) -> bool:
    """Return whether the store has a `find` of its own, and not fsspec's, which walks."""
    from fsspec.asyn import AsyncFileSystem

    return bool(store.async_impl) and type(store)._find is not AsyncFileSystem._find


def _is_under(folder: str, key: str) -> bool:
    """Consoles of object stores mark a folder with an object whose key ends in a slash."""
    return (not folder or key.startswith(f"{folder}/")) and not key.endswith("/")


def _entries(store: Any, folder: str) -> list[dict[str, Any]]:
    try:
        entries = store.ls(folder, detail=True)
    except FileNotFoundError:
        return []
    return [entry for entry in entries if entry["name"].strip("/") != folder.strip("/")]


def _walk(store: Any, entries: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for entry in entries:
        if entry["type"] == "directory":
            yield from _walk(store, _entries(store, entry["name"]))
        else:
            yield entry
