"""A node's error feedback: what its replies have left unsent, or have sent in vain."""

import json
import math

import numpy as np

import shoestring
from shoestring import Sender
from shoestring.flower._client.storage import SENDER, Storage, load, save
from shoestring.flower._wire.headers import DownlinkHeader
from shoestring.flower._wire.records import Tensors
from shoestring.flower._wire.tensors import length

_MOST_STEPS = 3  # the length that uncounted replies may add up to, in updates


class Feedback:
    """The node's `Sender`, which is kept in its storage from one message to the next."""

    def __init__(self, storage: Storage, order: DownlinkHeader) -> None:
        self._storage, self._order = storage, order
        self._saved, self._extras = load(storage, SENDER, order.stream)

    @property
    def has_residual(self) -> bool:
        """Whether an earlier reply was lossy."""
        return bool(self._saved)

    def pack(self, twins: Tensors, base: Tensors, roles: dict[str, str], cap: int | None) -> bytes:
        """As `Sender.pack`. With no cap the packet has the whole residual, and nothing is kept."""
        order = self._order
        layouts = {name: f"{values.dtype}{values.shape}" for name, values in twins.items()}
        sender, known = Sender(), {}
        if self._saved:
            sender = Sender.load(self._saved.pop("state"))
            known = json.loads(self._saved["layouts"].tobytes())
            # Running statistics have no residual.
            kept = {
                name: start
                for name, start in base.items()
                if known.get(name) == layouts[name]
                and not (roles.get(name) == "buffer" and start.ndim <= 1)
            }
            if order.counted < self._extras["serial"] < order.serial:
                sender.reclaim(self._saved["packet"])
                twins = twins | _without_repeats(twins, kept, _residual_of(sender, kept))
            elif order.share_kept is not None and order.share_kept < 1:
                owed, lost = _residual_of(sender, kept), 1 - order.share_kept
                twins = twins | {
                    name: (twins[name] - lost * values).astype(values.dtype)
                    for name, values in owed.items()
                    if twins[name].real.min() < 0  # Magnitudes must stay above zero.
                }
            if any(known.get(name, layout) != layout for name, layout in layouts.items()):
                # A Sender holds each name to one shape and dtype, so a new one takes over.
                owed = _residual_of(sender, kept)
                twins = twins | {name: twins[name] + owed[name] for name in owed}
                sender, known = Sender(), {}

        sender._set_budget(cap, order.effort, roles)
        packet = sender.pack(twins, base)
        if cap is None:
            self._storage.pop(SENDER, None)
            return packet
        blobs = {
            "state": sender.save(),
            "packet": packet,
            "layouts": json.dumps(known | layouts).encode(),
        }
        del sender
        state = {name: np.frombuffer(blob, np.uint8) for name, blob in blobs.items()}
        save(self._storage, SENDER, order.stream, state, serial=order.serial)
        return packet


def _residual_of(sender: Sender, base: Tensors) -> Tensors:
    """An exact packet of no update holds just the residual."""
    if not base:
        return {}
    twin = Sender.load(sender.save())
    twin._set_budget(None, "fast", {})
    packet = twin.pack({name: start.copy() for name, start in base.items()}, base)
    return {name: values - base[name] for name, values in shoestring.unpack(packet, base).items()}


def _without_repeats(twins: Tensors, base: Tensors, owed: Tensors) -> Tensors:
    """Takes out of the update the part that `owed` holds already.

    A node whose reply did not count starts from much the same model again, and takes much the same
    step. The sum of all its tries would overshoot many times.
    """
    update = {name: twins[name] - start for name, start in base.items()}
    if not (step := length(update)):
        return {}
    debt, both = length(owed), length({name: owed[name] + update[name] for name in base})
    along = (both**2 - debt**2 - step**2) / (2 * step**2)  # the debt along the update, in updates
    new = 1 - min(max(along, 0), 1)
    total = math.sqrt(max(debt**2 + (2 * along + new) * new * step**2, 0))
    # Steps that have nothing in common would still grow without end, so the sum is held in length.
    shrink = min(max(debt, _MOST_STEPS * step) / total, 1) if total else 1
    return {
        name: start + shrink * new * update[name] - (1 - shrink) * owed[name]
        for name, start in base.items()
    }
