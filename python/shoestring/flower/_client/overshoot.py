"""Damping error feedback where it makes the model swing.

What a packet lacks is sent later. But if local training nearly converges, each reply asks anew for
the whole way to the optimum, and what waits for several rounds adds up to several times that way.
The nodes see this: the model has moved as they wanted, and they now want it moved back. The server
then has a part of all that is waiting forgotten in each round, until they no longer say so.
"""

from collections.abc import Sequence

import numpy as np

from shoestring.flower._client.storage import LAST_STEP, Storage, load, save
from shoestring.flower._wire.records import Tensors

_SAMPLES = 4096
_QUORUM = 0.75  # of the nodes, since a node whose data are unusual may want any move undone
_BACK_OFF, _RECOVERY = 0.85, 0.02


def has_overshot(storage: Storage, stream: str, sent: Tensors, trained: Tensors) -> bool:
    """Says whether this update takes back over half as much as the last asked for.

    Both are measured along the replica's move between them, on a sample that the node keeps.
    """
    if not trained:
        return False
    total = sum(values.size for values in trained.values())
    starts, ends = [], []
    for name, values in trained.items():
        count = min(values.size, values.size * _SAMPLES // total + 1)
        places = np.random.default_rng(0).choice(values.size, count, replace=False)
        starts.append(sent[name].flat[places].real.astype(np.float64))
        ends.append(values.flat[places].real.astype(np.float64))
    start = np.concatenate(starts)
    update = np.concatenate(ends) - start
    last, _ = load(storage, LAST_STEP, stream)
    save(storage, LAST_STEP, stream, {"start": start, "update": update})
    if not last or last["start"].shape != start.shape:
        return False
    with np.errstate(all="ignore"):
        move = start - last["start"]
        return bool(0 < last["update"] @ move < -2 * (update @ move))


def next_share_kept(share: float, overshot: Sequence[bool]) -> float:
    """Gives the share of what is waiting that the next round keeps, given each node's word."""
    if not overshot:
        return share
    if sum(overshot) > _QUORUM * len(overshot):
        return round(share * _BACK_OFF, 4)
    return min(round(share + _RECOVERY, 4), 1.0)
