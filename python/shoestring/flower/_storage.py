"""Where a node keeps its state. Flower starts a new process for each message."""

import os
from pathlib import Path
from typing import Protocol

from flwr.common import ConfigRecord, Context

from shoestring import Error
from shoestring._output import replacing
from shoestring.flower._parcel import KEY

# The whole context is copied between processes with every message, and cannot pass 2 GiB.
_MOST_IN_CONTEXT = 128 << 20


class Storage(Protocol):
    """Named blobs. A dict will do."""

    def get(self, name: str, /) -> bytes | None:
        """Gives None for one that was never set."""

    def __setitem__(self, name: str, data: bytes, /) -> None: ...


class NodeStorage:
    """The node's context, and a folder for what is large or, if `state_dir` is given, for all."""

    def __init__(self, context: Context, state_dir: Path | None) -> None:
        self._records = context.state.config_records
        self._most_in_context = _MOST_IN_CONTEXT if state_dir is None else -1
        self._state_dir = state_dir
        self._name = f"{context.run_id}-{context.node_id}"

    def get(self, name: str, /) -> bytes | None:
        """As `Storage.get`."""
        if isinstance(data := self._records.get(KEY, {}).get(name), bytes):
            return data
        try:
            return (self._folder() / name).read_bytes()
        except (OSError, RuntimeError):  # the latter if the user has no home
            return None

    def __setitem__(self, name: str, data: bytes, /) -> None:
        record = self._records.setdefault(KEY, ConfigRecord())
        if len(data) <= self._most_in_context:
            record[name] = data
            return
        folder = self._folder()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"cannot keep this node's state in {folder}: {error.strerror}") from None
        with replacing(folder / name) as file:
            file.write(data)
        record.pop(name, None)

    def _folder(self) -> Path:
        home = self._state_dir or Path(os.environ.get("FLWR_HOME") or Path.home() / ".flwr") / KEY
        return home / self._name
