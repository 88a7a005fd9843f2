"""Where a node keeps its state. Flower starts a new process for each message."""

import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from logging import WARNING
from pathlib import Path
from typing import Any, Protocol

from flwr.common import ConfigRecord, Context, log

import shoestring
from shoestring import CorruptPacket, Error, StoreError
from shoestring._store.files import Folder
from shoestring.flower._wire.protocol import KEY, REPLICA_NAMES
from shoestring.flower._wire.tensors import Tensors

SENDER = "sender"  # the name under which the residual is stored
LAST_STEP = "last-step"  # the name under which a sample of the last update is stored
_VISIT = "visit"  # the name of a mark, by which a node sees that it keeps state

# The whole context is copied between processes with every message, and cannot pass 2 GiB.
_MAX_BYTES_IN_CONTEXT = 128 << 20
_RUN = f"{KEY}-run"  # the record of when the run first came to this node, and how often it trained


class Storage(Protocol):
    """Named blobs. A dict will do."""

    def get(self, name: str, /) -> bytes | None:
        """Gives a blob, or None if it was never set."""

    def pop(self, name: str, default: None, /) -> object:
        """Removes a blob, if it is there."""

    def __setitem__(self, name: str, data: bytes, /) -> None: ...


def load_tensors(storage: Storage, name: str, stream: str) -> tuple[Tensors, dict[str, Any]]:
    """Gives the stored tensors and extras, or none if they are damaged or another stream's."""
    if (data := storage.get(name)) is not None:
        try:
            extras = shoestring.inspect(data).extras
            if extras.get("owner") == stream:
                return shoestring.unpack(data, max_decoded_bytes=2**63), extras
        except CorruptPacket as error:
            log(WARNING, "shoestring: starting without this node's saved %s: %s", name, error)
    return {}, {}


def save_tensors(storage: Storage, name: str, stream: str, tensors: Tensors, **extras: int) -> None:
    """Stores the tensors with a checksum, as the state of this stream."""
    storage[name] = shoestring.pack(tensors, policy="raw", extras={"owner": stream, **extras})


def mark_visit(storage: Storage) -> bool:
    """Says whether the node has kept the mark from an earlier message, and leaves one."""
    was_marked = storage.get(_VISIT) is not None
    if not was_marked:
        storage[_VISIT] = b"1"
    return was_marked


class NodeStorage:
    """The node's context, and a folder for what is large or, if `state_dir` is given, for all.

    Enter it for the length of one message. Meanwhile the folder is locked against removal, and
    afterwards its time of change tells when the run was last heard from.
    """

    def __init__(self, context: Context, state_dir: Path | None) -> None:
        self._records = context.state.config_records
        self._max_bytes_in_context = _MAX_BYTES_IN_CONTEXT if state_dir is None else -1
        self._run = str(context.run_id)
        self._root = state_dir or _flower_home() / KEY
        self._folder = self._root / f"{context.run_id}-{context.node_id}"
        self._files, self._locks = Folder(self._folder), ExitStack()

    def __enter__(self) -> "NodeStorage":
        self._records.setdefault(_RUN, ConfigRecord({"since": time.time_ns(), "trainings": 0}))
        self._lock()
        return self

    def __exit__(self, *_: object) -> None:
        with self._locks, suppress(OSError):
            os.utime(self._folder, ns=(time.time_ns(),) * 2)

    @property
    def has_files(self) -> bool:
        """Whether there is anything to remove when the run ends."""
        return os.access(self._folder, os.F_OK)

    def get(self, name: str, /) -> bytes | None:
        """Gives a blob from the context or the folder, or None."""
        if isinstance(data := self._records.get(KEY, {}).get(name), bytes):
            return data
        try:
            return self._files.read(name)
        except (FileNotFoundError, StoreError):
            return None

    def pop(self, name: str, default: None, /) -> None:
        """Removes a blob from the context and the folder."""
        self._records.get(KEY, {}).pop(name, default)
        with suppress(StoreError):
            self._files.remove(name)

    def __setitem__(self, name: str, data: bytes, /) -> None:
        record = self._records.setdefault(KEY, ConfigRecord())
        if len(data) <= self._max_bytes_in_context:
            record[name] = data
            return
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            cause = f"cannot keep this node's state in {self._folder}: {error.strerror}"
            raise Error(cause) from None
        self._lock()
        self._files.write(name, data)
        record.pop(name, None)

    def count_training(self) -> None:
        """At a run's second training, removes the files of runs that were silent all the while.

        A run that was killed cannot say that it is over. This happens once, so a run that is only
        slow loses no more than one replica and one residual to it.
        """
        record = self._records[_RUN]
        record["trainings"] += 1
        if record["trainings"] == 2:
            self._remove_silent_runs()

    def end_run(self) -> None:
        """Removes the run's state, and the files of runs that were silent all through it."""
        for folder in self._folders_by_run().get(self._run, []):
            _remove(folder)
        if _RUN in self._records:
            self._remove_silent_runs()
        for key in (KEY, _RUN):
            self._records.pop(key, None)

    def _lock(self) -> None:
        with suppress(OSError):  # There is no folder, or its file system has no locks.
            self._locks.enter_context(_locked(self._folder, fcntl.LOCK_SH))

    def _remove_silent_runs(self) -> None:
        since = self._records[_RUN]["since"]
        for run, folders in self._folders_by_run().items():
            with suppress(OSError):  # Another node on this machine is removing them.
                is_silent = all(f.stat().st_mtime_ns < since and not _is_in_use(f) for f in folders)
                for folder in folders if is_silent and run != self._run else ():
                    _remove(folder)

    def _folders_by_run(self) -> dict[str, list[Path]]:
        runs: dict[str, list[Path]] = {}
        with suppress(OSError):
            for folder in self._root.iterdir():
                if match := re.fullmatch(r"(-?\d+)--?\d+", folder.name):
                    runs.setdefault(match[1], []).append(folder)
        return runs


def _flower_home() -> Path:
    with suppress(RuntimeError):  # The user has no home.
        return Path(os.environ.get("FLWR_HOME") or Path.home() / ".flwr")
    return Path(".flwr")


@contextmanager
def _locked(folder: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


def _is_in_use(folder: Path) -> bool:
    try:
        with _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
    except OSError as error:
        return isinstance(error, BlockingIOError)


def _remove(folder: Path) -> None:
    """Removes the folder if it holds nothing but a node's state, as `state_dir` may be shared."""
    with suppress(OSError):
        names = {path.name for path in folder.iterdir()}
        own = {
            n
            for n in names
            if n in (*REPLICA_NAMES, SENDER, LAST_STEP, _VISIT) or n.startswith(f".{KEY}")
        }
        if names == own and (names or folder.stat().st_mode & 0o777 == 0o700):
            shutil.rmtree(folder)
