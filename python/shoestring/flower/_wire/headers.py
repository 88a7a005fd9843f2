"""The JSON that says how to get a record's arrays back from a payload's packets.

The fields' names are the JSON's keys, so they are part of the format. A field that holds a set of
tensors holds it as a bit mask: see `masks`.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field
from typing import Any, TypeVar, get_args

from shoestring import CorruptPacket, Unsupported
from shoestring._arguments import Effort
from shoestring.flower._wire.masks import are_masks
from shoestring.flower._wire.model_arrays import Form, Item, ModelArrays
from shoestring.flower._wire.protocol import REPLICA_NAMES

_VERSION = 3
_MAX_ERROR = 1e200  # so that a sum of errors is finite
_Header = TypeVar("_Header", bound="Header")


@dataclass(frozen=True, kw_only=True)
class Header:
    """What the headers of both directions have.

    Attributes:
        serial: Numbers the server's rounds of messages. A reply repeats it.
        sizes: The size of each packet. The last holds the items that travel whole, or is empty.
        form: How the record lays out its arrays.
        picks: The record's items in order, as positions among the replica's tensors followed by
            the last packet's items. None means all of them, as they come.
        dtypes: For each dtype, the tensors that have it in the record and not in the replica.
    """

    serial: int
    sizes: list[int]
    form: Form
    picks: list[int] | None = None
    dtypes: dict[str, str] = field(default_factory=dict)

    def to_json(self) -> str:
        """Writes the fields that differ from their defaults."""
        fields = {
            f.name: value
            for f in dataclasses.fields(self)
            if (value := getattr(self, f.name))
            != (f.default if f.default_factory is MISSING else f.default_factory())
        }
        return json.dumps({"version": _VERSION, **fields}, separators=(",", ":"))

    @classmethod
    def from_json(cls: type[_Header], text: Any) -> _Header:
        """Reads untrusted text. Fields that a later shoestring has added are skipped."""
        try:
            fields = json.loads(text)
            if (version := fields["version"]) == _VERSION:
                names = {f.name for f in dataclasses.fields(cls)} & fields.keys()
                header = cls(**{name: fields[name] for name in names})
                if header._is_valid():
                    return header
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            version = _VERSION
        if version != _VERSION:
            raise Unsupported("the server and the node need the same release of shoestring")
        raise CorruptPacket("the header beside the packets is damaged")

    def split_packets(self, data: bytes) -> list[bytes]:
        """Cuts a payload's bytes into its packets."""
        if sum(self.sizes) != len(data):
            raise CorruptPacket(f"expected {sum(self.sizes)} bytes of packets, not {len(data)}")
        packets, start = [], 0
        for size in self.sizes:
            packets.append(data[start : start + size])
            start += size
        return packets

    def assemble_model(self, tensors: Mapping[str, Item], whole: Mapping[str, Item]) -> ModelArrays:
        """Puts the replica's tensors and the items that travelled whole in the record's order."""
        items = [*tensors.items(), *whole.items()]
        order = range(len(items)) if self.picks is None else self.picks
        model = ModelArrays(self.form, dict(items[place] for place in order if place < len(items)))
        if len(model.items) != len(order) or not model.fits_its_form():
            raise CorruptPacket("the header does not fit its packets")
        return model

    def _is_valid(self) -> bool:
        counts = [self.serial, *self.sizes, *([] if self.picks is None else self.picks)]
        are_counts = all(type(count) is int and count >= 0 for count in counts)
        is_known = self.form in get_args(Form) and are_masks(*self.dtypes.values())
        return are_counts and len(self.sizes) > 0 and is_known


@dataclass(frozen=True, kw_only=True)
class DownlinkHeader(Header):
    """The server's header. Its packets, but for the last, bring a node's replica up to date.

    Attributes:
        stream: The id of the series of patches. What a node has stored for another is of no use.
        fingerprint: That of the replica once it is up to date.
        fractions: The tensors that lie from 0 to 1 in the model, and that a patch took past 1.
            The node cuts them off at 1.
        counted: The serial of the node's last reply that the strategy used.
        ratio: The reply's budget, as a ratio.
        max_bytes: The reply's budget, in bytes.
        effort: The effort with which to pack the reply.
        roles: For each role, the tensors that have it in the reply.
        is_private: Whether the strategy is differentially private.
        share_kept: The share of its residual that the node is to keep, or None if the run has no
            budget. It is below 1 while the server damps an overshoot.
        has_base: Whether the first packet is a difference from the shared base.
        is_copy: Whether the packets are a copy for this message alone, and start no replica.
        is_passing: Whether the node is to keep no residual.
        is_summed: Whether the reply is to be summable. The last packet but one is then its plan.
    """

    stream: str
    fingerprint: str
    fractions: str = "0"
    counted: int = 0
    ratio: float | None = None
    max_bytes: int | None = None
    effort: Effort = "best"
    roles: dict[str, str] = field(default_factory=dict)
    is_private: bool = False
    share_kept: float | None = None
    has_base: bool = False
    is_copy: bool = False
    is_passing: bool = False
    is_summed: bool = False

    @property
    def replica_name(self) -> str:
        """The name under which the node stores this stream's replica."""
        return self.stream.rpartition("-")[0]

    def _is_valid(self) -> bool:
        return (
            super()._is_valid()
            and are_masks(self.fractions, *self.roles.values())
            and (self.share_kept is None or 0 <= self.share_kept <= 1)
            and self.replica_name in REPLICA_NAMES
            and len(self.sizes) > bool(self.is_summed)
        )


@dataclass(frozen=True, kw_only=True)
class UplinkHeader(Header):
    """A node's header on a trained model.

    Its three packets hold the lossy tensors, the other matched ones, and what travels whole.
    `ReplyLayout` defines those words.

    Attributes:
        twins: The matched tensors.
        lossy: Those of them that travel within the budget.
        updates: Those of them that hold an update in place of new values.
        crops: For each axis and length, such as "0:4", those of them that are cut to that.
        error: The norm of what the lossy packet lacks, over the norm of the node's update.
        has_files: Whether the node has files to remove when the run ends.
        has_overshot: Whether the node wants the server's last step undone.
        is_new: Whether the node has found no state from an earlier message.
        examples: A summable reply's weight. Its words travel apart, and it has no packets.
    """

    twins: str = "-1"
    lossy: str = "0"
    updates: str = "0"
    crops: dict[str, str] = field(default_factory=dict)
    error: float = 0.0
    has_files: bool = False
    has_overshot: bool = False
    is_new: bool = False
    examples: int = 0

    def _is_valid(self) -> bool:
        return (
            super()._is_valid()
            and len(self.sizes) == 3
            and are_masks(self.twins, self.lossy, self.updates, *self.crops.values())
            and type(self.examples) is int
            and 0 <= self.examples < 2**63
            and 0 <= self.error < _MAX_ERROR
        )


def encode_order(
    model: ModelArrays, tensors: Sequence[str], whole: Sequence[str]
) -> list[int] | None:
    """Gives the `picks` by which `Header.assemble_model` restores the order of the model."""
    places = {name: place for place, name in enumerate([*tensors, *whole])}
    order = [places[name] for name in model.items]
    return None if order == list(range(len(tensors) + len(whole))) else order
