"""Writing a file or a folder whole or not at all."""

import os
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from shoestring import _core
from shoestring._errors import Error

_Self = TypeVar("_Self")

_DESCRIPTORS = Path("/proc/self/fd")
_PREFIX, _SUFFIX = ".shoestring-", ".tmp"
_MOST_OPEN = 128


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


def is_temporary(name: str) -> bool:
    """Says whether an output on its way has such a name."""
    return name.startswith(_PREFIX) and name.endswith(_SUFFIX)


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Gives a new file, which takes the place of `path` if the block succeeds.

    It keeps the mode of a file that is there, and otherwise has this one less the umask.
    """
    with _Staging(path) as staging:
        yield staging.open(staging.temporary, mode)
        staging.name_files()
        staging.move_in()


@contextmanager
def creating_folder(path: Path) -> Iterator["NewFolder"]:
    """Gives a folder to fill, which becomes `path` if the block succeeds."""
    with NewFolder(path) as folder:
        yield folder
        folder.finish()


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
        self.scratch = self._target if self._is_filled else self._target.parent
        self.temporary = self.scratch / f"{_PREFIX}{secrets.token_hex(8)}{_SUFFIX}"

    def open(self, place: Path, mode: int = 0o666) -> BinaryIO:
        descriptor = _open_nameless(self.scratch, mode)
        if descriptor is None:
            flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
            descriptor = os.open(_with_parent(place), flags, mode)
        self._files[place] = os.fdopen(descriptor, "w+b")
        return self._files[place]

    def name_files(self, *, syncs: bool = True) -> None:
        for file in self._files.values():
            file.flush()
            if syncs:
                os.fsync(file.fileno())
        for place, file in self._files.items():
            if os.fstat(file.fileno()).st_nlink == 0:
                # With a descriptor, which an absolute path ignores, Python calls linkat.
                source = _DESCRIPTORS / str(file.fileno())
                os.link(source, _with_parent(place), src_dir_fd=file.fileno(), follow_symlinks=True)
            file.close()
        self._files.clear()

    def move_in(self) -> None:
        if self._is_filled:
            for child in list(self.temporary.iterdir()):
                child.replace(self._target / child.name)
            return
        if self._target.exists():
            self.temporary.chmod(stat.S_IMODE(self._target.stat().st_mode))
        self.temporary.replace(self._target)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        for file in self._files.values():
            with suppress(OSError):
                file.close()
        shutil.rmtree(self.temporary, ignore_errors=True)
        with suppress(OSError):
            self.temporary.unlink()
        if isinstance(error, OSError) and not self._is_about_an_input(error):
            raise Error(f"cannot write {self._path}: {error.strerror or error}") from None

    def _is_about_an_input(self, error: OSError) -> bool:
        name = error.filename2 or error.filename
        return bool(name) and _PREFIX not in str(name) and Path(name) != self._target


class NewFolder(_Staging):
    """Takes files by their paths within it, one after another. Modes are limited by the umask."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.folders: Mapping[str, int] = {}  # to their modes
        self.links: Mapping[str, str] = {}  # to their targets
        self._is_large = False

    def create(self, name: str, mode: int = 0o666) -> BinaryIO:
        """Gives a file that stays open at least until the next is created."""
        if len(self._files) == _MOST_OPEN:
            self._is_large = True
            self.name_files(syncs=False)
        return self.open(self.temporary / name, mode)

    def finish(self) -> None:
        """Puts it in its place."""
        self.temporary.mkdir(exist_ok=True)
        self.name_files(syncs=not self._is_large)
        for name in self.folders:
            (self.temporary / name).mkdir(parents=True, exist_ok=True)
        # Links come last, so that nothing is ever written through one.
        for name, target in self.links.items():
            (self.temporary / name).symlink_to(target)
        if self._is_large:  # One wait for the disk, in place of one for each file.
            descriptor = os.open(self.temporary, os.O_RDONLY)
            try:
                _core.sync_file_system(descriptor)
            finally:
                os.close(descriptor)
        self.move_in()
        for name in sorted(self.folders, reverse=True):
            folder = self._target / name
            folder.chmod(stat.S_IMODE(folder.stat().st_mode) & (self.folders[name] | ~0o777))


def _open_nameless(folder: Path, mode: int) -> int | None:
    if hasattr(os, "O_TMPFILE") and _DESCRIPTORS.is_dir():
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
    return None


def _with_parent(place: Path) -> Path:
    place.parent.mkdir(parents=True, exist_ok=True)
    return place
