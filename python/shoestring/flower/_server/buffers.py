"""Running statistics and quantization observers, which are estimated and not trained."""

import numpy as np

from shoestring._numerics import default_roles
from shoestring.flower._wire.tensors import (
    OBSERVER_EXTREMES,
    Tensors,
    Values,
    compute_dtype,
    is_float,
)

_VARIANCES = ("running_var", "moving_variance")


def find_statistics(model: Tensors) -> set[str]:
    """Gives the running statistics and observers, going by names or by positions in a list.

    They get no error feedback. A trained tensor needs that, so a doubtful one is left out.
    """
    roles = default_roles(model)
    found = {name for name in model if roles[name] == "buffer" and not name.isdecimal()}
    found |= {name for pair in _find_batch_norms_in_list(model) for name in pair}
    for name, values in model.items():
        scale = name.removesuffix("zero_point") + "scale"
        if name.endswith("zero_point") and scale in model and not is_float(values):
            found |= {name, scale}  # A learned scale has a float beside it.
        elif name.endswith(OBSERVER_EXTREMES):
            found.add(name)
    return found | _find_observers_in_list(model)


def find_variances(model: Tensors) -> set[str]:
    """Gives the names of the running variances."""
    named = {name for name in model if name.endswith(_VARIANCES)}
    return named | {variance for _, variance in _find_batch_norms_in_list(model)}


def is_unset(values: Values) -> bool:
    """Whether the tensor is as an observer's starts: empty, or infinite throughout."""
    return is_float(values) and bool(np.isinf(values.flat[:1]).all() and np.isinf(values).all())


def replace_negatives(variance: Values, earlier: Values) -> Values | None:
    """Gives the earlier value for each negative one, or None if there is nothing to replace."""
    if variance.shape != earlier.shape or variance.dtype.kind != "f" or not (variance < 0).any():
        return None
    return np.where(variance < 0, np.maximum(earlier.astype(variance.dtype), 0), variance)


def _find_batch_norms_in_list(model: Tensors) -> list[tuple[str, str]]:
    """Gives the names of each BatchNorm's mean and variance, in a model that is a list.

    They are two float vectors of one shape, followed by a counter. A LayerNorm's weight and bias
    could look the same, so the values and the tensors before them must fit too.
    """
    names, tensors, found = list(model), list(model.values()), []
    for place in range(2, len(names)):
        mean, variance, counter = tensors[place - 2 : place + 1]
        is_counted = names[place].isdecimal() and counter.shape == () and _is_counter(counter)
        if not is_counted or not _are_float_vectors_of_one_shape([mean, variance]):
            continue
        is_affine = place >= 4 and _are_float_vectors_of_one_shape(tensors[place - 4 : place])
        if (variance >= 0).all() and variance.any() and (is_affine or not (mean > 0).all()):
            found.append((names[place - 2], names[place - 1]))
    return found


def _find_observers_in_list(model: Tensors) -> set[str]:
    """Gives the names of the observers' tensors, in a model that is a list.

    torch lists a scale and a zero point, if there are any, then an epsilon and two extremes.
    """
    names, tensors, found = list(model), list(model.values()), set()
    for end in range(3, len(names) + 1):
        epsilon, least, most = tensors[end - 3 : end]
        if epsilon.shape == (1,) and is_unset(least) and is_unset(most):
            has_scale = end >= 5 and tensors[end - 4].dtype == np.int32
            found.update(names[end - (5 if has_scale else 2) : end])
    return found


def _is_counter(counter: Values) -> bool:
    """Takes float64 too, as a run may resume from Flower's mean of the nodes' counters."""
    return counter.dtype == np.int64 or (counter.dtype == np.float64 and bool(counter >= 1))


def _are_float_vectors_of_one_shape(tensors: list[Values]) -> bool:
    shapes = {values.shape for values in tensors}
    return len(shapes) == 1 and all(
        v.ndim == 1 and compute_dtype(v.dtype).kind == "f" for v in tensors
    )
