"""What a store's files are called, and what a version's record says."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from shoestring import _core
from shoestring._errors import CorruptPacket, Error, StoreError, Unsupported
from shoestring._packet import inspect, pack
from shoestring._store.files import Files, Stamp

CONFIG = "files/config.json"

_FORMAT = 1
_OWN = "shoestring."
_RECORD = re.compile(r"([0-9]{12})\.shoe")
_PACKET = re.compile(r"([0-9]{12})\.(?:([0-9a-f]{16})|full)\.([0-9a-f]{16})\.shoe")


class Hop(NamedTuple):
    """A packet in a store. A full copy has no base."""

    version: int
    base: int | None
    result: int
    nbytes: int

    @property
    def name(self) -> str:
        """Its path in the store."""
        base = "full" if self.base is None else f"{self.base:016x}"
        return f"packets/{self.version:012}.{base}.{self.result:016x}.shoe"


class Record(NamedTuple):
    """A version, which exists once this has been written."""

    version: int
    fingerprint: int
    extras: dict[str, Any]  # the user's, with "step"
    publisher_id: str
    patch: Hop | None  # from the version before
    packet: bytes = b""  # that it was read from, which holds any extra state

    @property
    def step(self) -> int:
        """The trainer's."""
        step: int = self.extras["step"]
        return step

    def to_packet(self, extra_state: Mapping[str, Any]) -> bytes:
        """Gives the file."""
        own = {"format": _FORMAT, "publisher": self.publisher_id}
        own["fingerprint"] = f"{self.fingerprint:016x}"
        if self.patch:
            own |= {"base": f"{self.patch.base:016x}", "patch_bytes": self.patch.nbytes}
        return pack(extra_state, extras=self.extras | {_OWN + key: own[key] for key in own})


def check_extras(extras: Mapping[str, Any]) -> None:
    """Refuses the names that a record takes for itself."""
    if any(str(name).startswith(_OWN) for name in extras):
        raise Error(f"in a store, the names of extras may not start with {_OWN!r}")


def record_name(version: int) -> str:
    """Gives its path in the store."""
    return f"versions/{version:012}.shoe"


def list_versions(store: Files) -> list[int]:
    """Gives those that have a record, ascending."""
    return sorted(
        int(found[1]) for found in map(_RECORD.fullmatch, store.list("versions")) if found
    )


def list_hops(store: Files) -> dict[Hop, Stamp]:
    """Gives the packets, the oldest first."""
    hops = {}
    for name, stamp in sorted(store.list("packets").items()):
        if found := _PACKET.fullmatch(name):
            base = int(found[2], 16) if found[2] else None
            hops[Hop(int(found[1]), base, int(found[3], 16), stamp.nbytes)] = stamp
    return hops


def read_record(store: Files, version: int) -> Record:
    """Raises FileNotFoundError if it has been pruned, and CorruptPacket."""
    packet = store.read(record_name(version))
    extras = inspect(packet).extras
    own = {name.removeprefix(_OWN): extras.pop(name) for name in [*extras] if name.startswith(_OWN)}
    if own.get("format", _FORMAT) != _FORMAT:
        raise Unsupported(f"the store {store} is from a newer shoestring")
    try:
        result = _fingerprint(own["fingerprint"])
        base = _fingerprint(own["base"]) if "base" in own else None
        patch = None if base is None else Hop(version, base, result, abs(int(own["patch_bytes"])))
        extras["step"] = int(extras["step"])
        return Record(version, result, extras, own["publisher"], patch, packet)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise CorruptPacket("it is a packet, but no record of a version") from None


def read_newest(store: Files) -> Record | None:
    """Gives the newest version, if there is any."""
    missed = None
    while (versions := list_versions(store)) and versions[-1] != missed:
        try:
            return read_record(store, versions[-1])
        except FileNotFoundError:
            missed = versions[-1]
        except CorruptPacket as error:
            raise StoreError(f"{store}/{record_name(versions[-1])} is damaged: {error}") from None
    return None


def choose_route(
    hops: Sequence[Hop],
    held: int | None,
    goal: int,
    at_hand: Collection[Hop] = (),
    speed: float = 0,
) -> list[Hop] | None:
    """Gives the core's choice, for a link of so many bytes a second."""
    fields = [(hop.base, hop.result, hop.nbytes, hop in at_hand) for hop in hops]
    chosen = _core.choose_route(fields, held, goal, speed)
    return None if chosen is None else [hops[index] for index in chosen]


def outweighs_full_copy(route: Sequence[Hop], speed: float = 0) -> bool:
    """As the core's."""
    return _core.outweighs_full_copy([(*hop[1:], False) for hop in route], speed)


def _fingerprint(text: str) -> int:
    return int(text, 16) % 2**64
