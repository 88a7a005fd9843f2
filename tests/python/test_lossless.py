"""Packets with no budget: every bit arrives, and in few bytes."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shoestring
from samples import DTYPES, FLOATS, assert_same_bits, bfloat16_step, noise, normal, words


def round_trip(new, old=None):
    tensors, base = {"w": new}, None if old is None else {"w": old}
    data = shoestring.pack(tensors, base)
    assert_same_bits(shoestring.unpack(data, base), tensors)
    return len(data)


@given(
    dtype=st.sampled_from(DTYPES),
    shape=st.sampled_from([(), (1,), (63,), (70, 90), (5, 4100), (300, 700)]),
    share=st.sampled_from([0.001, 0.05, 0.3, 1]),
    reach=st.sampled_from([1, 5, 13, 40, 64]),
    shift=st.sampled_from([0, 3]),
    seed=st.integers(0, 99),
)
def test_any_bits_survive_any_change(dtype, shape, share, reach, shift, seed):
    random = np.random.default_rng(seed)
    old = noise(seed, dtype, shape)
    new = old.copy()
    bits = words(new)
    flips = (random.integers(0, 2**reach, bits.shape, np.uint64) << np.uint64(shift)).astype(
        bits.dtype
    )
    bits ^= flips * (random.random(bits.shape) < share)
    assert round_trip(new, old) <= new.nbytes + 36


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("copies", [1, 40])
def test_every_special_value_becomes_every_other(dtype, copies):
    size = np.dtype(dtype).itemsize
    top = 1 << (8 * size - 1)
    infinity = int(words(np.array([np.inf]).astype(dtype))[0]) % top
    magnitudes = {0, 1, 2, top // 2, max(infinity, 1) - 1, infinity, top - 2, top - 1}
    patterns = np.array([x + sign for x in magnitudes for sign in (0, top)], f"u{size}")
    new, old = (np.tile(x, (copies, 1)).view(dtype) for x in np.meshgrid(patterns, patterns))
    round_trip(new, old)
    round_trip(new)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [1, 1000, 2_500_000])
def test_noise_grows_by_its_header_alone(dtype, count):
    if count > 1000 and np.dtype(dtype).itemsize > 2:
        count //= 100
    new, old = noise(0, dtype, count), noise(1, dtype, count)
    assert round_trip(new) <= new.nbytes + 32
    assert round_trip(new, old) <= new.nbytes + 36


def test_a_small_step_takes_under_a_byte_a_change():
    new, old = bfloat16_step(0, 1000, 1000)
    changed = np.count_nonzero(words(new) != words(old))
    assert 5_000 < changed < 20_000
    assert round_trip(new, old) < changed


def test_a_model_takes_the_entropy_of_its_exponents():
    weights = normal(0, 1000, 1000, dtype=ml_dtypes.bfloat16, scale=0.02)
    shares = np.unique(words(weights) >> 7 & 255, return_counts=True)[1] / weights.size
    assert 8 * round_trip(weights) < 1.002 * weights.size * (8 - shares @ np.log2(shares))


def test_float32_that_holds_bfloat16_costs_as_much():
    new, old = bfloat16_step(0, 500, 500, rate=1e-3)
    wide_new, wide_old = new.astype(np.float32), old.astype(np.float32)
    assert round_trip(wide_new, wide_old) < 1.02 * round_trip(new, old)
    assert round_trip(wide_new) < 1.02 * round_trip(new)


def test_untouched_rows_are_nearly_free():
    old = normal(0, 1000, 256)
    new = old.copy()
    new[::3] += normal(1, 334, 256, scale=1e-3)
    assert round_trip(new, old) < 1.03 * round_trip(new[::3], old[::3])


def test_an_unrelated_base_does_no_harm():
    new, old = normal(0, 300, 300), normal(1, 300, 300, scale=100)
    assert round_trip(new, old) < round_trip(new) + 20
