"""Noticing that error feedback makes the model swing.

What a packet lacks is sent later. But if local training nearly converges, each reply asks anew for
the whole way to the optimum, and what waits for several rounds adds up to several times that way.
A node sees this: the model has moved as it wanted, and it now wants the model moved back. It tells
the server, which damps the error feedback if most nodes do.
"""

import numpy as np

from shoestring.flower._client.storage import LAST_STEP, Storage, load_tensors, save_tensors
from shoestring.flower._wire.tensors import Tensors

_SAMPLES = 4096


def detect_overshoot(storage: Storage, stream: str, sent: Tensors, trained: Tensors) -> bool:
    """Whether this update takes back over half as much as the node's last one asked for.

    Both are measured along the replica's move between them, on a sample that this stores.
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
    with np.errstate(invalid="ignore"):
        update = np.concatenate(ends) - start
    last, _ = load_tensors(storage, LAST_STEP, stream)
    save_tensors(storage, LAST_STEP, stream, {"start": start, "update": update})
    if not last or last["start"].shape != start.shape:
        return False
    with np.errstate(all="ignore"):
        move = start - last["start"]
        return bool(0 < last["update"] @ move < -2 * (update @ move))
