"""Stands between a run and the system calls on its folder, to fail them one at a time."""

import collections
import contextlib
import io
import os
import re
import threading
from pathlib import Path
from unittest import mock

_BY_PATH = ("open", "replace", "unlink", "mkdir", "listdir", "scandir", "stat", "lstat")


class FileOperations:
    """Calls `before(point)` ahead of each operation, which may raise in its place.

    A point is the thread, the call, the file, and how often those three have come together. A write
    counts twice: before it, and once half of it is done. No two operations run at once.
    """

    def __init__(self, folder, before):
        self._folder = str(Path(folder).absolute())
        self._before = before
        self._counts = collections.Counter()
        self._paths = {}
        self._turn = threading.RLock()
        self._is_inside = False

    @contextlib.contextmanager
    def watching(self):
        with contextlib.ExitStack() as patches:
            for name in (*_BY_PATH, "fsync"):
                patches.enter_context(mock.patch.object(os, name, self._call(name)))
            patches.enter_context(mock.patch.object(io, "open", self._opener(io.open)))
            yield

    @contextlib.contextmanager
    def _operation(self, call, path):
        with self._turn:
            if self._is_ours(path) and not self._is_inside:
                name = re.sub(r"partial-\w+", "partial", os.path.relpath(path, self._folder))
                kind = threading.current_thread() is threading.main_thread(), call, name
                self._counts[kind] += 1
                self._is_inside = True
                try:
                    self._before((*kind, self._counts[kind]))
                finally:
                    self._is_inside = False
            yield

    def _is_ours(self, path):
        is_a_path = isinstance(path, (str, os.PathLike))
        return is_a_path and f"{os.path.abspath(path)}/".startswith(f"{self._folder}/")

    def _call(self, name):
        real = getattr(os, name)

        def call(*arguments, **named):
            target = arguments[0] if arguments else None
            with self._operation(name, self._paths.get(target) if name == "fsync" else target):
                result = real(*arguments, **named)
            if name == "open":
                self._paths[result] = target
            return result

        return call

    def _opener(self, real):
        operation = self._operation

        class File(io.FileIO):
            def readinto(self, buffer):
                with operation("read", self.name):
                    return super().readinto(buffer)

            def readall(self):
                with operation("read", self.name):
                    return super().readall()

            def truncate(self, size=None):
                with operation("truncate", self.name):
                    return super().truncate(size)

            def write(self, data):
                data = bytes(data)
                with operation("write", self.name):
                    done = super().write(data[: len(data) // 2])
                with operation("write the rest", self.name):
                    return done + super().write(data[done:])

        def open_file(path, mode="r", buffering=-1, encoding=None, errors=None, *more, **named):
            if self._is_inside or not self._is_ours(path):
                return real(path, mode, buffering, encoding, errors, *more, **named)
            with operation(f"open {mode}", path):
                raw = File(path, mode.replace("b", ""))
            kind = io.BufferedReader if "r" in mode else io.BufferedWriter
            file = (io.BufferedRandom if "+" in mode else kind)(raw, 2**16)
            return file if "b" in mode else io.TextIOWrapper(file, encoding, errors)

        return open_file
