"""Stands between a run and fsspec's client of its store, to fail its requests one at a time."""

import collections
import contextlib
import errno
import re
import threading
from pathlib import Path
from unittest import mock

import fsspec

READS = ("ls", "find", "cat_file", "get_file")
WRITES = ("pipe_file", "put_file", "open", "rm_file")
# An offset in a log, a trainer's name, and a checksum or a segment's name.
_RANDOM = r"\d{15}$|(?<=/)\d{10}[0-9a-f]{4}|-[0-9a-f]{8,12}(?=/|$)"


class Store:
    """Calls `around(point, request, half)` in place of each request.

    A point is the method, the key without its random parts, and how often the two have come
    together. `request` makes the request. `half` leaves what a write that was cut short would.
    """

    def __init__(self, url, around):
        self._root = url.partition("://")[2]
        self._around = around
        self._counts = collections.Counter()
        self._turn = threading.RLock()

    @contextlib.contextmanager
    def watching(self):
        real = fsspec.core.url_to_fs

        def url_to_fs(url, **options):
            store, root = real(url, **options)
            return _proxy(store, self._request), root

        with mock.patch.object(fsspec.core, "url_to_fs", url_to_fs):
            yield

    def _request(self, store, method, *arguments, **named):
        path = str(arguments[method == "put_file"])
        key = re.sub(_RANDOM, "", path[len(self._root) :])

        def half():
            if not store.async_impl and method in ("pipe_file", "put_file", "open"):
                content = Path(arguments[0]).read_bytes() if method == "put_file" else arguments[1]
                content = b'{"number": ' * 2 if method == "open" else content
                with contextlib.suppress(FileExistsError), open(path, "xb") as file:
                    file.write(content[: len(content) // 2])

        with self._turn:
            self._counts[method, key] += 1
            point = method, key, self._counts[method, key]
            return self._around(point, lambda: getattr(store, method)(*arguments, **named), half)


def failure():
    return OSError(errno.EIO, "The store has failed")


def _proxy(store, request):
    class Proxy:
        _find = getattr(type(store), "_find", None)

        def __getattr__(self, name):
            if name in (*READS, *WRITES):
                return lambda *arguments, **named: request(store, name, *arguments, **named)
            return getattr(store, name)

    return Proxy()
