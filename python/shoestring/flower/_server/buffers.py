"""Running statistics and quantization observers, which are estimated and not trained."""

import numpy as np

import shoestring
from shoestring import NonFinite
from shoestring.flower._wire.records import Tensors, Values
from shoestring.flower._wire.tensors import is_finite, is_float, wide

_VARIANCES = ("running_var", "moving_variance")
_EXTREMES = ("min_val", "max_val")  # of torch's observers


def statistics_in(model: Tensors) -> set[str]:
    """Gives the tensors that their names or their places in a list show as such.

    They get no error feedback, which would stop a trained tensor, so a doubtful one is left out.
    """
    # The roles that the core gives by default show in any packet.
    entries = shoestring.inspect(shoestring.pack(model, model), model).entries
    found = {str(e.name) for e in entries if e.role == "buffer" and not str(e.name).isdecimal()}
    found |= {name for pair in _listed_batch_norms(model) for name in pair}
    for name, values in model.items():
        scale = name.removesuffix("zero_point") + "scale"
        if name.endswith("zero_point") and scale in model and not is_float(values):
            found |= {name, scale}  # A learned scale has a float beside it.
        elif name.endswith(_EXTREMES):
            found.add(name)
    return found | _listed_observers(model)


def variances_in(model: Tensors) -> set[str]:
    """Gives the names of the running variances."""
    named = {name for name in model if name.endswith(_VARIANCES)}
    return named | {variance for _, variance in _listed_batch_norms(model)}


def is_unset(values: Values) -> bool:
    """Whether this is how an observer starts: empty, or infinite throughout."""
    return is_float(values) and bool(np.isinf(values.flat[:1]).all() and np.isinf(values).all())


def check_finite(name: str, values: Values, sent: Values | None) -> None:
    """Raises `NonFinite` if training has brought a NaN or an infinity into the tensor `sent`."""
    if is_finite(values):
        return
    if np.isnan(values).any():
        is_expected = sent is not None and bool(np.isnan(sent).any())
    else:
        is_expected = (
            sent is None or name.endswith(_EXTREMES) or not (sent.size and is_finite(sent))
        )
    if not is_expected:
        raise NonFinite(f"tensor {name!r} holds a NaN or an infinity")


def without_negatives(variance: Values, earlier: Values) -> Values | None:
    """Gives the earlier value for each negative one, or None if there is nothing to replace."""
    if variance.shape != earlier.shape or variance.dtype.kind != "f" or not (variance < 0).any():
        return None
    return np.where(variance < 0, np.maximum(earlier.astype(variance.dtype), 0), variance)


def _listed_batch_norms(model: Tensors) -> list[tuple[str, str]]:
    """A list shows a BatchNorm as two like vectors and a counter, but so may a LayerNorm."""
    names, tensors, found = list(model), list(model.values()), []
    for place in range(2, len(names)):
        mean, variance, counter = tensors[place - 2 : place + 1]
        is_counted = names[place].isdecimal() and counter.shape == () and _is_counter(counter)
        if not is_counted or not _are_like_vectors([mean, variance]):
            continue
        is_affine = place >= 4 and _are_like_vectors(tensors[place - 4 : place])
        if (variance >= 0).all() and variance.any() and (is_affine or not (mean > 0).all()):
            found.append((names[place - 2], names[place - 1]))
    return found


def _listed_observers(model: Tensors) -> set[str]:
    """torch lists a scale and a zero point, if there are any, then an epsilon and two extremes."""
    names, tensors, found = list(model), list(model.values()), set()
    for end in range(3, len(names) + 1):
        epsilon, least, most = tensors[end - 3 : end]
        if epsilon.shape == (1,) and is_unset(least) and is_unset(most):
            has_scale = end >= 5 and tensors[end - 4].dtype == np.int32
            found.update(names[end - (5 if has_scale else 2) : end])
    return found


def _is_counter(counter: Values) -> bool:
    """A run may go on from a result of Flower's, whose mean of counters is float64."""
    return counter.dtype == np.int64 or (counter.dtype == np.float64 and bool(counter >= 1))


def _are_like_vectors(tensors: list[Values]) -> bool:
    shapes = {values.shape for values in tensors}
    return len(shapes) == 1 and all(v.ndim == 1 and wide(v.dtype).kind == "f" for v in tensors)
