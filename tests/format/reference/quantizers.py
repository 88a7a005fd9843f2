"""Codecs 7 to 14. Each reads side information and `n` codes, and gives a float32 `y` for each."""

import ml_dtypes
import numpy as np

from .errors import Unsupported, require
from .tiles import ceil_div
from .values import finite

USUAL, UPSTREAM, SCALED = range(3)
f32, f64 = np.float32, np.float64


def kept_finite(y):
    return np.clip(y, np.finfo(f32).min, np.finfo(f32).max).astype(f32)


def mix(a, b, i, m):
    return ((f64(a) * (m - i) + f64(b) * i) / m).astype(f32)


def look_up(table, fields, n):
    require(np.isfinite(table).all(), "a table is finite")
    return table[fields.array(np.uint8, n)]


def fp16(fields, n, variant, _row):
    if variant != SCALED:
        return fields.array(np.float16, n).astype(f32)
    e = fields.array(np.int8, 1).item()
    return kept_finite(finite(fields.array(np.float16, n)).astype(f64) * 2.0**e)


def bf16(fields, n, _variant, _row):
    return fields.array(ml_dtypes.bfloat16, n).astype(f32)


def meanstd16(fields, n, variant, row):
    row = max(row, 1)
    if variant == USUAL:
        row *= ceil_div(64, row)
    means, deviations = finite(fields.array(f32, 2 * ceil_div(n, row))).reshape(2, -1)
    mean, deviation = means[np.arange(n) // row], deviations[np.arange(n) // row]
    c = finite(fields.array(np.float16, n))
    wide = kept_finite(c.astype(f64) * deviation + mean)
    return np.where(deviation >= 2.0**90, wide, c.astype(f32) * deviation + mean)


def uniform8(fields, n, variant, row):
    if variant == UPSTREAM:
        return quantile8(fields, n, variant, row)
    low, high = fields.array(f32, 2)
    return look_up(mix(low, high, np.arange(256), 255), fields, n)


def quantile8(fields, n, _variant, _row):
    return look_up(fields.array(f32, 256), fields, n)


def blockwise8(fields, n, _variant, _row):
    rising = [
        10.0 ** (e - 6) * (0.1 + 0.9 * (j + 0.5) / 2**e) for e in range(7) for j in range(2**e)
    ]
    table = np.array([-1, *(-y for y in reversed(rising[:-1])), 0, *rising, 1], f32)
    scales = fields.array(f32, ceil_div(n, 4096))
    return look_up(table, fields, n) * scales[np.arange(n) // 4096]


def signsplit8(fields, n, _variant, _row):
    rule = fields.u8()
    require(rule <= 1, "the rule of signsplit8 is known", Unsupported)
    negatives, positives = fields.array(f32, 4).reshape(2, 2)
    k = np.arange(128)
    if rule == 0:
        parts = [mix(*negatives, k[:127], 126), np.zeros(1, f32), mix(*positives, k, 127)]
    else:
        parts = [(high - low) / 127 * k.astype(f32) + low for low, high in (negatives, positives)]
    return look_up(np.concatenate(parts), fields, n)


def exp8(fields, n, _variant, _row):
    first, ratio = fields.array(f64, 2)
    m = np.divide.accumulate([first, *[ratio] * 126]).astype(f32)
    return look_up(np.array([0, *-m, 0, *m], f32), fields, n)


# For each codec: its decoder, and its highest variant.
QUANTIZERS = {
    "fp16": (fp16, SCALED),
    "bf16": (bf16, USUAL),
    "meanstd16": (meanstd16, UPSTREAM),
    "uniform8": (uniform8, UPSTREAM),
    "quantile8": (quantile8, UPSTREAM),
    "blockwise8": (blockwise8, UPSTREAM),
    "signsplit8": (signsplit8, UPSTREAM),
    "exp8": (exp8, UPSTREAM),
}
