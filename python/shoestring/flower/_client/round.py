"""A node's side of one message: catch up with the server, and pack the reply."""

from collections.abc import Mapping
from logging import WARNING
from typing import Any

from flwr.common import Array, log

import shoestring
from shoestring import BudgetTooSmall, WrongBase
from shoestring.flower._client.feedback import Feedback
from shoestring.flower._client.overshoot import has_overshot
from shoestring.flower._client.privacy import pack_no_longer
from shoestring.flower._client.storage import SENDER, NodeStorage, Storage, load, save
from shoestring.flower._server.buffers import check_finite
from shoestring.flower._wire.headers import (
    LOST_THE_MODEL,
    DownlinkHeader,
    Payload,
    UplinkHeader,
    dtypes_in,
    names_in,
    picks_of,
    values_by_name,
)
from shoestring.flower._wire.model_arrays import ModelArrays, pack_exactly, unpack_exactly
from shoestring.flower._wire.records import Tensors
from shoestring.flower._wire.reply_layout import ReplyLayout
from shoestring.flower._wire.tensors import (
    UPDATE_ROLES,
    are_comparable,
    at_most_one,
    cast,
    gap,
    is_finite,
    is_float,
    is_same_list,
    length,
)

_NO_TWINS = (
    "shoestring: this reply travels exactly, whatever the ratio, as its arrays do not have the "
    "names and shapes of the server's model"
)


