"""Tests and casts of tensors, which the server and the nodes must do alike."""

from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from shoestring import NonFinite
from shoestring._views import is_extension

DType: TypeAlias = np.dtype[Any]
Values: TypeAlias = npt.NDArray[Any]
Tensors: TypeAlias = dict[str, Values]

OBSERVER_EXTREMES = ("min_val", "max_val")  # how torch's quantization observers end these names


def is_same_list(one: Tensors, other: Tensors) -> bool:
    """Whether two lists hold the same tensors by position. All shapes must agree for that.

    A tensor of at most one value may take any shape, as an observer's buffers do on first use.
    """
    return one.keys() == other.keys() and all(
        values.shape == other[name].shape or min(values.size, other[name].size) <= 1
        for name, values in one.items()
    )


def is_cropped(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    """Whether a matrix has fewer rows or columns than the whole one, as a low rank's has."""
    is_other = len(shape) == len(whole) >= 2 and shape != whole
    return is_other and all(0 < own <= most for own, most in zip(shape, whole, strict=True))


def are_comparable(one: DType, other: DType) -> bool:
    """Whether a tensor of one dtype can travel as a difference from one of the other."""
    are_numbers = not one.names and not other.names
    return one == other or (are_numbers and (one.kind == "c") == (other.kind == "c"))


def cast(values: Values, dtype: DType) -> Values:
    """Casts with the same bits on every CPU, which NumPy does not for floats out of range."""
    with np.errstate(invalid="ignore", over="ignore"):
        if compute_dtype(dtype).kind in "fc" or not is_float(values):
            return values.astype(dtype, copy=False)
        whole = np.rint(values.astype(np.float64))
        return np.where(np.abs(whole) < 2.0**62, whole, 0).astype(np.int64).astype(dtype)


def clip_to_one(replica: Tensors, names: Collection[str]) -> Tensors:
    """Gives the replica with the named tensors cut off at 1."""
    return {
        name: np.asarray(np.minimum(values, np.ones((), values.dtype))) if name in names else values
        for name, values in replica.items()
    }


def compute_dtype(dtype: DType) -> DType:
    """Gives the dtype itself, or float32 for bfloat16 and float8, which Flower cannot use."""
    return np.dtype(np.float32) if is_extension(dtype) else dtype


def is_float(values: Values) -> bool:
    """Whether the values are floats of any width, real or complex."""
    return compute_dtype(values.dtype).kind in "fc"


def is_finite(values: Values) -> bool:
    """Whether there is no NaN and no infinity."""
    with np.errstate(invalid="ignore"):
        return not is_float(values) or bool(np.isfinite(values).all())


def check_finite(name: str, values: Values, sent: Values | None) -> None:
    """Raises `NonFinite` for a NaN or an infinity that the tensor `sent` does not account for."""
    if is_finite(values):
        return
    if np.isnan(values).any():
        is_expected = sent is not None and bool(np.isnan(sent).any())
    else:
        is_expected = (
            sent is None or name.endswith(OBSERVER_EXTREMES) or not (sent.size and is_finite(sent))
        )
    if not is_expected:
        raise NonFinite(f"tensor {name!r} holds a NaN or an infinity")


def are_whole_numbers(values: Values) -> bool:
    """Whether the floats are all whole, as a mask's are."""
    with np.errstate(invalid="ignore"):
        return all((part == part.round()).all() for part in (values.flat[:64], values))


def is_fraction(values: Values) -> bool:
    """Whether these are real floats from 0 to 1, as probabilities are."""
    if compute_dtype(values.dtype).kind != "f" or not values.size:
        return False
    with np.errstate(invalid="ignore"):
        return bool(values.min() >= 0 and values.max() <= 1)


def zeros_like(values: Values, dtype: DType) -> Values:
    """Gives read-only zeros that take no memory."""
    return np.broadcast_to(np.zeros((), dtype), values.shape)
