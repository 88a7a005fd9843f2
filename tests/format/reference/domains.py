"""What an entry's codec sees in place of its values and its base."""

import ml_dtypes
import numpy as np

from .tensors import Layout
from .values import Target

OCTAVE = np.float32(2**23)
LARGEST = float(np.finfo(np.float32).max)


def decode_in_domain(decode, target, ignores_base, log_offset):
    if ignores_base:
        target = target._replace(base=np.zeros_like(target.base), has_base=False)
    if log_offset is None:
        return decode(target)
    target.require_floats()
    is_complex = target.layout.dtype.kind == "c"
    layout = Layout(np.dtype(np.complex64 if is_complex else np.float32), target.layout.shape)
    logarithms = decode(Target(layout, logarithms_of(target.base), target.has_base, False))
    return exponentiate(logarithms + np.float32(log_offset / 16), target.base.dtype)


def logarithms_of(values):
    magnitudes = np.fmin(np.abs(values.astype(np.float64)), LARGEST).astype(np.float32)
    return magnitudes.view(np.int32).astype(np.float32) / OCTAVE


def exponentiate(logarithms, dtype):
    held = np.fmin(np.fmax(logarithms, 0), 255).astype(np.float32)
    values = (held * OCTAVE).astype(np.int32).view(np.float32)
    limits = ml_dtypes.finfo(dtype)
    least, most = np.float32(limits.smallest_subnormal), np.float32(min(float(limits.max), LARGEST))
    return np.where(held < 4, 0, np.clip(values, least, most)).astype(dtype)
