"""What travels in place of a model: packets end to end in one array, and a note in JSON.

The note is apart, so that nodes which need the same packets are sent the very same array.
"""

import dataclasses
import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, field
from typing import Any, NamedTuple, TypeVar, get_args

from shoestring import CorruptPacket, Unsupported
from shoestring._arguments import Effort
from shoestring._views import dtype_name, is_packable, numpy_dtype
from shoestring.flower._wire.model_arrays import Form, Item, ModelArrays
from shoestring.flower._wire.records import Tensors
from shoestring.flower._wire.tensors import DType

KEY = "shoestring"  # of the array, of the note, and of a node's state

# Flower quotes an array's type when it cannot read one, so the types say what to do.
ADD_THE_MOD = (
    "packets: put shoestring.flower.compression_mod() first in the ClientApp's mods, "
    "or use shoestring.flower.CompressedClient"
)
ADD_THE_WRAPPER = "packets: shoestring.flower.Compressed must be the outermost strategy"
# Only an error's text reaches the server by every route.
LOST_THE_MODEL = "shoestring: this node does not hold the model that the patch is for"
WHO_HAS_LOST = LOST_THE_MODEL + " (node {})"  # Flower's workflows do not say whose failure it is.

# These two stand in the place of a note.
RUN_IS_OVER = "the run is over"  # from the server
HAS_FILES = "this node keeps files"  # from a node, beside its evaluation
SECONDS_TO_END = 30.0  # that the server waits for nodes to remove their files

# A stream's token starts with the name under which a node keeps that replica.
REPLICAS = ("replica", "own-replica", "evaluated-replica", "own-evaluated-replica")

_VERSION = 2
_MOST_ERROR = 1e200  # so that a sum of errors is finite
_Note = TypeVar("_Note", bound="Note")


class Payload(NamedTuple):
    """A note and its packets."""

    note: str
    data: bytes

    @property
    def nbytes(self) -> int:
        """Of both."""
        return len(self.note) + len(self.data)


@dataclass(frozen=True, kw_only=True)
class Header:
    """How to get the arrays back. A set of the replica's tensors is given as by `mask_of`."""

    serial: int  # of the server's batch of messages
    sizes: list[int]  # of the packets; the last has the items that travel exactly, or is empty
    form: Form
    picks: list[int] | None = None  # the items among the tensors and then the exact ones, or all
    dtypes: dict[str, str] = field(default_factory=dict)  # those that differ from the replica's

    def write(self) -> str:
        """Gives the JSON, without the fields that have their defaults."""
        fields = {
            f.name: value
            for f in dataclasses.fields(self)
            if (value := getattr(self, f.name))
            != (f.default if f.default_factory is MISSING else f.default_factory())
        }
        return json.dumps({"version": _VERSION, **fields}, separators=(",", ":"))

    @classmethod
    def read(cls: type[_Note], text: Any) -> _Note:
        """Takes JSON, trusted or not. Fields that a later shoestring has added are skipped."""
        try:
            fields = json.loads(text)
            if (version := fields["version"]) == _VERSION:
                names = {f.name for f in dataclasses.fields(cls)} & fields.keys()
                note = cls(**{name: fields[name] for name in names})
                if note.is_sound():
                    return note
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            version = _VERSION
        if version != _VERSION:
            raise Unsupported("the server and the node need the same release of shoestring")
        raise CorruptPacket("the note beside the packets is damaged")

    def is_sound(self) -> bool:
        """Whether the fields can be used without a crash."""
        counts = [self.serial, *self.sizes, *([] if self.picks is None else self.picks)]
        are_counts = all(type(count) is int and count >= 0 for count in counts)
        is_known = self.form in get_args(Form) and _are_masks(*self.dtypes.values())
        return are_counts and len(self.sizes) > 0 and is_known

    def split(self, data: bytes) -> list[bytes]:
        """Gives the packets."""
        if sum(self.sizes) != len(data):
            raise CorruptPacket(f"expected {sum(self.sizes)} bytes of packets, not {len(data)}")
        packets, start = [], 0
        for size in self.sizes:
            packets.append(data[start : start + size])
            start += size
        return packets

    def cargo(self, tensors: Mapping[str, Item], exact: Mapping[str, Item]) -> ModelArrays:
        """Puts the items in their order again."""
        items = [*tensors.items(), *exact.items()]
        picks = range(len(items)) if self.picks is None else self.picks
        cargo = ModelArrays(self.form, dict(items[pick] for pick in picks if pick < len(items)))
        if len(cargo.items) != len(picks) or not cargo.is_whole():
            raise CorruptPacket("the note does not fit its packets")
        return cargo


