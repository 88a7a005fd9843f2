"""Named files in a folder or a bucket, each of which is written whole or not at all."""

import errno
import fcntl
import os
import secrets
import shutil
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol, TypeAlias

from shoestring._errors import Error, StoreError
from shoestring._output import is_temporary, replacing

Location: TypeAlias = str | os.PathLike[str]


class Stamp(NamedTuple):
    """What a listing tells of a file. It changes when the file is written to."""

    nbytes: int
    tag: object


class Files(Protocol):
    """Reading raises FileNotFoundError for a missing file. Any other failure is a StoreError."""

    def list(self, folder: str) -> dict[str, Stamp]:
        """Gives the files in a subfolder by their own names, or none if it is missing."""

    def read(self, name: str) -> bytes:
        """Gives a whole file."""

    def download(self, name: str, file: BinaryIO) -> None:
        """Copies a file into an empty local one."""

    def write(self, name: str, data: bytes | BinaryIO) -> None:
        """Takes bytes, or a whole local file."""

    def create(self, name: str, data: bytes) -> bool:
        """Writes a file unless it exists, and says whether it has."""

    def remove(self, name: str) -> None:
        """Removes a file, if it is there."""

    def lock(self) -> object:
        """Keeps other processes' publishers out while the result lives, where that can be."""


def is_url(location: str) -> bool:
    """Says whether it is for fsspec to read."""
    return "://" in location


def open_files(location: Location, options: Mapping[str, Any] | None) -> Files:
    """Takes a path, or a URL with fsspec's options for it. It touches no file yet."""
    if not isinstance(location, str | os.PathLike) or location == "":
        raise Error(f"a store is a path or a URL such as s3://bucket/run, not {location!r:.60}")
    if not isinstance(options, Mapping | None):
        raise Error(f"storage_options must be a mapping, not {type(options).__name__}")
    if not isinstance(location, str) or not is_url(location):
        return Folder(Path(location).expanduser().absolute())
    import fsspec.implementations.local

    # A shared instance would hand its cached listings to all who poll.
    connect = partial(
        fsspec.url_to_fs, location, **{"skip_instance_cache": True, **(options or {})}
    )
    try:
        system, root = connect()
    except Exception as error:
        raise Error(f"cannot open the store {_without_secrets(location)}: {error}") from error
    is_local = type(system) is fsspec.implementations.local.LocalFileSystem
    return Folder(Path(root)) if is_local else Bucket(lambda: connect()[0], root, location)


