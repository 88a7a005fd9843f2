"""What travels in place of a model: packets end to end in one array, and a note in JSON.

The note is apart, so that nodes which need the same packets are sent the very same array.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, get_args

from shoestring import CorruptPacket, Unsupported
from shoestring._arguments import Effort
from shoestring.flower._cargo import Cargo, Form, Item

KEY = "shoestring"  # of the array, of the note, and of a node's state

# Flower quotes an array's type when it cannot read one, so the types say what to do.
ADD_THE_MOD = (
    "packets: put shoestring.flower.compression_mod() first in the ClientApp's mods, "
    "or use shoestring.flower.CompressedClient"
)
ADD_THE_WRAPPER = "packets: shoestring.flower.Compressed must be the outermost strategy"
# Only an error's text reaches the server by every route.
LOST_THE_MODEL = "shoestring: this node does not hold the model that the patch is for"

OWN = "own-"  # starts the token of a stream that is for one node alone

_VERSION = 1
_MOST_ERROR = 1e200  # so that a sum of errors is finite
_Note = TypeVar("_Note", bound="Note")


class Parcel(NamedTuple):
    """A note and its packets."""

    note: str
    data: bytes

    @property
    def nbytes(self) -> int:
        """Of both."""
        return len(self.note) + len(self.data)


@dataclass(frozen=True, kw_only=True)
class Note:
    """How to get the arrays back."""

    serial: int  # of the server's batch of messages
    sizes: list[int]  # of the packets; the last has the items that travel exactly, or is empty
    form: Form
    picks: list[int] | None  # the items among the tensors and then the exact ones; None for all

    def write(self) -> str:
        """Gives the JSON."""
        return json.dumps({"version": _VERSION, **vars(self)}, separators=(",", ":"))

    @classmethod
    def read(cls: type[_Note], text: Any) -> _Note:
        """Takes JSON, trusted or not. Fields that a later shoestring has added are skipped."""
        try:
            fields = json.loads(text)
            if (version := fields["version"]) == _VERSION:
                note = cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls)})
                if note.is_sound():
                    return note
        except (ValueError, TypeError, LookupError, RecursionError):
            version = _VERSION
        if version != _VERSION:
            raise Unsupported("the other side has a newer shoestring.flower; upgrade this one")
        raise CorruptPacket("the note beside the packets is damaged")

    def is_sound(self) -> bool:
        """Whether the fields can be used without a crash."""
        counts = [self.serial, *self.sizes, *([] if self.picks is None else self.picks)]
        are_counts = all(type(count) is int and count >= 0 for count in counts)
        return are_counts and len(self.sizes) > 0 and self.form in get_args(Form)

    def split(self, data: bytes) -> list[bytes]:
        """Gives the packets."""
        if sum(self.sizes) != len(data):
            raise CorruptPacket(f"expected {sum(self.sizes)} bytes of packets, not {len(data)}")
        packets, start = [], 0
        for size in self.sizes:
            packets.append(data[start : start + size])
            start += size
        return packets

    def cargo(self, tensors: Mapping[str, Item], exact: Mapping[str, Item]) -> Cargo:
        """Puts the items in their order again."""
        items = [*tensors.items(), *exact.items()]
        picks = range(len(items)) if self.picks is None else self.picks
        cargo = Cargo(self.form, dict(items[pick] for pick in picks if pick < len(items)))
        if len(cargo.items) != len(picks) or not cargo.is_whole():
            raise CorruptPacket("the note does not fit its packets")
        return cargo


@dataclass(frozen=True, kw_only=True)
class Order(Note):
    """The server's note."""

    stream: str  # a node's state is of no use in another
    fingerprint: str  # of the replica that the packets lead to
    counted: int | None  # the serial of the node's last reply that counted
    ratio: float | None  # the rest is for the reply
    max_bytes: int | None
    effort: Effort
    roles: dict[str, list[str]]  # the tensors in each


@dataclass(frozen=True, kw_only=True)
class Answer(Note):
    """A node's note on a trained model."""

    error: float  # the length of what the packet lacks, over that of the update

    def is_sound(self) -> bool:
        """As `Note.is_sound`."""
        return super().is_sound() and len(self.sizes) == 2 and 0 <= self.error < _MOST_ERROR


def picks_of(cargo: Cargo, tensors: Sequence[str], exact: Sequence[str]) -> list[int] | None:
    """Gives `Note.picks`."""
    places = {name: place for place, name in enumerate([*tensors, *exact])}
    picks = [places[name] for name in cargo.items]
    return None if picks == list(range(len(tensors) + len(exact))) else picks
