"""Reading replies as if the nodes had trained the strategy's own model.

A node trains the replica, which lags behind that model. A strategy is given the model plus the
node's update, so that it clips and averages true updates, and the lag is never lost.
"""

import functools
from collections.abc import Collection

import numpy as np

from shoestring.flower._wire.headers import UplinkHeader
from shoestring.flower._wire.records import Tensors, Values
from shoestring.flower._wire.reply_layout import ReplyLayout
from shoestring.flower._wire.tensors import cast, is_finite, is_float, is_fraction, wide


class UplinkBase:
    """A `model` as the strategy has it, and as it was `sent` to the nodes.

    Args:
        statistics: The tensors that nodes estimate afresh, and that so have no lag to carry.
        share_kept: Of the lag of the others. It is 1 unless the nodes have seen the model swing.
    """

    def __init__(
        self, model: Tensors, sent: Tensors, statistics: Collection[str], share_kept: float
    ) -> None:
        self.model, self.sent = model, sent
        self._statistics, self._share_kept = statistics, share_kept
        self._layouts: dict[tuple[object, ...], ReplyLayout] = {}
        self._latest_base: tuple[ReplyLayout, Tensors] | None = None

    def layout(self, note: UplinkHeader) -> ReplyLayout:
        """Gives one and the same object for replies that are laid out alike."""
        key = note.twins, note.lossy, note.updates, *note.dtypes.items()
        if key not in self._layouts:
            self._layouts.setdefault(key, ReplyLayout.read(note, self.sent))
        return self._layouts[key]

    def lossy_base(self, layout: ReplyLayout) -> Tensors:
        """As `ReplyLayout.lossy_base`, which may take a cast of the whole model."""
        if (latest := self._latest_base) is None or latest[0] is not layout:
            latest = self._latest_base = layout, layout.lossy_base(self.sent)
        return latest[1]

    def copy_base(self) -> None:
        """Makes what was sent outlive the replica that it is a view of."""
        self.sent = {name: values.copy() for name, values in self.sent.items()}
        self._latest_base = None

    def settle(self, decoded: Tensors, layout: ReplyLayout) -> Tensors:
        """Adds the lag, and gives each tensor the node's dtype. It empties `decoded`."""
        settled = {}
        for name in list(decoded):
            values = decoded.pop(name)
            values = values.astype(wide(values.dtype), copy=False)
            if name in self._lagging and name not in layout.updates and is_float(values):
                start = cast(self.sent[name], values.dtype)
                if name in layout.lossy or not _is_mask(values, start):
                    model = self.model[name]
                    if self._share_kept < 1:
                        model = _towards(start, model, self._share_kept)
                    values = _with_lag(values, model, start)
            settled[name] = cast(values, wide(layout.dtypes[name]))
        return settled

    @functools.cached_property
    def _lagging(self) -> set[str]:
        return {
            name
            for name, values in self.model.items()
            if name not in self._statistics
            and is_float(values)
            and not np.array_equal(values, sent := self.sent[name])
            and not np.array_equal(values, sent, equal_nan=True)
        }


def _is_mask(values: Values, start: Values) -> bool:
    """New values that are all whole numbers are choices, and no step from what was sent."""
    are_whole = all((part == part.round()).all() for part in (values.flat[:64], values))
    return are_whole and not np.array_equal(values, start)


def _towards(start: Values, end: Values, share: float) -> Values:
    with np.errstate(invalid="ignore", over="ignore"):
        return np.where(np.isfinite(end - start), start + share * (end - start), end)


def _with_lag(values: Values, model: Values, start: Values) -> Values:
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
