"""One model on its way to the nodes of one route, in one round."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from shoestring.flower._server.state import Route, ServerState
from shoestring.flower._server.uplink_base import UplinkBase
from shoestring.flower._wire.headers import DownlinkHeader, encode_order
from shoestring.flower._wire.masks import encode_dtypes, encode_labels, encode_names
from shoestring.flower._wire.model_arrays import ModelArrays
from shoestring.flower._wire.whole_items import pack_whole


class Instruction(NamedTuple):
    """What a strategy has for one node.

    Attributes:
        model: The model to send. Nodes with equal models must share this object.
        is_private: Whether the strategy is differentially private.
        roles: The roles that are known from the strategy. The user's own override them.
    """

    model: ModelArrays
    is_private: bool = False
    roles: Mapping[str, str] = {}


class Broadcast:
    """Publishes the model, and holds what the payloads to its nodes have in common.

    Attributes:
        stream: The stream in which it was published.
        header: The header, without the fields that depend on the node.
        uplink_base: The base of the replies, or None if the model is only to be evaluated.
    """

    def __init__(
        self, state: ServerState, instruction: Instruction, route: Route, is_training: bool
    ) -> None:
        model, tensors = instruction.model, instruction.model.tensors
        roles = {**instruction.roles, **state.roles_for(model)}
        roles = {name: role for name, role in roles.items() if name in tensors}
        narrowed = state.narrow_tensors(tensors)
        self.stream = stream = state.publish(model.form, narrowed, roles, route, is_training)

        replica, fractions = stream.replica, stream.find_overflowing_fractions(narrowed)
        whole = {name: item for name, item in model.items.items() if name not in tensors}
        self._whole_packet = pack_whole(whole)
        self._packets: dict[str | None, tuple[list[int], bytes]] = {}
        self.header = DownlinkHeader(
            serial=state.serial,
            sizes=[],
            form=model.form,
            picks=encode_order(model, list(replica), list(whole)),
            dtypes=encode_dtypes({name: v.dtype for name, v in narrowed.items()}, replica),
            stream=stream.id,
            fingerprint=stream.fingerprint,
            fractions=encode_names(fractions, replica),
        )
        self.uplink_base: UplinkBase | None = None
        if not is_training:
            return

        roles = {**dict.fromkeys(stream.statistics, "buffer"), **roles}
        self.header = replace(
            self.header,
            effort=state.effort,
            roles=encode_labels(roles, replica),
            share_kept=state.share_kept if state.has_budget else None,
        )
        statistics = {n for n, v in tensors.items() if roles.get(n) == "buffer" and v.ndim <= 1}
        # Clipping bounds the whole distance from the model, so under it every tensor has its lag.
        without_lag = set() if instruction.is_private else statistics | stream.magnitudes
        self.uplink_base = stream.make_uplink_base(
            tensors, fractions, without_lag, state.share_kept
        )

    def packets_for(self, held: str | None) -> tuple[list[int], bytes]:
        """Gives the sizes and the bytes of the packets for a replica with the fingerprint `held`.

        Nodes that hold the same replica get the very same bytes, so the server keeps one copy.
        """
        if held not in self._packets:
            packets = [*self.stream.catch_up(held), self._whole_packet]
            self._packets[held] = list(map(len, packets)), b"".join(filter(None, packets))
        return self._packets[held]
