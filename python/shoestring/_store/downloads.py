"""Getting the packets of a route from a store that may change, or be damaged."""

import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Collection
from typing import BinaryIO, NamedTuple

import numpy as np
import numpy.typing as npt

from shoestring import _core
from shoestring._errors import CorruptPacket, StoreError
from shoestring._store.files import Files, Stamp
from shoestring._store.layout import Hop, Record, choose_route, list_hops, read_newest

Packet = npt.NDArray[np.uint8]

LARGE = 4 << 20  # Packets of this size wait in a temporary file.
_MOST_RESTARTS = 8
_SECONDS_DISTRUSTED = 30  # for which a damaged file is not fetched again, unless it changes


class OutOfReach(StoreError):
    """The store can be read, but no route of whole files leads to its newest version."""


class Route(NamedTuple):
    """Checked packets that lead to a version."""

    record: Record
    packets: list[Packet]
    names: list[str] | None  # of the tensors, if it starts with a full copy


def spool_file(nbytes: int) -> BinaryIO:
    """Gives a file with no name. It is in memory if the temporary folder lacks the room."""
    if shutil.disk_usage(tempfile.gettempdir()).free < 2 * nbytes and hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("shoestring"), "w+b")
    return tempfile.TemporaryFile()


def map_file(file: BinaryIO) -> Packet:
    """Views a file that no one else can write to. The view outlives its closing."""
    size = os.fstat(file.fileno()).st_size
    data = mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ) if size else b""
    return np.frombuffer(data, np.uint8)


class Downloads:
    """Keeps the packets that it has got, until it is told which are still of use.

    Attributes:
        nbytes: All that it has fetched.
        faults: What was wrong with each file that the last route had to go round.
    """

    def __init__(self, store: Files) -> None:
        self._store = store
        self._packets: dict[Hop, Packet] = {}
        self._names: dict[Hop, list[str]] = {}
        self._seconds, self.nbytes = 0.0, 0
        self.faults: dict[str, str] = {}
        self._stamps: dict[Hop, Stamp] = {}
        self._damaged: dict[tuple[Hop, Stamp | None], tuple[float, str]] = {}

    @property
    def speed(self) -> float:
        """In bytes a second, or 0 if it is not known yet."""
        return self.nbytes / self._seconds if self._seconds else 0

    def route_to(self, record: Record, held: int | None) -> Route:
        """Gets the packets to this version, or to a newer one if that has been pruned meanwhile."""
        faults = self.faults
        faults.clear()
        self._stamps = {}
        restarts = 0
        route = [record.patch] if record.patch and record.patch.base == held else None
        route = [] if held == record.fingerprint else route
        while route is None or not all(self.get(hop) is not None for hop in route):
            self._stamps = list_hops(self._store)
            listed = [hop for hop in self._stamps if hop.name not in faults]
            hops = [*dict.fromkeys([*self._packets, *listed])]
            route = choose_route(hops, held, record.fingerprint, self._packets, self.speed)
            if route is not None:
                continue
            newest = read_newest(self._store)
            restarts += 1
            if newest is None or newest.packet == record.packet or restarts > _MOST_RESTARTS:
                cause = "; ".join(faults.values()) or "a file is missing"
                raise OutOfReach(
                    f"step {record.step} of {self._store} is out of reach for now: {cause}; if "
                    "the next version does not mend that, restart the publisher"
                )
            record = newest
        self.keep(route)
        self._damaged.clear()
        names = self._names.get(route[0]) if route else None
        return Route(record, [self._packets[hop] for hop in route], names)

    def at_hand(self, goal: int) -> list[Packet] | None:
        """Gives a route from a full copy, if it needs no fetching."""
        route = choose_route([*self._packets], None, goal)
        return None if route is None else [self._packets[hop] for hop in route]

    def add(self, hop: Hop, packet: bytes | Packet) -> None:
        """Takes a packet that is known to be sound."""
        if isinstance(packet, bytes) and len(packet) >= LARGE:
            with spool_file(len(packet)) as file:
                file.write(packet)
                file.flush()
                packet = map_file(file)
        self._packets[hop] = (
            np.frombuffer(packet, np.uint8) if isinstance(packet, bytes) else packet
        )

    def keep(self, hops: Collection[Hop]) -> None:
        """Drops all other packets. Those in files also leave memory, until they are next read."""
        self._packets = {hop: self._packets[hop] for hop in hops if hop in self._packets}
        self._names = {hop: self._names[hop] for hop in hops if hop in self._names}
        for packet in self._packets.values():
            if isinstance(data := getattr(packet.base, "obj", None), mmap.mmap):
                data.madvise(mmap.MADV_DONTNEED)

    def get(self, hop: Hop) -> Packet | None:
        """Gives a packet, or else adds to `faults`."""
        key = hop, self._stamps.get(hop)
        until, fault = self._damaged.get(key, (0.0, ""))
        if hop not in self._packets and time.monotonic() > until:
            try:
                self._check_and_keep(hop, self._fetch(hop))
            except FileNotFoundError:
                fault = f"{hop.name} is missing"
            except CorruptPacket as error:
                fault = f"{hop.name} is damaged ({error})"
                if hop in self._stamps:
                    self._damaged[key] = time.monotonic() + _SECONDS_DISTRUSTED, fault
        if hop not in self._packets:
            self.faults[hop.name] = fault
        return self._packets.get(hop)

    def _check_and_keep(self, hop: Hop, packet: Packet) -> None:
        _, base, _, entries, result = _core.Checkpoint(packet).inspect(False, None, 1)
        if (base, result) != (hop.base, hop.result):
            raise CorruptPacket("it is another packet than its name says")
        self._packets[hop] = packet
        if base is None:
            self._names[hop] = [name or "" for name, *_ in entries]

    def _fetch(self, hop: Hop) -> Packet:
        start = time.perf_counter()
        if hop.nbytes < LARGE:
            packet = np.frombuffer(self._store.read(hop.name), np.uint8)
        else:
            with spool_file(hop.nbytes) as file:
                self._store.download(hop.name, file)
                packet = map_file(file)
        self._seconds += time.perf_counter() - start
        self.nbytes += len(packet)
        return packet
