"""A node's error feedback: what its replies have left unsent, or have sent in vain."""

import json
import math

import numpy as np

import shoestring
from shoestring import Sender
from shoestring._numerics import distance
from shoestring.flower._client.lossy_packet import LossyPacket, is_statistic, relative_error
from shoestring.flower._client.storage import SENDER, Storage, load_tensors, save_tensors
from shoestring.flower._wire.headers import DownlinkHeader
from shoestring.flower._wire.tensors import Tensors, cast, zeros_like

_MAX_STEPS = 3  # replies that went unused may add up to this many times the norm of an update


class StoredSender:
    """The node's `Sender`, which is kept in its storage from one message to the next.

    Stored beside it are its last packet, in case the server did not use that, and the dtype and
    shape of each tensor that it has packed, and the names of those that may take a lead.
    """

    def __init__(self, storage: Storage, header: DownlinkHeader) -> None:
        self._storage, self._header = storage, header
        self._saved, self._extras = load_tensors(storage, SENDER, header.stream)

    @property
    def has_residual(self) -> bool:
        """Whether an earlier reply was lossy."""
        return bool(self._saved)

    def read_lead(self) -> Tensors:
        """Gives the residuals to train from. There are none after a reply that went unused."""
        if not self._saved or self._was_unused:
            return {}
        residuals = Sender.load(self._saved["state"])._residuals()
        names = json.loads(self._saved["leading"].tobytes())
        return {name: residuals[name] for name in names if name in residuals}

    def pack(
        self,
        tensors: Tensors,
        base: Tensors,
        roles: dict[str, str],
        cap: int | None,
        leading: list[str],
    ) -> LossyPacket:
        """Packs the update plus the residual, and stores what the packet lacks.

        With no cap the packet carries the whole residual, and nothing is stored.
        """
        layouts = {name: f"{values.dtype}{values.shape}" for name, values in tensors.items()}
        sender, known, adjusted = Sender(), {}, tensors
        if self._saved:
            sender = Sender.load(self._saved.pop("state"))
            known = json.loads(self._saved["layouts"].tobytes())
            carried = {
                name: start
                for name, start in base.items()
                if known.get(name) == layouts[name] and not is_statistic(name, start, roles)
            }
            if offset := self._offset_residual(sender, tensors, carried):
                adjusted = tensors | offset
            if any(known.get(name, layout) != layout for name, layout in layouts.items()):
                # A Sender holds each name to one shape and dtype, so a new one takes over.
                residual = _read_residual(sender, carried)
                adjusted = adjusted | {name: adjusted[name] + residual[name] for name in residual}
                sender, known = Sender(), {}

        sender._set_budget(cap, self._header.effort, roles)
        packet = sender.pack(adjusted, base)
        error = sender.error if sender.error < math.inf else 0.0  # The node has not trained.
        if adjusted is not tensors:  # The error to report is that against the node's own model.
            error = relative_error(tensors, shoestring.unpack(packet, base), base, roles)
        if cap is None:
            self._storage.pop(SENDER, None)
            return LossyPacket(packet, error)
        blobs = {
            "state": sender.save(),
            "packet": packet,
            "layouts": json.dumps(known | layouts).encode(),
            "leading": json.dumps(leading).encode(),
        }
        del sender  # Its residual is as large as the model, and storing makes another copy.
        state = {name: np.frombuffer(blob, np.uint8) for name, blob in blobs.items()}
        save_tensors(self._storage, SENDER, self._header.stream, state, serial=self._header.serial)
        return LossyPacket(packet, error)

    @property
    def _was_unused(self) -> bool:
        return bool(self._header.counted < self._extras["serial"] < self._header.serial)

    def _offset_residual(self, sender: Sender, tensors: Tensors, base: Tensors) -> Tensors:
        """Gives the tensors that must change so as to cancel a part of the sender's residual.

        That is so after a reply that went unused, which this takes back into the residual, and
        while the server damps an overshoot. `base` has the tensors that carry a residual.
        """
        header = self._header
        if self._was_unused:
            sender.reclaim(self._saved["packet"])
            return _drop_repeated_step(tensors, base, _read_residual(sender, base))
        if header.share_kept is None or header.share_kept == 1:
            return {}
        return {
            name: (tensors[name] - (1 - header.share_kept) * residual).astype(residual.dtype)
            for name, residual in _read_residual(sender, base).items()
            if tensors[name].real.min() < 0  # Magnitudes must stay above zero.
        }


def _read_residual(sender: Sender, base: Tensors) -> Tensors:
    """Gives the sender's residual for each tensor of the base, in that tensor's dtype."""
    residuals = sender._residuals()
    return {
        name: cast(residuals[name], start.dtype)
        if name in residuals
        else zeros_like(start, start.dtype)
        for name, start in base.items()
    }


def _drop_repeated_step(tensors: Tensors, base: Tensors, residual: Tensors) -> Tensors:
    """Takes out of the update the part that the residual holds already.

    A node whose reply went unused starts from much the same model again, and takes much the same
    step. The sum of all its tries would overshoot many times.
    """
    update = {name: tensors[name] - start for name, start in base.items()}
    if not (update_norm := distance(update)):
        return {}
    residual_norm = distance(residual)
    sum_norm = distance({name: residual[name] + update[name] for name in base})
    # The residual's projection on the update, as a multiple of the update.
    overlap = (sum_norm**2 - residual_norm**2 - update_norm**2) / (2 * update_norm**2)
    new_share = 1 - min(max(overlap, 0), 1)
    # Steps that have nothing in common would still grow without end, so their sum's norm is capped.
    norm = math.sqrt(
        max(residual_norm**2 + (2 * overlap + new_share) * new_share * update_norm**2, 0)
    )
    shrink = min(max(residual_norm, _MAX_STEPS * update_norm) / norm, 1) if norm else 1
    return {
        name: start + shrink * new_share * update[name] - (1 - shrink) * residual[name]
        for name, start in base.items()
    }
