"""A node's reply under secure aggregation: words that only mean something in the sum."""

from collections.abc import Collection

import numpy as np
import numpy.typing as npt

from shoestring import Error
from shoestring.flower._client.storage import SENDER, Storage, load_tensors, save_tensors
from shoestring.flower._wire.headers import DownlinkHeader
from shoestring.flower._wire.tensors import Tensors, Values, cast
from shoestring.summable import make_summand

# A node's residual here is what it does not share with the others. All of it in its weights pulls
# the nodes apart, and half trained best.
SUMMED_LEAD = 0.5
# A residual that gives no lead is asked for again in each round, and would pile up.
_KEPT_WITHOUT_LEAD = 0.5


def load_unsent(storage: Storage, header: DownlinkHeader) -> Tensors:
    """Gives what the node's earlier words have left unsent."""
    return load_tensors(storage, SENDER, header.stream)[0]


def find_update(trained: Tensors, given: Tensors, updates: set[str]) -> Tensors:
    """Gives each tensor's change as float32. `updates` names those that are one already."""
    for name, start in given.items():
        if name not in trained or trained[name].shape != start.shape:
            raise Error(f"a summable reply needs the array {name!r}, with the shape {start.shape}")
    if extra := trained.keys() - given.keys():
        raise Error(f"a summable reply cannot hold the array {min(extra)!r}, which the model lacks")
    return {
        name: np.asarray(trained[name], np.float32)
        if name in updates
        else _subtract(trained[name], start)
        for name, start in given.items()
    }


def make_words(
    storage: Storage,
    header: DownlinkHeader,
    plan: bytes,
    update: Tensors,
    weight: float,
    *,
    led: Collection[str],
    keeps_residual: bool,
) -> npt.NDArray[np.uint32]:
    """Gives the words for the update plus the residual, and stores what they lack."""
    for name, unsent in load_unsent(storage, header).items():
        if name in update and update[name].shape == unsent.shape:
            kept = (header.share_kept or 1) * (1 if name in led else _KEPT_WITHOUT_LEAD)
            update[name] = np.asarray(update[name] + np.float32(kept) * unsent)
    summand = make_summand(plan, update, weight)
    if keeps_residual:
        save_tensors(storage, SENDER, header.stream, summand.unsent)
    return summand.words


def _subtract(values: Values, start: Values) -> Values:
    """A value that has stayed infinite, as in an attention mask, has not changed."""
    dtype = np.dtype(np.float32 if values.dtype == start.dtype == np.float32 else np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        change = np.where(values == start, 0, cast(values, dtype) - cast(start, dtype))
        return change.astype(np.float32, copy=False)
