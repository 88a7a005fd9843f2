"""A node's copy of the server's model, which follows that model by patches."""

import shoestring
from shoestring import WrongBase
from shoestring.flower._client.storage import Storage, load_tensors, save_tensors
from shoestring.flower._wire.headers import DownlinkHeader
from shoestring.flower._wire.protocol import REPLICA_LOST
from shoestring.flower._wire.tensors import Tensors


def update_replica(storage: Storage, header: DownlinkHeader, packets: list[bytes]) -> Tensors:
    """Applies the packets to the stored replica, stores the result and gives it.

    A packet is a patch, a set of new tensors, or a full copy.

    Raises:
        WrongBase: The packets do not lead from what is stored to the header's fingerprint.
    """
    replica, _ = load_tensors(storage, header.replica_name, header.stream)
    fingerprint = shoestring.fingerprint(replica)
    if fingerprint == header.fingerprint:
        return replica
    for packet in packets:
        info = shoestring.inspect(packet)
        if info.base_fingerprint == fingerprint:
            shoestring.apply(packet, replica)
        elif info.extras.get("adds_to") == fingerprint:
            replica |= shoestring.unpack(packet)
        elif info.base_fingerprint is None and "adds_to" not in info.extras:
            replica = shoestring.unpack(packet)
        else:
            continue  # If a reply was lost, the server also sends patches that this node has had.
        fingerprint = info.result_fingerprint or shoestring.fingerprint(replica)
    if fingerprint != header.fingerprint:
        raise WrongBase(REPLICA_LOST)
    save_tensors(storage, header.replica_name, header.stream, replica)
    return replica
