"""A node's copy of the server's model, which follows that model by patches."""

from collections.abc import Callable
from typing import TypeAlias

import shoestring
from shoestring import WrongBase
from shoestring._arrays import Arrays
from shoestring.flower._client.storage import Storage, load_tensors, save_tensors
from shoestring.flower._wire.headers import DownlinkHeader
from shoestring.flower._wire.protocol import ADDS_TO_BASE, BASE_MISSING, REPLICA_LOST
from shoestring.flower._wire.shared_base import name_base, read_base
from shoestring.flower._wire.tensors import Tensors

BaseLoader: TypeAlias = Callable[[], Arrays]


def update_replica(
    storage: Storage, header: DownlinkHeader, packets: list[bytes], load_base: BaseLoader | None
) -> Tensors:
    """Applies the packets to the stored replica and gives it. It stores any but a passing copy.

    A packet is a patch, a set of new tensors, or a full copy.

    Raises:
        WrongBase: The packets do not lead from what the node has to the header's fingerprint.
    """
    replica = {} if header.is_copy else load_tensors(storage, header.replica_name, header.stream)[0]
    fingerprint = shoestring.fingerprint(replica)
    if fingerprint == header.fingerprint:
        return replica
    lost = WrongBase(REPLICA_LOST + BASE_MISSING * bool(header.has_base))
    if header.has_base and packets:
        if load_base is None:
            raise lost
        try:
            replica = shoestring.unpack(packets[0], name_base(read_base(load_base()), header.form))
        except WrongBase:
            raise lost from None
        fingerprint, packets = shoestring.fingerprint(replica), packets[1:]
    for packet in packets:
        info = shoestring.inspect(packet)
        if info.base_fingerprint == fingerprint:
            shoestring.apply(packet, replica)
        elif info.extras in ({"adds_to": fingerprint}, ADDS_TO_BASE):
            replica |= shoestring.unpack(packet)
        elif info.base_fingerprint is None and "adds_to" not in info.extras:
            replica = shoestring.unpack(packet)
        else:
            continue  # If a reply was lost, the server also sends patches that this node has had.
        fingerprint = info.result_fingerprint or shoestring.fingerprint(replica)
    if fingerprint != header.fingerprint:
        raise lost
    if not header.is_copy:
        save_tensors(storage, header.replica_name, header.stream, replica)
    return replica
