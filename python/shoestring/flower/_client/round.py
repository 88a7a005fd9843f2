"""A node's side of one message: it catches up with the server, and packs its reply."""

from collections.abc import Iterable, Mapping
from logging import ERROR, INFO, WARNING

from flwr.common import Array, log

import shoestring
from shoestring import BudgetTooSmall, Error
from shoestring._arguments import to_budget
from shoestring._core import Budget
from shoestring.flower._client.feedback import StoredSender
from shoestring.flower._client.lossy_packet import LossyPacket
from shoestring.flower._client.matching import match_reply
from shoestring.flower._client.overshoot import detect_overshoot
from shoestring.flower._client.privacy import pack_within_norm
from shoestring.flower._client.replica import update_replica
from shoestring.flower._client.storage import SENDER, NodeStorage, Storage
from shoestring.flower._wire.headers import DownlinkHeader, UplinkHeader, encode_order
from shoestring.flower._wire.masks import decode_dtypes, decode_labels, decode_names
from shoestring.flower._wire.model_arrays import ModelArrays
from shoestring.flower._wire.protocol import REPLICA_LOST, Payload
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
        is_private: Whether the node clips or adds noise, whatever the server says.

    Attributes:
        model: The arrays to train or evaluate.
    """

    def __init__(self, payload: Payload, storage: Storage, *, is_private: bool = False) -> None:
        self._storage = storage
        self._header = header = DownlinkHeader.from_json(payload.header)
        self._is_private = is_private or header.is_private
        *patches, whole = header.split_packets(payload.packets)
        replica = update_replica(storage, header, patches)
        self._sent = clip_to_one(replica, set(decode_names(header.fractions, replica)))
        self._roles = decode_labels(header.roles, replica)
        dtypes = decode_dtypes(header.dtypes, replica)
        widened = {name: cast(self._sent[name], dtype) for name, dtype in dtypes.items()}
        self.model = header.assemble_model(self._sent | widened, unpack_whole(whole)).to_arrays()

    def pack_reply(self, arrays: Mapping[str, Array]) -> Payload:
        """Packs a trained model, with what earlier replies have left unsent."""
        header, reply = self._header, ModelArrays.from_arrays(arrays)
        if self._is_private:  # A residual would carry other rounds' data past the clipping.
            self._storage.pop(SENDER, None)
        sender = StoredSender(self._storage, header)
        budget = to_budget(max_bytes=header.max_bytes, ratio=header.ratio)
        is_lossy = budget.is_set or sender.has_residual
        layout = match_reply(
            reply, self._sent, self._roles, is_lossy=is_lossy, is_private=self._is_private
        )

        tensors, base = reply.tensors, layout.exact_base(self._sent)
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

        has_overshot = self._detect_overshoot(tensors, layout)  # This may write the first file.
        reply_header = UplinkHeader(
            serial=header.serial,
            sizes=[len(lossy), len(exact), len(whole)],
            form=reply.form,
            picks=encode_order(reply, list(layout.dtypes), list(unmatched)),
            error=float(f"{error:.4g}"),
            has_files=isinstance(self._storage, NodeStorage) and self._storage.has_files,
            has_overshot=has_overshot,
            **layout.header_fields(self._sent),
        )
        return Payload(reply_header.to_json(), b"".join([lossy, exact, whole]))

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
        size = sum(min(tensors[name].nbytes, self._sent[name].nbytes) for name in layout.dtypes)
        cap = budget.cap(size)
        # A cap in bytes covers the whole reply, and a ratio the matched tensors alone.
        spent = exact_bytes + (whole_bytes if budget.ratio is None else 0)
        room = None if cap is None else max(cap - spent, 1)
        base = layout.lossy_base(self._sent)
        lossy = {name: cast(tensors[name], start.dtype) for name, start in base.items()}
        roles = {name: role for name, role in self._roles.items() if name in base}
        try:
            if self._is_private:
                effort = self._header.effort
                return pack_within_norm(lossy, base, max_bytes=room, effort=effort, roles=roles)
            return sender.pack(lossy, base, roles, room)
        except BudgetTooSmall as error:
            raise _cap_too_small(cap, spent + error.minimum) from None

    def _detect_overshoot(self, tensors: Tensors, layout: ReplyLayout) -> bool:
        # Under differential privacy, a node says nothing more about its data.
        if self._header.share_kept is None or self._is_private:
            return False
        trained = {
            name: tensors[name]
            for name in layout.dtypes
            if name not in layout.updates
            and self._roles.get(name) != "buffer"
            and is_float(tensors[name])
            and tensors[name].size > 1
        }
        return detect_overshoot(self._storage, self._header.stream, self._sent, trained)


def log_failure(error: Error) -> str:
    """Logs why a round has failed on this node, and gives the cause to tell the server."""
    if str(error) == REPLICA_LOST:
        log(INFO, "%s; asking for a full copy", error)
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