class ClientRound:
    """Takes the server's parcel, and gives its `model`.

    The replica and the residual are stored apart, and either is of use without the other.

    Args:
        is_private: Whether the node clips or adds noise, whatever the server says.
    """

    def __init__(self, parcel: Payload, storage: Storage, *, is_private: bool = False) -> None:
        self._storage = storage
        self._order = order = DownlinkHeader.read(parcel.note)
        self._is_private = is_private or order.is_private
        *packets, exact = order.split(parcel.data)
        replica = self._catch_up(packets)
        self._sent = at_most_one(replica, set(names_in(order.fractions, replica)))
        self._roles = values_by_name(order.roles, replica)
        widened = {n: cast(self._sent[n], d) for n, d in dtypes_in(order.dtypes, replica).items()}
        self.model = order.cargo(self._sent | widened, unpack_exactly(exact)).arrays()

    def answer(self, arrays: Mapping[str, Array]) -> Payload:
        """Packs a trained model, with what earlier replies have left unsent."""
        order, cargo = self._order, ModelArrays.read(arrays)
        if self._is_private:  # A residual would carry other rounds' data past the clipping.
            self._storage.pop(SENDER, None)
        feedback = Feedback(self._storage, order)
        is_lossy = order.ratio is not None or order.max_bytes is not None or feedback.has_residual
        tensors = cargo.tensors
        layout = self._layout_of(cargo, is_lossy)
        others = {name: item for name, item in cargo.items.items() if name not in layout.dtypes}
        rest = pack_exactly(others)
        base = layout.exact_base(self._sent)
        exact = shoestring.pack({name: tensors[name] for name in base}, base) if base else b""

        lossy, error = b"", 0.0
        if layout.lossy:
            lossy, error = self._pack_lossy(tensors, layout, feedback, len(exact), len(rest))
        elif order.max_bytes is not None and len(exact) + len(rest) > order.max_bytes:
            raise _no_room(len(exact) + len(rest), order.max_bytes)
        elif order.ratio is not None and any(
            map(is_float, ModelArrays("named", others).tensors.values())
        ):
            log(WARNING, _NO_TWINS)
        overshot = self._has_overshot(tensors, layout)
        fields: dict[str, Any] = layout.fields(self._sent)
        note = UplinkHeader(
            serial=order.serial,
            sizes=[len(lossy), len(exact), len(rest)],
            form=cargo.form,
            picks=picks_of(cargo, list(layout.dtypes), list(others)),
            error=float(f"{error:.4g}"),
            has_files=isinstance(self._storage, NodeStorage) and self._storage.has_files,
            has_overshot=overshot,
            **fields,
        )
        return Payload(note.write(), b"".join([lossy, exact, rest]))

    def _has_overshot(self, tensors: Tensors, layout: ReplyLayout) -> bool:
        """Under differential privacy a node says nothing more of its data."""
        if self._order.share_kept is None or self._is_private:
            return False
        trained = {
            name: tensors[name]
            for name in layout.dtypes
            if name not in layout.updates
            and self._roles.get(name) != "buffer"
            and is_float(tensors[name])
            and tensors[name].size > 1
        }
        return has_overshot(self._storage, self._order.stream, self._sent, trained)

    def _catch_up(self, packets: list[bytes]) -> Tensors:
        order = self._order
        replica, _ = load(self._storage, order.replica_name, order.stream)
        held = shoestring.fingerprint(replica)
        if held == order.fingerprint:
            return replica
        # If a reply was lost, the server also sends patches that this node has had.
        for packet in packets:
            info = shoestring.inspect(packet)
            if info.base_fingerprint == held:
                shoestring.apply(packet, replica)
            elif info.extras.get("adds_to") == held:
                replica |= shoestring.unpack(packet)
            elif info.base_fingerprint is None and "adds_to" not in info.extras:
                replica = shoestring.unpack(packet)
            else:
                continue
            held = shoestring.fingerprint(replica)
        if held != order.fingerprint:
            raise WrongBase(LOST_THE_MODEL)
        save(self._storage, order.replica_name, order.stream, replica)
        return replica

    def _layout_of(self, cargo: ModelArrays, is_lossy: bool) -> ReplyLayout:
        tensors, twins, lossy = cargo.tensors, {}, set()
        has_twins = cargo.form != "list" or is_same_list(tensors, self._sent)
        for name, sent in self._sent.items() if has_twins else ():
            values = tensors.get(name)
            if values is None or values.shape != sent.shape:
                continue
            if not are_comparable(values.dtype, sent.dtype):
                continue
            if is_lossy and is_float(values) and values.size > 1:
                if not is_finite(values):
                    check_finite(name, values, sent)
                elif is_finite(sent):
                    lossy.add(name)
                else:
                    continue  # An observer's first values are no difference from anything.
            twins[name] = values
        dtypes = {name: values.dtype for name, values in twins.items()}
        return ReplyLayout(dtypes, frozenset(lossy), self._updates_among(twins))

    def _updates_among(self, twins: Tensors) -> frozenset[str]:
        """A reply that is far nearer to zero than to the model is an update, whatever its role."""
        told = frozenset(name for name in twins if self._roles.get(name) in UPDATE_ROLES)
        floats = {name: v for name, v in twins.items() if is_float(v) and name not in told}
        trained = {name: v for name, v in floats.items() if self._roles.get(name) != "buffer"}
        # Clipping bounds the distance from the model.
        if self._is_private or 2 * length(trained) >= gap(trained, self._sent):
            return told
        return told.union(floats)

    def _pack_lossy(
        self, tensors: Tensors, layout: ReplyLayout, feedback: Feedback, exact: int, rest: int
    ) -> tuple[bytes, float]:
        """Gives the packet and its error. The other two packets take `exact` and `rest` bytes."""
        order, cap, spent = self._order, self._order.max_bytes, exact + rest
        if order.ratio is not None:
            size = sum(min(tensors[name].nbytes, self._sent[name].nbytes) for name in layout.dtypes)
            cap, spent = int(size / order.ratio), exact
        room = None if cap is None else max(cap - spent, 1)
        base = layout.lossy_base(self._sent)
        twins = {name: cast(tensors[name], start.dtype) for name, start in base.items()}
        roles = {name: role for name, role in self._roles.items() if name in base}
        try:
            if self._is_private:
                packet = pack_no_longer(
                    twins, base, max_bytes=room, effort=order.effort, roles=roles
                )
            else:
                packet = feedback.pack(twins, base, roles, room)
        except BudgetTooSmall as error:
            raise _no_room(spent + error.minimum, cap) from None
        update = gap(twins, base)
        return packet, gap(twins, shoestring.unpack(packet, base)) / update if update else 0.0


def _no_room(needed: int, cap: int | None) -> BudgetTooSmall:
    return BudgetTooSmall(
        f"the uplink: its cap is {cap} bytes, but the headers and the arrays that travel exactly "
        f"take {needed}",
        needed,
    )
