"""Reading files that someone else may write to meanwhile."""

import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np
import numpy.typing as npt

from shoestring import _core
from shoestring._checkpoint.errors import changed_error
from shoestring._errors import Error

ByteArray: TypeAlias = npt.NDArray[np.uint8]
Stamp: TypeAlias = tuple[int, int, int, int]

NO_BYTES: ByteArray = np.frombuffer(b"", np.uint8)


def stamp_of(status: os.stat_result) -> Stamp:
    """Gives what changes when a file is written to or replaced. `cp -p` keeps the first time."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Inputs:
    """Maps files, and can tell afterwards whether all that was read of them is true.

    Call `verify` before a result counts. As a context it does so after any error, of which a change
    is the likelier cause.
    """

    def __init__(self) -> None:
        self._maps: dict[Path, tuple[_core.MappedFile, Stamp]] = {}
        self._finished: dict[Path, Stamp] = {}

    def map(self, path: Path) -> ByteArray:
        """Views a file's bytes, which keeps no descriptor open. A pipe's are read."""
        if path not in self._maps:
            with path.open("rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if status.st_size == 0 or not stat.S_ISREG(status.st_mode):
                    return np.frombuffer(file.read(), np.uint8)
                try:
                    mapped = _core.MappedFile(file.fileno(), status.st_size)
                except OSError as error:
                    raise Error(f"{path}: could not be mapped ({error.strerror})") from None
            self._maps[path] = mapped, stamp_of(status)
        return self._maps[path][0].bytes()

    def unmap(self, path: Path, *, was_used: bool = True) -> None:
        """Lets go of a file's map, since a process can have only so many."""
        if path in self._maps and not self._maps[path][0].has_failed():
            _, stamp = self._maps.pop(path)
            if was_used:
                self._finished.setdefault(path, stamp)

    def verify(self) -> None:
        """Raises if a file is no longer as it was when it was opened, or could not be read."""
        mapped = {path: stamp for path, (_, stamp) in self._maps.items()}
        for path, stamp in (mapped | self._finished).items():
            try:
                is_same = stamp_of(path.stat()) == stamp
            except OSError:
                is_same = False
            if not is_same:
                raise changed_error(path) from None
        for path, (file, _) in self._maps.items():
            if file.has_failed():
                raise Error(f"{path}: could not be read (input/output error)") from None

    def __enter__(self) -> "Inputs":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception):
            self.verify()


def spool(write: Callable[[BinaryIO], object], folder: Path | None = None) -> ByteArray:
    """Views what `write` puts in a file with no name, so that it takes no memory."""
    with tempfile.TemporaryFile(dir=folder) as file:
        write(file)
        file.flush()
        size = os.fstat(file.fileno()).st_size
        return _core.MappedFile(file.fileno(), size).bytes() if size else NO_BYTES
