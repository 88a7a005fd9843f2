"""Reading replies as if the nodes had trained the strategy's own model.

A node trains the replica, which lags behind that model. A strategy is given the model plus the
node's update, so that it clips and averages true updates, and the lag is never lost.
"""

from collections.abc import Collection, Mapping

import numpy as np

from shoestring.flower._records import Tensors, Values
from shoestring.flower._twins import UPDATE_ROLES, is_float, uplink_base, wide


class Offer:
    """A model as the strategy has it, and the `base` that replies to it are packed against."""

    def __init__(
        self, model: Tensors, replica: Tensors, roles: Mapping[str, str], is_lossy: bool
    ) -> None:
        self.base = uplink_base(replica, roles, is_lossy)
        # Running statistics are estimated afresh, and so have no lag to carry.
        self._model = {
            name: values
            for name, values in model.items()
            if is_float(replica[name]) and roles.get(name) not in (*UPDATE_ROLES, "buffer")
        }

    def copy_base(self) -> None:
        """Makes the base outlive the replica that it is a view of."""
        self.base = {name: values.copy() for name, values in self.base.items()}

    def settle(self, decoded: Tensors, scale: float, unscaled: Collection[str] = ()) -> Tensors:
        """Scales the update and adds the lag. It may write to `decoded`."""
        settled = {}
        for name, narrow in decoded.items():
            values, base = narrow.astype(wide(narrow.dtype), copy=False), self.base[name]
            with np.errstate(invalid="ignore", over="ignore"):
                if scale != 1 and name not in unscaled:
                    values = blend([(values, scale), (base, 1 - scale)])
                if name in self._model:
                    _add_lag(values, self._model[name], base)
            settled[name] = values
        return settled


def blend(terms: list[tuple[Values, float]]) -> Values:
    """Gives a weighted sum in the first term's dtype. Shares add up to 1."""
    dtype = terms[0][0].dtype
    real = np.promote_types(dtype, np.float32) if dtype.kind in "fc" else np.dtype(np.float64)
    total = np.zeros(terms[0][0].shape, real)
    for values, share in terms:
        total += values.astype(real) * share
    return np.asarray(total if dtype.kind in "fc" else np.rint(total)).astype(dtype, copy=False)


def _add_lag(values: Values, model: Values, replica: Values) -> None:
    lag = np.asarray(model - replica.astype(values.dtype, copy=False))
    # What is not finite has travelled exactly.
    if not np.nan_to_num(lag, copy=False, posinf=0, neginf=0).any():
        return
    keeps_sign = values.dtype.kind == "f" and values.min() >= 0 and model.min() >= 0
    values += lag
    if keeps_sign:
        np.maximum(values, 0, out=values)
