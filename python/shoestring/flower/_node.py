"""A node's side of one message: catch up with the server, and pack the reply."""

import zlib
from collections.abc import Mapping
from logging import WARNING
from typing import Any

import numpy as np
from flwr.common import Array, log

import shoestring
from shoestring import BudgetTooSmall, CorruptPacket, Sender, WrongBase
from shoestring.flower._cargo import Cargo, pack_exactly, unpack_exactly
from shoestring.flower._parcel import LOST_THE_MODEL, OWN, Answer, Order, Parcel, picks_of
from shoestring.flower._records import Tensors
from shoestring.flower._storage import Storage
from shoestring.flower._twins import gap, is_float, is_same_list, twins_in, uplink_base

_NO_TWINS = (
    "shoestring: this reply travels exactly, whatever the ratio, as its arrays do not have the "
    "names and shapes of the server's model"
)


class Visit:
    """Takes the server's parcel, and gives its `model`.

    The replica and the sender are stored apart, and either is of use without the other.
    """

    def __init__(self, parcel: Parcel, storage: Storage) -> None:
        self._storage = storage
        self._order = order = Order.read(parcel.note)
        *packets, exact = order.split(parcel.data)
        self._replica = self._catch_up(packets)
        self.model = order.cargo(self._replica, unpack_exactly(exact)).arrays()

    def answer(self, arrays: Mapping[str, Array]) -> Parcel:
        """Packs a trained model, with what earlier replies have left unsent."""
        order, cargo = self._order, Cargo.read(arrays)
        roles = {name: role for role, names in order.roles.items() for name in names}
        is_lossy = order.ratio is not None or order.max_bytes is not None
        base = uplink_base(self._replica, roles, is_lossy)
        has_twins = cargo.form != "list" or is_same_list(cargo.tensors, base)
        twins = twins_in(cargo.tensors, base) if has_twins else {}
        others = {name: item for name, item in cargo.items.items() if name not in twins}
        exact = pack_exactly(others)

        packet, error = b"", 0.0
        if twins:
            packet = self._send(twins, base, roles, self._cap(twins, len(exact)))
            error = _error_of(packet, twins, base)
        elif order.max_bytes is not None and len(exact) > order.max_bytes:
            raise _no_room(len(exact), order.max_bytes)
        elif order.ratio is not None and any(map(is_float, cargo.tensors.values())):
            log(WARNING, _NO_TWINS)
        note = Answer(
            serial=order.serial,
            sizes=[len(packet), len(exact)],
            form=cargo.form,
            picks=picks_of(cargo, list(twins), list(others)),
            error=error,
        )
        return Parcel(note.write(), packet + exact)

    def _catch_up(self, packets: list[bytes]) -> Tensors:
        # A node may train a model of its own and evaluate the common one, in turn.
        name = "own-replica" if self._order.stream.startswith(OWN) else "replica"
        replica, _ = self._load(name, self._order.stream)
        held = shoestring.fingerprint(replica)
        if held == self._order.fingerprint:
            return replica
        # If a reply was lost, the server also sends patches that this node has had.
        for packet in packets:
            info = shoestring.inspect(packet)
            if info.base_fingerprint is None:
                replica = {
                    **(replica if "adds" in info.extras else {}),
                    **shoestring.unpack(packet),
                }
            elif info.base_fingerprint == held:
                shoestring.apply(packet, replica)
            else:
                continue
            held = shoestring.fingerprint(replica)
        if held != self._order.fingerprint:
            raise WrongBase(LOST_THE_MODEL)
        self._save(name, self._order.stream, replica)
        return replica

    def _cap(self, twins: Tensors, spent: int) -> int | None:
        ratio, max_bytes = self._order.ratio, self._order.max_bytes
        if ratio is not None and any(map(is_float, twins.values())):
            return int(sum(self._replica[name].nbytes for name in twins) / ratio)
        if max_bytes is not None and spent >= max_bytes:
            raise _no_room(spent, max_bytes)
        return None if max_bytes is None else max_bytes - spent

    def _send(self, twins: Tensors, base: Tensors, roles: dict[str, str], cap: int | None) -> bytes:
        order = self._order
        layout = repr([(name, values.dtype.name, values.shape) for name, values in base.items()])
        owner = f"{order.stream}/{zlib.crc32(layout.encode())}"
        saved, extras = self._load("sender", owner)
        sender = Sender.load(saved.pop("state")) if saved else Sender()
        is_owed = bool(saved) and order.counted != extras["serial"] < order.serial
        # Each try takes much the same step again, so a pile of them would overshoot many times.
        if is_repeat := is_owed and not extras.get("is_repeat"):
            sender.reclaim(saved["packet"])

        sender._set_budget(cap, order.effort, roles)
        try:
            packet = sender.pack(twins, base)
        except BudgetTooSmall as error:
            raise BudgetTooSmall(f"the uplink: {error}", error.minimum) from None
        blobs = {"state": sender.save(), "packet": packet}
        del sender
        state = {name: np.frombuffer(blob, np.uint8) for name, blob in blobs.items()}
        self._save("sender", owner, state, serial=order.serial, is_repeat=int(is_repeat))
        return packet

    def _load(self, name: str, owner: str) -> tuple[Tensors, dict[str, Any]]:
        if (data := self._storage.get(name)) is not None:
            try:
                extras = shoestring.inspect(data).extras
                if extras.get("owner") == owner:
                    return shoestring.unpack(data, max_decoded_bytes=2**63), extras
            except CorruptPacket as error:
                log(WARNING, "shoestring: starting without this node's saved %s: %s", name, error)
        return {}, {}

    def _save(self, name: str, owner: str, tensors: Tensors, **extras: int) -> None:
        self._storage[name] = shoestring.pack(
            tensors, policy="raw", extras={"owner": owner, **extras}
        )


def _error_of(packet: bytes, twins: Tensors, base: Tensors) -> float:
    update = gap(twins, base)
    zeros = {name: np.broadcast_to(0.0, values.shape) for name, values in twins.items()}
    if gap(twins, zeros) < update / 4:
        log(
            WARNING,
            "shoestring: this reply is far nearer to zero than to the model that was sent. If it "
            'is an update and not a model, give Compressed roles="gradient".',
        )
    return gap(twins, shoestring.unpack(packet, base)) / update if update else 0.0


def _no_room(exact: int, max_bytes: int) -> BudgetTooSmall:
    return BudgetTooSmall(
        f"arrays with no twin in the server's model travel exactly, and take {exact} bytes of "
        f"an uplink of {max_bytes}",
        exact,
    )
