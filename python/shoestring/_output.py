"""Writing a file or a folder whole or not at all."""

import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from shoestring import Error

_DESCRIPTORS = Path("/proc/self/fd")


def check_output(path: Path, *, keep: Iterable[Path | None] = ()) -> None:
    """Fails before any long work if `path` cannot be written, or is an input to keep."""
    _check_place(path)
    if not path.exists():
        return
    if not path.is_file():
        raise Error(f"cannot write {path}: it is not a regular file")
    if any(kept is not None and kept.exists() and path.samefile(kept) for kept in keep):
        raise Error(f"cannot write {path}: it is one of the inputs")


def check_folder_output(path: Path) -> None:
    """Fails before any long work unless `path` is new or an empty folder."""
    _check_place(path)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise Error(f"cannot write the folder {path}: it exists, and is not an empty folder")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Gives a new file, which takes the place of `path` if the block succeeds."""
    with _Staging(path) as staging:
        yield staging.create(staging.temporary)
        staging.finish()


@contextmanager
def creating_folder(path: Path) -> Iterator[Callable[[str], BinaryIO]]:
    """Gives a way to create files by name. They appear in `path` if the block succeeds."""
    with _Staging(path) as staging:
        yield lambda name: staging.create(staging.temporary / name)
        staging.finish()


def _check_place(path: Path) -> None:
    if str(path) == "-":
        raise Error("cannot write to standard output; give a file name")
    if not path.parent.is_dir():
        raise Error(f"cannot write {path}: there is no folder {path.parent}")


class _Staging:
    """Files on their way to `temporary`, which is then renamed to `path`.

    Where the system can, they have no names until all are whole, so even a kill leaves nothing.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._target = path.resolve()
        self._files: dict[Path, BinaryIO] = {}
        # A folder that exists may be a mount point or the working directory, so it is filled.
        self._is_filled = self._target.is_dir()
        self._folder = self._target if self._is_filled else self._target.parent
        self.temporary = self._folder.joinpath(f".shoestring-{secrets.token_hex(8)}.tmp")

    def create(self, place: Path) -> BinaryIO:
        self._files[place] = _open_nameless(self._folder) or _with_parent(place).open("xb")
        return self._files[place]

    def finish(self) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        for place, file in self._files.items():
            if isinstance(file.name, int):
                # With a descriptor, which an absolute path ignores, Python calls linkat.
                source = _DESCRIPTORS / str(file.name)
                os.link(source, _with_parent(place), src_dir_fd=file.name, follow_symlinks=True)
        if self._is_filled:
            for child in self.temporary.iterdir():
                child.replace(self._target / child.name)
            return
        if self._target.exists():
            self.temporary.chmod(stat.S_IMODE(self._target.stat().st_mode))
        self.temporary.replace(self._target)

    def __enter__(self) -> "_Staging":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        for file in self._files.values():
            with suppress(OSError):
                file.close()
        shutil.rmtree(self.temporary, ignore_errors=True)
        with suppress(OSError):
            self.temporary.unlink()
        if isinstance(error, OSError):
            raise Error(f"cannot write {self._path}: {error.strerror or error}") from None


def _open_nameless(folder: Path) -> BinaryIO | None:
    if hasattr(os, "O_TMPFILE") and _DESCRIPTORS.is_dir():
        with suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def _with_parent(place: Path) -> Path:
    place.parent.mkdir(parents=True, exist_ok=True)
    return place