class Folder:
    """A local or mounted folder. Subfolders are made as they are needed."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __str__(self) -> str:
        return str(self._path)

    def list(self, folder: str) -> dict[str, Stamp]:
        """See `Files`."""
        stamps = {}
        with suppress(FileNotFoundError), _failing_as("list", self, folder):
            for path in (self._path / folder).iterdir():
                with suppress(FileNotFoundError):
                    status = path.stat()
                    stamps[path.name] = Stamp(status.st_size, status.st_mtime_ns)
        return stamps

    def read(self, name: str) -> bytes:
        """See `Files`."""
        with _failing_as("read", self, name):
            return (self._path / name).read_bytes()

    def download(self, name: str, file: BinaryIO) -> None:
        """See `Files`."""
        with _failing_as("copy", self, name):
            shutil.copyfile(self._path / name, _path_of(file))

    def write(self, name: str, data: bytes | BinaryIO) -> None:
        """See `Files`."""
        path = self._path / name
        with _failing_as("write", self, name, may_be_missing=False):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                if isinstance(data, bytes):
                    file.write(data)
                else:
                    shutil.copyfile(_path_of(data), _path_of(file))

    def create(self, name: str, data: bytes) -> bool:
        """See `Files`."""
        path = self._path / name
        draft = path.with_name(f".shoestring-{secrets.token_hex(8)}.tmp")
        with _failing_as("write", self, name, may_be_missing=False):
            self.write(str(draft), data)
            try:
                os.link(draft, path)
            except OSError:
                if path.exists():
                    return False
                draft.rename(path)  # The file system has no hard links.
            finally:
                draft.unlink(missing_ok=True)
        return True

    def remove(self, name: str) -> None:
        """See `Files`."""
        with _failing_as("remove", self, name):
            (self._path / name).unlink(missing_ok=True)

    def lock(self) -> object:
        """Also removes what a killed publisher had begun."""
        with _failing_as("write", self, ".lock", may_be_missing=False):
            self._path.mkdir(parents=True, exist_ok=True)
            lock = _ProcessLock.of(self._path / ".lock")
        if lock is None:
            raise second_publisher_error(self)
        for path in (*self._path.glob("versions/.*"), *self._path.glob("packets/.*")):
            if is_temporary(path.name):
                path.unlink(missing_ok=True)
        return lock


class _ProcessLock:
    """A process has one for a file, as any closing would end it. A forked child has none."""

    @classmethod
    def of(cls, path: Path) -> "_ProcessLock | None":
        def key() -> tuple[int, ...]:
            return os.getpid(), path.stat().st_dev, path.stat().st_ino

        if path.exists() and (held := _LOCKS.get(key())):
            return held
        lock, descriptor = cls(), os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        weakref.finalize(lock, os.close, descriptor)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Any other error says that the file system has no locks.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return None
        _LOCKS[key()] = lock
        return lock


_LOCKS: "weakref.WeakValueDictionary[tuple[int, ...], _ProcessLock]" = weakref.WeakValueDictionary()


class Bucket:
    """Any other file system of fsspec's."""

    def __init__(self, connect: Callable[[], Any], root: str, url: str) -> None:
        self._connect, self._root, self._url = connect, root.rstrip("/"), _without_secrets(url)
        self._systems: dict[int, Any] = {}

    def __str__(self) -> str:
        return self._url.rstrip("/")

    def list(self, folder: str) -> dict[str, Stamp]:
        """See `Files`."""
        entries = []
        with suppress(FileNotFoundError), _failing_as("list", self, folder):
            self._system.invalidate_cache()
            entries = self._system.ls(f"{self._root}/{folder}", detail=True)
        return {
            entry["name"].rpartition("/")[2]: Stamp(entry["size"], _tag_of(entry))
            for entry in entries
            if entry["type"] == "file"
        }

    def read(self, name: str) -> bytes:
        """See `Files`."""
        with _failing_as("read", self, name):
            return bytes(self._system.cat_file(self._fresh(name)))

    def download(self, name: str, file: BinaryIO) -> None:
        """See `Files`."""
        with _failing_as("copy", self, name):
            self._system.get_file(self._fresh(name), _path_of(file))

    def write(self, name: str, data: bytes | BinaryIO) -> None:
        """See `Files`."""
        with _failing_as("write", self, name, may_be_missing=False):
            if isinstance(data, bytes):
                self._system.pipe_file(self._writable(name), data)
            else:
                self._system.put_file(_path_of(data), self._writable(name))

    def create(self, name: str, data: bytes) -> bool:
        """See `Files`. Servers word their refusals differently, so this looks at what is there."""
        try:
            with _failing_as("write", self, name, may_be_missing=False):
                self._system.pipe_file(self._writable(name), data, mode="create")
        except StoreError:
            with suppress(FileNotFoundError, StoreError):
                return self.read(name) == data
            raise
        return True

    def remove(self, name: str) -> None:
        """See `Files`."""
        with suppress(FileNotFoundError), _failing_as("remove", self, name):
            self._system.rm_file(f"{self._root}/{name}")

    def lock(self) -> None:
        """A bucket has no locks."""

    @property
    def _system(self) -> Any:
        """A forked child cannot use its parent's."""
        if os.getpid() not in self._systems:
            self._systems[os.getpid()] = self._connect()
        return self._systems[os.getpid()]

    def _fresh(self, name: str) -> str:
        self._system.invalidate_cache()
        return f"{self._root}/{name}"

    def _writable(self, name: str) -> str:
        path = f"{self._root}/{name}"
        # The asynchronous ones are object stores, which have no folders and would make a bucket.
        if not self._system.async_impl:
            self._system.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path


def second_publisher_error(store: Files) -> Error:
    """Gives the error, which is no StoreError since trying again will not help."""
    return Error(
        f"another publisher is writing to {store}; give each its own store, and among ranks that "
        "hold the same model, publish from one"
    )


@contextmanager
def _failing_as(verb: str, store: Files, name: str, may_be_missing: bool = True) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Error as error:
        raise StoreError(str(error)) from None
    except Exception as error:  # Each of fsspec's back ends has errors of its own.
        code = getattr(error, "errno", None)
        if may_be_missing and (isinstance(error, FileNotFoundError) or code == errno.ESTALE):
            raise FileNotFoundError(name) from None
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise StoreError(f"cannot {verb} {store}/{name}: {cause}") from error


def _path_of(file: BinaryIO) -> str:
    return f"/dev/fd/{file.fileno()}"


def _tag_of(entry: Mapping[str, Any]) -> object:
    return next((entry[key] for key in ("ETag", "etag", "mtime", "created") if key in entry), None)


def _without_secrets(url: str) -> str:
    scheme, _, rest = url.partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path.partition('?')[0]}"
