"""Reading replies as if the nodes had trained the strategy's own model.

A node trains the replica, which differs from that model by what patches have not yet carried: the
*lag*. A strategy is given its model plus the node's update, so that it clips and averages true
updates, and the lag is never lost.
"""

import functools
from collections.abc import Collection

import numpy as np

from shoestring.flower._wire.headers import UplinkHeader
from shoestring.flower._wire.reply_layout import ReplyLayout
from shoestring.flower._wire.tensors import (
    Tensors,
    Values,
    are_whole_numbers,
    cast,
    compute_dtype,
    is_finite,
    is_float,
    is_fraction,
)


class UplinkBase:
    """The base of one round's replies, and its lag behind the strategy's model.

    Args:
        model: The model as the strategy has it.
        sent: The model as the nodes were given it.
        without_lag: The tensors that nodes estimate afresh, and that so have no lag to carry.
        share_kept: The share of the others' lag to carry. It is 1 unless the model has overshot.
    """

    def __init__(
        self, model: Tensors, sent: Tensors, without_lag: Collection[str], share_kept: float
    ) -> None:
        self.model, self.sent = model, sent
        self._without_lag, self._share_kept = without_lag, share_kept
        self._layouts: dict[tuple[object, ...], ReplyLayout] = {}
        self._latest_base: tuple[ReplyLayout, Tensors] | None = None

    def read_layout(self, header: UplinkHeader) -> ReplyLayout:
        """Gives a reply's layout. Replies that are laid out alike get one and the same object."""
        key = (
            header.twins,
            header.lossy,
            header.updates,
            *header.dtypes.items(),
            None,
            *header.crops.items(),
        )
        if key not in self._layouts:  # If two threads get here, the first layout stays.
            self._layouts.setdefault(key, ReplyLayout.from_header(header, self.sent))
        return self._layouts[key]

    def lossy_base(self, layout: ReplyLayout) -> Tensors:
        """Gives the base of a lossy packet. It may be a cast of the model, so the last is kept."""
        if (latest := self._latest_base) is None or latest[0] is not layout:
            latest = self._latest_base = layout, layout.lossy_base(self.sent)
        return latest[1]

    def copy_replica(self) -> None:
        """Copies what was sent, which is a view of a replica that is about to change."""
        self.sent = {name: values.copy() for name, values in self.sent.items()}
        self._latest_base = None

    def rebase(self, decoded: Tensors, layout: ReplyLayout) -> Tensors:
        """Moves decoded tensors from the replica onto the strategy's model, in the node's dtypes.

        It empties `decoded` as it goes, so that no second model is held.
        """
        rebased = {}
        for name in list(decoded):
            values = decoded.pop(name)
            values = values.astype(compute_dtype(values.dtype), copy=False)
            if name in self._lagging and name not in layout.updates and is_float(values):
                start = cast(layout.crop(name, self.sent[name]), values.dtype)
                if name in layout.lossy or not _is_mask(values, start):
                    model = layout.crop(name, self.model[name])
                    if self._share_kept < 1:
                        model = _interpolate(start, model, self._share_kept)
                    values = _add_lag(values, model, start)
            rebased[name] = cast(values, compute_dtype(layout.dtypes[name]))
        return rebased

    @functools.cached_property
    def _lagging(self) -> set[str]:
        return {
            name
            for name, values in self.model.items()
            if name not in self._without_lag
            and is_float(values)
            and not np.array_equal(values, sent := self.sent[name])
            and not np.array_equal(values, sent, equal_nan=True)
        }


def _is_mask(values: Values, start: Values) -> bool:
    """Whether the node has set new whole numbers, as in a pruning mask. Those take no lag."""
    return are_whole_numbers(values) and not np.array_equal(values, start)


def _interpolate(start: Values, end: Values, share: float) -> Values:
    with np.errstate(invalid="ignore", over="ignore"):
        return np.where(np.isfinite(end - start), start + share * (end - start), end)


def _add_lag(values: Values, model: Values, start: Values) -> Values:
    """Gives `values - start + model`, within the range that magnitudes and fractions must keep."""
    with np.errstate(invalid="ignore", over="ignore"):
        # In this order, a value that the node has left alone is exactly the model's.
        moved = np.asarray(values - start)
        moved += model
        if not is_finite(moved):  # What is not finite has travelled exactly.
            moved = np.where(np.isfinite(moved), moved, values)
        if values.dtype.kind == "f" and values.min() >= 0 and model.min() >= 0:
            # A magnitude, such as a second moment, may lag by a factor. It must not reach zero.
            scaled = np.divide(values, start, out=np.zeros_like(values), where=start > 0) * model
            np.copyto(moved, scaled, where=moved < scaled / 2, casting="unsafe")
            ceiling = 1 if is_fraction(values) and is_fraction(model) else None
            np.clip(moved, 0, ceiling, out=moved)
    return moved
