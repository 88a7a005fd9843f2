"""The best effort finds low-rank structure, and is never the worse for looking."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shoestring
from samples import FLOATS, assert_same_bits, low_rank, normal, snr, update


def codecs_of(data, base=None):
    return [entry.codec for entry in shoestring.inspect(data, base).entries]


def through(array, **options):
    return shoestring.unpack(shoestring.pack({"w": array}, **options))["w"]


@pytest.mark.parametrize(
    "shape",
    [(200, 300), (64, 32, 3, 3), (10, 4096), (4001, 16), (3, 128, 130), (300, 2100), (1030, 2051)],
)
def test_best_beats_fast_at_half_the_bytes(shape):
    rows = np.prod(shape[:2]) if len(shape) == 3 else shape[0]
    array = low_rank(0, rows, np.prod(shape) // rows, rank=3).reshape(shape)
    data = shoestring.pack({"w": array}, ratio=50)
    assert codecs_of(data) == ["lowrank"]
    assert 0.98 <= len(data) * 50 / array.nbytes <= 1
    fast = through(array, ratio=25, effort="fast")
    assert snr(array, shoestring.unpack(data)["w"]) > snr(array, fast)


@pytest.mark.parametrize("ratio", [2, 3, 4, 5, 6, 8, 16])
def test_factors_pay_at_fine_steps_too(ratio):
    array = low_rank(1, 150, 260, rank=2)
    best, fast = (snr(array, through(array, ratio=ratio, effort=e)) for e in ("best", "fast"))
    assert best > fast + 12


@pytest.mark.parametrize("shape", [(300, 400), (1500, 1500)])
def test_a_tensor_with_no_structure_has_rank_zero(shape):
    new = {"w": update(0, *shape)}
    data = shoestring.pack(new, ratio=50)
    assert codecs_of(data) == ["auto"]
    assert data == shoestring.pack(new, ratio=50, effort="fast")


def test_each_tensor_has_its_own_rank():
    new = {"low": low_rank(0, 200, 200, rank=2), "full": normal(1, 200, 200), "b": normal(2, 200)}
    assert codecs_of(shoestring.pack(new, ratio=20)) == ["lowrank", "auto", "auto"]


def test_untouched_rows_of_an_embedding_stay_as_they_were_and_cost_little():
    old = {"table": normal(0, 30_000, 96)}
    touched = np.random.default_rng(1).choice(30_000, 200, replace=False)
    rows = low_rank(2, 200, 96, rank=4)
    new = {"table": old["table"].copy()}
    new["table"][touched] += rows
    found = shoestring.unpack(shoestring.pack(new, old, max_bytes=2500), old)["table"]
    assert set(np.flatnonzero((found != old["table"]).any(axis=1))) <= set(touched)
    alone = snr(rows, through(rows, max_bytes=1500))
    assert snr(new["table"], found, old["table"]) > alone


def test_smooth_factors_are_cheaper_than_rough_ones():
    smooth = normal(0, 100, 4) @ np.cumsum(normal(1, 4, 2000), axis=1)
    rough = smooth[:, np.random.default_rng(2).permutation(2000)]
    sizes = [len(shoestring.pack({"w": array}, snr=30)) for array in (smooth, rough)]
    assert sizes[0] < 0.6 * sizes[1]


@pytest.mark.parametrize("shape", [(200, 300), (1100, 2000)])
@pytest.mark.parametrize("floor", [5, 15, 40])
def test_a_floor_is_met_closely_in_fewer_bytes(shape, floor):
    new = {"w": low_rank(0, *shape, rank=6)}
    data = shoestring.pack(new, snr=floor)
    assert floor <= snr(new["w"], shoestring.unpack(data)["w"]) < floor + 0.5
    assert len(data) < 0.8 * len(shoestring.pack(new, snr=floor, effort="fast"))


def test_the_packet_does_not_depend_on_threads():
    new = {"a": low_rank(0, 1000, 2100, rank=20), "b": low_rank(1, 300, 200, rank=5)}
    packets = [shoestring.pack(new, ratio=40, threads=threads) for threads in (1, 2, 5)]
    assert codecs_of(packets[0]) == ["lowrank"] * 2
    assert len(set(packets)) == 1
    assert_same_bits(*(shoestring.unpack(packets[0], threads=threads) for threads in (1, 3)))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize("ratio", [8, 200])
def test_every_receiver_sees_the_same_values(dtype, ratio):
    old = {"w": normal(0, 150, 260, dtype=dtype)}
    new = {"w": (old["w"] + low_rank(1, 150, 260, rank=2)).astype(dtype)}
    new["tied"], old["tied"] = new["w"], old["w"]
    sender = shoestring.Sender(ratio=ratio)
    data = sender.pack(new, old)
    assert codecs_of(data, old) == ["lowrank", "tied"]
    found = shoestring.unpack(data, old)
    assert found["tied"].tobytes() == found["w"].tobytes()

    total = shoestring.Aggregator(old)
    total.add(data)
    assert snr(found["w"], total.finish()["w"], old["w"]) > 120

    # A lost packet is sent again in the next, though nothing more has changed.
    sender = shoestring.Sender.load(sender.save())
    sender.reclaim(data)
    again = shoestring.unpack(sender.pack(old, old), old)
    first, second = (snr(new["w"], model["w"], old["w"]) for model in (found, again))
    assert second == pytest.approx(first, abs=0.5)


def extreme(kind, random, shape):
    rows, columns = shape[0], int(np.prod(shape[1:]))
    rank_one = np.outer(random.uniform(-1, 1, rows), random.uniform(-1, 1, columns))
    noisy = low_rank(random.integers(99), rows, columns, rank=5).astype(np.float64)
    one_row = np.arange(rows)[:, None] == rows // 2
    return {
        "constant": lambda: np.full_like(noisy, 0.7),
        "rank 1": lambda: rank_one,
        "nearly rank 1": lambda: rank_one + 1e-5 * noisy,
        "noisy": lambda: noisy,
        "positive": lambda: noisy**2,
        "outlier": lambda: np.where(noisy == noisy.max(), 1e20, noisy),
        "one row": lambda: noisy * one_row,
        "two rows": lambda: noisy * (one_row | np.roll(one_row, 1)),
        "graded": lambda: noisy * np.exp(6 * random.standard_normal((rows, 1))),
        "signs": lambda: np.sign(rank_one),
    }[kind]().reshape(shape)


KINDS = (
    "constant, rank 1, nearly rank 1, noisy, positive, outlier, one row, two rows, graded, signs"
)
EXTREMES = st.tuples(
    st.sampled_from(KINDS.split(", ")),
    st.sampled_from([(1, 5000), (2, 3000), (97, 131), (1001, 7), (24, 8, 5, 5), (20, 2500)]),
    st.sampled_from([np.float32] * 4 + FLOATS),
    st.sampled_from([1, 1, 1e-38, 1e-44, 3e38, 1e-300, 1e308]),
)


def draw_extremes(tensors, seed, with_base):
    random = np.random.default_rng(seed)
    new, old = {}, {}
    for position, (kind, shape, dtype, peak) in enumerate(tensors):
        limits = ml_dtypes.finfo(dtype)
        peak = np.clip(peak, 8 * float(limits.smallest_subnormal), float(limits.max))
        values = extreme(kind, random, shape)
        values = values / np.abs(values).max() * peak
        # The difference of opposites may be too large for the dtype.
        old[str(position)] = (-values if seed % 2 else values / 2).astype(dtype)
        new[str(position)] = values.astype(dtype)
    return new, old if with_base else None


def squared_error(new, found):
    wide = [[array.astype(np.longdouble) for array in model.values()] for model in (new, found)]
    return sum(np.sum((wanted - got) ** 2) for wanted, got in zip(*wide, strict=True))


@settings(max_examples=300)
@given(
    st.lists(EXTREMES, min_size=1, max_size=3), st.integers(0, 99), st.booleans(), st.floats(0, 1)
)
def test_extremes_keep_the_cap_stay_finite_and_do_no_worse_than_fast(
    tensors, seed, with_base, share
):
    new, old = draw_extremes(tensors, seed, with_base)
    cap = int(150 * 400**share)
    errors = {}
    for effort in ("best", "fast"):
        data = shoestring.pack(new, old, max_bytes=cap, effort=effort)
        assert len(data) <= cap
        errors[effort] = squared_error(new, shoestring.unpack(data, old))
        assert np.isfinite(errors[effort])
    assert errors["best"] <= errors["fast"] * (1 + 1e-6)


@pytest.mark.parametrize("kind", KINDS.split(", "))
def test_large_extremes_keep_the_cap_and_do_no_worse_than_fast(kind):
    seed = len(kind)
    peak, ratio = (1, 1e-38, 3e38)[seed % 3], (10, 100, 1000, 20_000)[seed % 4]
    new, _ = draw_extremes([(kind, (1030, 2050), np.float32, peak)], seed, with_base=False)
    array = new["0"]
    data = shoestring.pack(new, ratio=ratio)
    assert len(data) <= array.nbytes / ratio
    found = shoestring.unpack(data)["0"]
    assert np.isfinite(found).all()
    assert snr(array, found) >= snr(array, through(array, ratio=ratio, effort="fast")) - 0.01


@pytest.mark.parametrize("shape", [(5000, 4), (300, 200)])
@pytest.mark.parametrize("power", [1, 2])
def test_an_exact_rank_of_one_keeps_and_fills_every_cap(shape, power):
    random = np.random.default_rng(4)
    array = np.outer(*map(random.standard_normal, shape)).astype(np.float32) ** power
    for cap in range(2000, 10_001, 500):
        assert 0.95 * cap <= len(shoestring.pack({"w": array}, max_bytes=cap)) <= cap


def test_an_exact_low_rank_gains_from_every_further_byte():
    array = normal(0, 1500, 8) @ normal(1, 8, 1500)
    levels = [snr(array, through(array, ratio=ratio)) for ratio in (100, 16, 8, 4, 3)]
    assert levels == sorted(levels)
    assert len(shoestring.pack({"w": array}, snr=70)) < array.nbytes / 100


@pytest.mark.parametrize("ratio", [4, 8, 16])
def test_uneven_rows_and_columns_do_not_mislead_a_large_packet(ratio):
    noisy = normal(5, 72, 1) @ normal(6, 1, 30_000) + normal(7, 72, 30_000)
    array = noisy * np.exp(normal(8, 72, 1, scale=1.5) + normal(9, 30_000))
    best, fast = (snr(array, through(array, ratio=ratio, effort=e)) for e in ("best", "fast"))
    assert best >= fast


def test_no_role_pays_for_the_gain_of_another():
    new = {"low": low_rank(0, 60, 90, rank=2), "noise": normal(1, 100, 100), "v": normal(2, 300)}
    roles = {"noise": "gradient", "v": "optimizer"}
    for cap in (300, 1000, 3000, 9000):
        best, fast = (
            shoestring.unpack(shoestring.pack(new, max_bytes=cap, roles=roles, effort=effort))
            for effort in ("best", "fast")
        )
        assert all(snr(new[name], best[name]) >= snr(new[name], fast[name]) for name in new)