@dataclass(frozen=True, kw_only=True)
class DownlinkHeader(Header):
    """The server's note."""

    stream: str  # a node's state is of no use in another
    fingerprint: str  # of the replica that the packets lead to
    fractions: str = "0"  # the tensors that pass 1 in the replica, and not in the model
    counted: int = 0  # the serial of the node's last reply that counted
    ratio: float | None = None  # the rest is for the reply
    max_bytes: int | None = None
    effort: Effort = "best"
    roles: dict[str, str] = field(default_factory=dict)  # the tensors in each
    is_private: bool = False  # whether the strategy is differentially private
    share_kept: float | None = None  # of what earlier packets lack; None if there is no budget

    @property
    def replica_name(self) -> str:
        """The name under which the node keeps the replica."""
        return self.stream.rpartition("-")[0]

    def is_sound(self) -> bool:
        """As `Header.is_sound`."""
        are_masks = _are_masks(self.fractions, *self.roles.values())
        is_share = self.share_kept is None or 0 <= self.share_kept <= 1
        return super().is_sound() and are_masks and is_share and self.replica_name in REPLICAS


@dataclass(frozen=True, kw_only=True)
class UplinkHeader(Header):
    """A node's note on a trained model. Its packets hold the lossy twins, the others, the rest."""

    twins: str = "-1"  # these three are as in `ReplyLayout`
    lossy: str = "0"
    updates: str = "0"
    error: float = 0.0  # the length of what the packet lacks, over that of the update
    has_files: bool = False
    has_overshot: bool = False

    def is_sound(self) -> bool:
        """As `Header.is_sound`."""
        is_whole = len(self.sizes) == 3 and _are_masks(self.twins, self.lossy, self.updates)
        return super().is_sound() and is_whole and 0 <= self.error < _MOST_ERROR


def picks_of(cargo: ModelArrays, tensors: Sequence[str], exact: Sequence[str]) -> list[int] | None:
    """Gives `Header.picks`."""
    places = {name: place for place, name in enumerate([*tensors, *exact])}
    picks = [places[name] for name in cargo.items]
    return None if picks == list(range(len(tensors) + len(exact))) else picks


def mask_of(chosen: Collection[str], names: Collection[str]) -> str:
    """Gives a bit for each name, as a hexadecimal number. A negative one ends in ones."""
    bits = sum(1 << place for place, name in enumerate(names) if name in chosen)
    return min(f"{bits - (1 << len(names)):x}", f"{bits:x}", key=len) if bits else "0"


def names_in(mask: str, names: Collection[str]) -> list[str]:
    """Undoes `mask_of`."""
    bits = int(mask, 16) & ((1 << len(names)) - 1)
    return [name for place, name in enumerate(names) if bits >> place & 1]


def masks_by_value(values: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    """Gives, for each value, the mask of the names that have it."""
    return {
        value: mask_of({name for name in values if values[name] == value}, names)
        for value in sorted(set(values.values()))
    }


def values_by_name(masks: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    """Undoes `masks_by_value`."""
    return {name: value for value, mask in masks.items() for name in names_in(mask, names)}


def dtype_masks(dtypes: Mapping[str, DType], replica: Tensors) -> dict[str, str]:
    """Gives `Header.dtypes`."""
    changed = {name: dtype_name(d) for name, d in dtypes.items() if d != replica[name].dtype}
    return masks_by_value(changed, replica)


def dtypes_in(masks: Mapping[str, str], replica: Tensors) -> dict[str, DType]:
    """Undoes `dtype_masks`."""
    with suppress(TypeError, ValueError):
        if all(re.fullmatch(r"bool|[a-z]{3,}\d\w*", name) for name in masks):
            known = {name: numpy_dtype(name) for name in masks}
            if all(map(is_packable, known.values())):
                return {name: known[d] for name, d in values_by_name(masks, replica).items()}
    raise CorruptPacket("the note names a dtype that is not one of numbers")


def _are_masks(*masks: str) -> bool:
    return all(re.fullmatch("-?[0-9a-f]+", mask) for mask in masks)
