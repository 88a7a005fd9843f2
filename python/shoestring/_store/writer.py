"""A publisher's side of a store: claiming it, and adding versions one after another."""

import logging
import secrets
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from shoestring import _core
from shoestring._errors import CorruptPacket, Error, StoreError, WrongBase
from shoestring._packet import inspect, unpack
from shoestring._store import layout
from shoestring._store.downloads import LARGE, OutOfReach, Packet
from shoestring._store.files import Files, second_publisher_error
from shoestring._store.layout import Hop, Record
from shoestring._store.shelf import Shelf

_LOG = logging.getLogger("shoestring")
_RECORDS_KEPT = 8


class Writer:
    """Within `next_version`, have the publisher make a patch, and then call `commit`.

    Attributes:
        step: That of the newest version.
    """

    def __init__(self, store: Files, publisher: _core.Publisher, shelf: Shelf) -> None:
        self._store, self._publisher, self._shelf = store, publisher, shelf
        self._id = secrets.token_hex(8)
        self._version, self.step = -1, 0
        self._published = 0  # the fingerprint of that version
        self._unsent: list[bytes] = []
        self._extra_state: dict[str, Any] = {}  # A patch may leave some out.
        self._turn = threading.Lock()
        self._tending: threading.Thread | None = None
        self._is_large = shelf.model_bytes >= 4 * LARGE
        self._lock, self._is_closed = store.lock(), False

    def start(self, extra_state: Mapping[str, Any], config: str | None) -> None:
        """Writes the first version, or else moves the replica to the store's newest."""
        versions = layout.list_versions(self._store)
        self._extra_state.update(extra_state)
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
            if self._is_closed:
                raise Error("the publisher has been closed")
            self._wait()
            self._check_is_alone()
            yield

    def commit(
        self, patch: bytes | None, extras: dict[str, Any], extra_state: Mapping[str, Any]
    ) -> None:
        """Adds the replica as a version. If that fails, the patch goes with the next."""
        self._unsent += [] if patch is None else [patch]
        if self._shelf.is_too_much(self._unsent):
            self._unsent = []
        self._extra_state.update(extra_state)
        try:
            record = self._write_version(extras)
        except StoreError:
            with suppress(Error):  # The record may have arrived, or be another publisher's.
                if layout.list_versions(self._store)[-1:] == [self._version]:
                    self._shelf.make_room(self._published)
            raise
        self._version, self.step, self._published = record.version, record.step, record.fingerprint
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
            self._lock, self._is_closed = None, True

    def _write_version(self, extras: dict[str, Any]) -> Record:
        version, hop = self._version + 1, None
        for patch in self._unsent:
            info = inspect(patch)
            base, result = (
                int(x or "", 16) for x in (info.base_fingerprint, info.result_fingerprint)
            )
            if hop := Hop(version, base, result, info.nbytes) if base != result else None:
                self._shelf.add_patch(hop, patch)
        self._shelf.take_stock()
        if self._shelf.route_for_a_newcomer() is None:
            self._shelf.add_full_copy(version, extras)
            self._shelf.take_stock()

        fingerprint = self._publisher.fingerprint()
        record = Record(version, fingerprint, extras, self._id, hop)
        if not self._store.create(layout.record_name(version), record.to_packet(self._extra_state)):
            raise second_publisher_error(self._store)
        self._unsent = []
        return record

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
        try:
            self._publisher.resume(self._find_newest() or self._find_any_copy())
        except WrongBase as error:
            cause = f"{self._store} holds another model: {error}; use a new store"
            raise WrongBase(cause) from None
        except OutOfReach:
            self._shelf.distrust()
        self._shelf.distrust(self._shelf.downloads.faults)

    def _find_newest(self) -> list[Packet] | None:
        try:
            record = layout.read_record(self._store, self._version)
            self.step, self._published = record.step, record.fingerprint
            self._extra_state.update(unpack(record.packet))
            return self._shelf.downloads.route_to(record, None).packets
        except (FileNotFoundError, CorruptPacket, OutOfReach) as error:
            _LOG.warning(
                "the next version in %s will start from a full copy: %s", self._store, error
            )
            return None

    def _find_any_copy(self) -> list[Packet]:
        """Even an old one tells whether this is the same model."""
        for hop in reversed(layout.list_hops(self._store)):
            if hop.base is None and (packet := self._shelf.downloads.get(hop)) is not None:
                return [packet]
        raise OutOfReach

    def _tend(self, record: Record, versions: list[int]) -> None:
        """The version is complete without this, and what fails here is tried again later."""
        try:
            for version in versions[:-_RECORDS_KEPT]:
                self._store.remove(layout.record_name(version))
            self._shelf.tend(record.version, record.extras)
            self._shelf.take_stock()
        except (Error, OSError, MemoryError) as error:
            _LOG.warning("step %d is published, but: %s", record.step, str(error) or "no memory")
            self._shelf.make_room(record.fingerprint)
