"""A publisher's side of a store: claiming it, and adding versions one after another."""

import logging
import secrets
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from shoestring import _core
from shoestring._errors import CorruptPacket, Error, WrongBase
from shoestring._packet import inspect
from shoestring._store import layout
from shoestring._store.downloads import LARGE, OutOfReach
from shoestring._store.files import Files, second_publisher_error
from shoestring._store.layout import Hop, Record
from shoestring._store.shelf import Shelf

_LOG = logging.getLogger("shoestring")
_RECORDS_KEPT = 8
_MOST_UNSENT = 8


class Writer:
    """Within `next_version`, have the publisher make a patch, and then call `commit`.

    Attributes:
        step: That of the newest version.
    """

    def __init__(self, store: Files, publisher: _core.Publisher, shelf: Shelf) -> None:
        self._store, self._publisher, self._shelf = store, publisher, shelf
        self._id = self._store_id = secrets.token_hex(8)
        self._version, self.step = -1, 0
        self._unsent: list[bytes] = []
        self._extra_state: dict[str, Any] = {}  # A patch may leave some out.
        self._turn = threading.Lock()
        self._tending: threading.Thread | None = None
        self._is_large = sum(len(data) for *_, data, _ in publisher.view().export()) >= 4 * LARGE
        lock = store.lock()
        self._unlock = weakref.finalize(self, lock.close if lock else lambda: None)

    def start(self, extra_state: Mapping[str, Any], config: str | None) -> None:
        """Writes the first version, or else moves the replica to the store's newest."""
        versions = layout.list_versions(self._store)
        if versions:
            self._version = versions[-1]
            self._resume()
        if config is not None:
            self._store.write(layout.CONFIG, config.encode())
        if not versions:
            self._shelf.distrust()
            self.commit(None, {"step": 0}, extra_state)

    @contextmanager
    def next_version(self) -> Iterator[None]:
        """Waits until the replica may change. Threads take turns."""
        with self._turn:
            if not self._unlock.alive:
                raise Error("the publisher has been closed")
            self._wait()
            self._check_is_alone()
            yield

    def commit(
        self, patch: bytes | None, extras: dict[str, Any], extra_state: Mapping[str, Any]
    ) -> None:
        """Adds the replica as a version. If that fails, the patch goes with the next."""
        if patch is not None:
            self._unsent = [*self._unsent[-_MOST_UNSENT:], patch]
        self._extra_state.update(extra_state)
        version, hop = self._version + 1, None
        while self._unsent:
            info = inspect(self._unsent[0])
            base, result = (
                int(x or "", 16) for x in (info.base_fingerprint, info.result_fingerprint)
            )
            hop = Hop(version, base, result, info.nbytes) if base != result else None
            if hop:
                self._shelf.add_patch(hop, self._unsent[0])
            del self._unsent[0]
        self._shelf.take_stock()
        if self._shelf.route_for_a_newcomer() is None:
            self._shelf.add_full_copy(version, extras)
            self._shelf.take_stock()

        fingerprint = self._publisher.fingerprint()
        record = Record(version, fingerprint, extras, self._store_id, self._id, hop)
        if not self._store.create(layout.record_name(version), record.to_packet(self._extra_state)):
            raise second_publisher_error(self._store)
        self._version, self.step = version, record.step
        # Another may be so far ahead that it has pruned its own record of this version.
        versions = self._check_is_alone()
        if self._is_large:
            self._tending = threading.Thread(target=self._tend, args=(record, versions))
            self._tending.start()
        else:
            self._tend(record, versions)

    def close(self) -> None:
        """Lets the next publisher in."""
        with self._turn:
            self._wait()
            self._shelf.downloads.keep(())
            self._unlock()

    def _wait(self) -> None:
        if self._tending:
            self._tending.join()

    def _check_is_alone(self) -> list[int]:
        versions = layout.list_versions(self._store)
        if versions and versions[-1] > self._version:
            # A commit that has raised may still have arrived.
            with suppress(FileNotFoundError, CorruptPacket):
                if layout.read_record(self._store, versions[-1]).publisher_id == self._id:
                    self._version = versions[-1]
            if versions[-1] > self._version:
                raise second_publisher_error(self._store)
        return versions

    def _resume(self) -> None:
        """If the newest version is damaged, the next gets a full copy."""
        try:
            record = layout.read_record(self._store, self._version)
            self._store_id, self.step = record.store_id, record.step
            route = self._shelf.downloads.route_to(record, None)
            self._publisher.resume(route.packets)
        except WrongBase as error:
            raise WrongBase(
                f"{self._store} holds another model: {error}; use a new store"
            ) from None
        except (FileNotFoundError, CorruptPacket, OutOfReach) as error:
            _LOG.warning("the next version in %s will start anew: %s", self._store, error)
            self._shelf.distrust()
        self._shelf.distrust(self._shelf.downloads.faults)

    def _tend(self, record: Record, versions: list[int]) -> None:
        """The version is complete without this, and what fails here is tried again later."""
        try:
            for version in versions[:-_RECORDS_KEPT]:
                self._store.remove(layout.record_name(version))
            self._shelf.tend(record.version, record.patch, record.extras)
            self._shelf.take_stock()
        except (Error, OSError, MemoryError) as error:
            _LOG.warning("step %d is published, but: %s", record.step, str(error) or "no memory")
