"""A node's side of one message: it catches up with the server, and packs its reply."""

from collections.abc import Iterable, Mapping
from logging import ERROR, INFO, WARNING
from typing import Any

import numpy as np
import numpy.typing as npt
from flwr.common import Array, log

import shoestring
from shoestring import BudgetTooSmall, Error
from shoestring._arguments import to_budget
from shoestring._core import MAX_SUMMAND_WEIGHT, Budget
from shoestring.flower._client.feedback import StoredSender
from shoestring.flower._client.lead import add_lead, is_weight, remove_lead
from shoestring.flower._client.lossy_packet import LossyPacket
from shoestring.flower._client.matching import looks_like_update, match_reply
from shoestring.flower._client.overshoot import detect_overshoot
from shoestring.flower._client.privacy import pack_within_norm
from shoestring.flower._client.replica import BaseLoader, update_replica
from shoestring.flower._client.storage import SENDER, NodeStorage, Storage, mark_visit
from shoestring.flower._client.summand import SUMMED_LEAD, find_update, load_unsent, make_words
from shoestring.flower._client.unbiased import pack_unbiased
from shoestring.flower._wire.headers import DownlinkHeader, UplinkHeader, encode_order
from shoestring.flower._wire.masks import decode_dtypes, decode_labels, decode_names
from shoestring.flower._wire.model_arrays import ModelArrays
from shoestring.flower._wire.protocol import REPLICA_LOST, UPDATE_ROLES, Payload
from shoestring.flower._wire.reply_layout import ReplyLayout
from shoestring.flower._wire.tensors import Tensors, cast, clip_to_one, is_float
from shoestring.flower._wire.whole_items import pack_whole, unpack_whole

NO_WRAPPER = (
    "this client packs its updates, but the server sent a plain model: "
    "wrap its strategy in shoestring.flower.Compressed"
)
_NOTHING_MATCHES = (
    "shoestring: this reply travels exactly, whatever the ratio, as its arrays do not have the "
    "names and shapes of the server's model"
)


class ClientRound:
    """Unpacks the server's payload, and later packs the reply to it.

    The replica and the residual are stored apart, and either is of use without the other.

    Args:
        payload: What the server has sent.
        storage: The node's state from earlier messages.
        load_base: Gives the shared base, if the node has one.
        is_training: False if the model is only to be evaluated.
        is_private: Whether the node clips or adds noise, whatever the server says.

    Attributes:
        model: The arrays to train or evaluate.
        is_summed: Whether the server wants `pack_summand` in place of `pack_reply`.
    """

    def __init__(
        self,
        payload: Payload,
        storage: Storage,
        load_base: BaseLoader | None,
        *,
        is_training: bool,
        is_private: bool = False,
    ) -> None:
        self._storage = storage
        self._header = header = DownlinkHeader.from_json(payload.header)
        self._is_private, self.is_summed = is_private or header.is_private, header.is_summed
        *patches, whole = header.split_packets(payload.packets)
        self._plan = patches.pop() if header.is_summed else b""
        replica = update_replica(storage, header, patches, load_base)
        self._is_new = not mark_visit(storage)
        self._sent = clip_to_one(replica, set(decode_names(header.fractions, replica)))
        self._roles = decode_labels(header.roles, replica)
        dtypes = decode_dtypes(header.dtypes, replica)
        given = self._sent | {name: cast(self._sent[name], dtype) for name, dtype in dtypes.items()}
        # Under privacy, a residual would carry other rounds' data past the clipping.
        self._keeps_residual = not (self._is_private or header.is_passing)
        if is_training and not self._keeps_residual:
            storage.pop(SENDER, None)
        led = self._add_lead(given) if is_training else {}
        self._led = set(led)
        self.model = header.assemble_model(given | led, unpack_whole(whole)).to_arrays()

    def pack_summand(
        self, arrays: Mapping[str, Array], examples: int, max_weight: float
    ) -> tuple[str, npt.NDArray[np.uint32]]:
        """Gives a header that says nothing of the update, and the words to be masked and summed."""
        trained, given = (ModelArrays.from_arrays(each).tensors for each in (arrays, self.model))
        updates = {name for name in given if self._roles.get(name) in UPDATE_ROLES}
        update = find_update(trained, given, updates)
        weights = {name: trained[name] for name in given if name not in self._roles}
        if not (self._is_private or self._led) and looks_like_update(weights, given):
            raise Error("the reply seems to be an update, so give Compressed roles='gradient'")
        if not 0 <= examples <= MAX_SUMMAND_WEIGHT * max_weight:
            raise Error(
                f"the reply has {examples} examples, which is not from 0 to "
                f"{MAX_SUMMAND_WEIGHT:.0f} times the workflow's max_weight of {max_weight:g}"
            )
        stepped = {
            name: self._sent[name] + update[name]
            for name in weights
            if self._can_swing(name, trained)
        }
        has_overshot = self._detect_overshoot(self._sent, stepped)
        words = make_words(
            self._storage,
            self._header,
            self._plan,
            update,
            examples / max_weight,
            led=self._led,
            keeps_residual=self._keeps_residual,
        )
        words = np.append(words, np.uint32(has_overshot))  # so that the server learns only how many
        return self._make_header(sizes=[0, 0, 0], form="list", examples=examples), words

    def pack_reply(self, arrays: Mapping[str, Array]) -> Payload:
        """Packs a trained model, with what earlier replies have left unsent."""
        header, reply = self._header, ModelArrays.from_arrays(arrays)
        sender = StoredSender(self._storage, header)
        budget = to_budget(max_bytes=header.max_bytes, ratio=header.ratio)
        is_lossy = budget.is_set or sender.has_residual
        layout = match_reply(
            reply, self._sent, self._roles, is_lossy=is_lossy, is_private=self._is_private
        )

        given = ModelArrays.from_arrays(self.model).tensors if self._led else {}
        given = {name: given[name] for name in self._led & given.keys()}
        tensors = remove_lead(reply.tensors, given, self._sent, layout)
        base = layout.exact_base(self._sent)
        unmatched = {name: item for name, item in reply.items.items() if name not in layout.dtypes}
        whole = pack_whole(unmatched)
        exact = shoestring.pack({name: tensors[name] for name in base}, base) if base else b""
        lossy, error = b"", 0.0
        if layout.lossy:
            lossy, error = self._pack_lossy(tensors, layout, sender, budget, len(exact), len(whole))
        elif budget.max_bytes is not None and len(exact) + len(whole) > budget.max_bytes:
            raise _cap_too_small(budget.max_bytes, len(exact) + len(whole))
        elif budget.ratio is not None and _has_floats(tensors, unmatched):
            log(WARNING, _NOTHING_MATCHES)

        stepped = {
            name: tensors[name]
            for name in layout.dtypes
            if name not in layout.updates and self._can_swing(name, tensors)
        }
        starts = {name: layout.crop(name, self._sent[name]) for name in stepped}
        reply_header = self._make_header(
            sizes=[len(lossy), len(exact), len(whole)],
            form=reply.form,
            picks=encode_order(reply, list(layout.dtypes), list(unmatched)),
            error=float(f"{error:.4g}"),
            has_overshot=self._detect_overshoot(starts, stepped),
            **layout.header_fields(self._sent),
        )
        return Payload(reply_header, b"".join([lossy, exact, whole]))

    def _make_header(self, **fields: Any) -> str:
        has_files = isinstance(self._storage, NodeStorage) and self._storage.has_files
        serial = self._header.serial
        return UplinkHeader(
            serial=serial, has_files=has_files, is_new=self._is_new, **fields
        ).to_json()

    def _add_lead(self, given: Tensors) -> Tensors:
        header = self._header
        if not header.is_summed:
            residual = StoredSender(self._storage, header).read_lead()
            return add_lead(given, residual, header.share_kept or 1)
        unsent = load_unsent(self._storage, header)
        names = [name for name in unsent if name in given and is_weight(name, given, self._roles)]
        return add_lead(
            given, {name: unsent[name] for name in names}, SUMMED_LEAD * (header.share_kept or 1)
        )

    def _pack_lossy(
        self,
        tensors: Tensors,
        layout: ReplyLayout,
        sender: StoredSender,
        budget: Budget,
        exact_bytes: int,
        whole_bytes: int,
    ) -> LossyPacket:
        """Packs the lossy tensors into the room that the other two packets leave."""
        size = sum(
            tensors[name].size * min(dtype.itemsize, self._sent[name].itemsize)
            for name, dtype in layout.dtypes.items()
        )
        cap = budget.cap(size)
        # A cap in bytes covers the whole reply, and a ratio the matched tensors alone.
        spent = exact_bytes + (whole_bytes if budget.ratio is None else 0)
        room = None if cap is None else max(cap - spent, 1)
        base = layout.lossy_base(self._sent)
        lossy = {name: cast(tensors[name], start.dtype) for name, start in base.items()}
        roles = {name: role for name, role in self._roles.items() if name in base}
        try:
            if not self._keeps_residual:
                pack = pack_within_norm if self._is_private else pack_unbiased
                return pack(lossy, base, max_bytes=room, effort=self._header.effort, roles=roles)
            whole = [name for name in base if not (name in layout.updates or name in layout.shapes)]
            leading = [name for name in whole if is_weight(name, self._sent, roles)]
            return sender.pack(lossy, base, roles, room, leading)
        except BudgetTooSmall as error:
            raise _cap_too_small(cap, spent + error.minimum) from None

    def _can_swing(self, name: str, trained: Tensors) -> bool:
        values = trained[name]
        return self._roles.get(name) != "buffer" and is_float(values) and values.size > 1

    def _detect_overshoot(self, sent: Tensors, trained: Tensors) -> bool:
        # Under differential privacy, a node says nothing more about its data.
        if self._header.share_kept is None or not self._keeps_residual:
            return False
        return detect_overshoot(self._storage, self._header.stream, sent, trained)


def log_failure(error: Error) -> str:
    """Logs why a round has failed on this node, and gives the cause to tell the server."""
    if str(error).startswith(REPLICA_LOST):
        log(INFO if str(error) == REPLICA_LOST else WARNING, "%s; asking for a full copy", error)
        return str(error)
    cause = f"shoestring: {type(error).__name__}: {error}"
    log(ERROR, "%s", cause)
    return cause


def _has_floats(tensors: Tensors, names: Iterable[str]) -> bool:
    return any(name in tensors and is_float(tensors[name]) for name in names)


def _cap_too_small(cap: int | None, needed: int) -> BudgetTooSmall:
    return BudgetTooSmall(
        f"the uplink: its cap is {cap} bytes, but the headers and the arrays that travel exactly "
        f"take {needed}",
        needed,
    )
