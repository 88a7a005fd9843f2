"""Inputs on which CE-FedAvg's and hivemind's codecs and policies go wrong, and what is right.

A fault that changes recorded outputs is kept in a codec's `upstream` option. Any other is mended in
both, so most tests take both.
"""

import ml_dtypes
import numpy as np
import pytest

import shoestring
from samples import assert_same_bits, normal, snr
from shoestring import ByName, Indices, Policy, _core
from shoestring._arrays import Destination, to_core

both = pytest.mark.parametrize("rule", ["", "(upstream)"])
LOSSY = [name for name in _core.codec_names() if name != "raw"]
TOP = float(np.finfo(np.float32).max)


def through(values, recipe, dtype=np.float32, times=1):
    """Repeating the values keeps a codec from giving way to a smaller `raw`."""
    array = np.asarray(values, dtype)
    array = np.tile(array, times) if times > 1 else array
    data = shoestring.pack([array], policy=recipe)
    assert times == 1 or shoestring.inspect(data).entries[0].codec != "raw"
    found = shoestring.unpack(data)[0]
    return found[: len(values)] if times > 1 else found


def codec_of(array, policy):
    return shoestring.inspect(shoestring.pack([array], policy=policy)).entries[0].codec


def test_s1_ties_go_to_the_lower_index_and_zeros_are_never_sent():
    assert through([1, -2, 2, 2, -2], "topk(drop=0.6)").tolist() == [0, -2, 2, 0, 0]
    assert np.flatnonzero(through(np.ones(100_000), "topk(0.001)")).tolist() == list(range(100))
    mostly_zero = np.eye(1, 10_000, 7, np.float32)
    assert len(shoestring.pack([mostly_zero], policy="topk(0.5)")) < 50


@both
def test_s2_one_survivor(rule):
    found = through(np.arange(20).reshape(4, 5), f"topk(drop=0.95)+signsplit8{rule}")
    assert (np.count_nonzero(found), found[3, 4]) == (1, 19)
    assert through([[3]], f"topk(drop=0.95)+signsplit8{rule}").tolist() == [[3]]


@pytest.mark.parametrize("shape", [(), (0,), (1,), (0, 3), (3, 0)])
@pytest.mark.parametrize("recipe", [f"{s}{c}" for s in ("", "topk(0.1)+") for c in LOSSY])
def test_s3_e1_h2_any_shape_comes_back(shape, recipe):
    for own in {recipe, recipe if recipe.endswith("bf16") else f"{recipe}(upstream)"}:
        found = through(np.full(shape, 0.5), own)
        assert found.shape == shape
        np.testing.assert_allclose(found, 0.5, 1e-5)


@pytest.mark.parametrize("share", ["drop=1", "drop=-0.25", "drop=nan", "0", "1.5", "nan"])
def test_s4_a_share_out_of_range_is_refused(share):
    with pytest.raises(shoestring.Error, match="the share to"):
        Policy(f"topk({share})")


@pytest.mark.parametrize("shape", [(2000,), (40, 50)])
@pytest.mark.parametrize("recipe", [*LOSSY, "topk(0.1)+signsplit8(upstream)"])
def test_s5_u2_h3_what_is_not_finite_travels_exactly_or_is_refused(shape, recipe):
    array = normal(0, *shape)
    array.flat[[3, 9]] = np.nan, -np.inf
    assert through(array, recipe).tobytes() == array.tobytes()
    with pytest.raises(shoestring.NonFinite):
        shoestring.Sender(policy=recipe).pack([array])


def test_s6_p1_dtypes_are_kept_and_integers_are_exact():
    new = {"counts": np.array([1, 1000, 16777217]), "t": np.array(300), "steps": np.arange(1, 2001)}
    for recipe in ("topk(0.4)+signsplit8", "exp8(upstream)"):
        assert_same_bits(shoestring.unpack(shoestring.pack(new, policy=recipe)), new)
    for dtype in (np.float64, ml_dtypes.bfloat16):
        array = normal(0, 50, 50, dtype=dtype)
        found = through(array, "topk(0.9)+signsplit8", dtype)
        assert found.dtype == dtype
        assert snr(array, found) > 25


@pytest.mark.parametrize("dropped", [0, 0.1, 0.145, 0.146, 0.3, 0.381, 0.999999])
def test_g1_any_share_has_an_index_code(dropped):
    stream, bits, shift = _core.to_golomb([0, 1, 3, 7], dropped)
    assert _core.from_golomb(stream, 4, dropped) == [0, 1, 3, 7]
    assert (shift, bits) == (0, 4 + 7) or dropped > 0.5


def test_g2_indices_ascend_strictly_or_are_none():
    assert _core.to_golomb([], 0.9)[:2] == (b"", 0)
    assert not through(np.ones(10), Indices([])).any()
    for indices in ([5, 2, 9], [2, 2]):
        for make in (Indices, lambda x: _core.to_golomb(x, 0.9)):
            with pytest.raises(shoestring.Error, match="ascend strictly"):
                make(indices)


def test_g3_a_cut_or_padded_index_stream_is_refused():
    indices = list(range(3, 300, 7))
    stream = _core.to_golomb(indices, 0.9)[0]
    for bad, more in ((stream[:-1], 0), (stream + b"\0", 0), (stream, 1), (stream, -1)):
        with pytest.raises(shoestring.CorruptPacket):
            _core.from_golomb(bad, len(indices) + more, 0.9)
    with pytest.raises(shoestring.Error, match="index 10 lies outside tensor '0'"):
        through(np.ones(10), Indices([10]))


def test_g4_whole_tensors_have_no_indices_and_the_code_suits_the_data():
    def index_bits(array, options, kept):
        data = shoestring.pack([array], policy=f"topk({options})")
        return 8 * (len(data) - 4 * kept) / kept

    vector, matrix = normal(0, 100_000), normal(1, 500, 500)
    assert index_bits(vector, "drop=0.99, matrices", 100_000) < 0.01
    assert index_bits(vector, "drop=0.99, matrices, upstream", 100_000) == pytest.approx(7, 0.01)
    assert index_bits(matrix, "drop=0.6", 100_000) < 2.52
    assert index_bits(matrix, "drop=0.6, upstream", 100_000) == pytest.approx(2.93, 0.01)


@both
def test_u1_zero_stays_zero(rule):
    values = np.float32([-0.5, 0, 0, 0.2])
    assert through(values, f"signsplit8{rule}", times=20).tolist() == values.tolist()


@both
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1e-37, 2e-37, -3e-37, -1e-37], np.float32),
        ([1e-44, 3e-44, -2e-45], np.float32),
        ([1e-4, 2e-4, 1e-3], np.float16),
        ([TOP, 1e30, -TOP, -1e38], np.float32),
    ],
)
def test_u3_signs_and_finiteness_are_kept_at_any_scale(rule, values, dtype):
    found = through(values, f"signsplit8{rule}", dtype, times=20)
    np.testing.assert_allclose(found.astype(float), np.asarray(values, dtype).astype(float), 0.05)


def test_u4_rounding_is_to_nearest_and_bounds_are_exact():
    for seed in range(20):
        values = np.abs(normal(seed, 20_000))
        step = (values.max() - values.min()) / 127
        found = through(values, "signsplit8")
        assert (found.min(), found.max()) == (values.min(), values.max())
        assert abs(np.mean(found - values)) < 0.02 * step
    assert np.mean(through(values, "signsplit8(upstream)") - values) < -0.45 * step


@both
def test_e1_an_unchanged_moment_is_zeros(rule):
    new = {"w": normal(0, 30, 30), "m": np.zeros((30, 30), np.float32)}
    policy = ByName({"w": "topk(0.2)", "m": f"like(w)+exp8{rule}"})
    assert not shoestring.unpack(shoestring.pack(new, policy=policy))["m"].any()
    assert not through([0, 0, 0, 0, 1], Indices([0, 1, 2], f"exp8{rule}")).any()


@both
@pytest.mark.parametrize("values", [[-1000, 0.001, 0.5], [2, 3, -50]])
def test_e2_e3_magnitudes_above_one_are_kept(rule, values):
    np.testing.assert_allclose(through(values, f"exp8{rule}", times=20), values, 0.06)


@both
def test_e4_a_denormal_is_flushed_and_costs_the_others_nothing(rule):
    np.testing.assert_allclose(
        through([1e-44, 0.5, 0.9], f"exp8{rule}", times=20), [0, 0.5, 0.9], 1e-6
    )


def test_e5_magnitudes_round_to_nearest_and_the_least_is_exact():
    for seed in range(20):
        values = np.abs(normal(seed, 2000, scale=1e-3))
        found = through(values, "exp8")
        assert found.min() == values.min()
        assert abs(np.mean(np.log(found / values))) < 0.004
    assert np.mean(np.log(through(values, "exp8(upstream)") / values)) > 0.03


@both
def test_p2_a_second_moment_that_decays_stays_at_zero_or_above(rule):
    old = {"v": normal(0, 1000, scale=1e-3) ** 2}
    total = shoestring.Aggregator(old)
    total.add(shoestring.pack({"v": old["v"] * 0.999**8000}, old, policy=f"exp8{rule}"))
    assert total.finish()["v"].min() == 0


def test_p3_moments_are_paired_by_name_and_checked():
    new = {"fc": normal(0, 9, 9), "fc1": normal(1, 9, 9), "m.fc1": normal(2, 9, 9)}
    policy = ByName({"m.*": "like(*)"}, default="topk(0.2)")
    found = shoestring.unpack(shoestring.pack(new, policy=policy))
    assert np.array_equal(found["m.fc1"] != 0, found["fc1"] != 0)
    for more, words in (
        ({"m.fc2": new["fc"]}, "not in the packet"),
        ({"m.fc": normal(0, 81)}, "81"),
    ):
        with pytest.raises(shoestring.Error, match=words):
            shoestring.pack(new | more, policy=policy)
    with pytest.raises(shoestring.Error, match=r"no entry for tensor 'm\.fc1' in its list of 2"):
        shoestring.pack(new, policy=ByName(["topk(0.2)"] * 2))


@both
def test_h1_the_mean_is_kept_and_the_input_is_left_alone(rule):
    values = np.tile(np.float32([100, 101, 102, 103]), 500)
    np.testing.assert_allclose(through(values, f"uniform8{rule}"), values, 1e-4)
    assert values[:4].tolist() == [100, 101, 102, 103]


@both
@pytest.mark.parametrize("codec", ["meanstd16", "uniform8", "quantile8", "blockwise8"])
def test_h4_statistics_hold_at_any_scale(rule, codec):
    unit = normal(0, 20, 200, dtype=np.float64)
    for peak in (1e20, 1e-25, 3e38, 1e-40):
        values = (unit / np.abs(unit).max() * peak).astype(np.float32)
        assert snr(values, through(values, codec + rule)) > 25
    assert (through(np.full(500_000, 0.1), codec + rule) == np.float32(0.1)).all()
    with pytest.raises(shoestring.Error, match="works in float32"):
        through(unit * 1e300, codec + rule, np.float64)


@pytest.mark.parametrize("value", [1e6, 1e-9])
def test_h5_fp16_scales_what_it_cannot_hold_and_says_so(value):
    array = np.full(10, value, np.float32)
    np.testing.assert_allclose(through(array, "fp16"), array, 1e-3)
    assert codec_of(array, "fp16") == "fp16(scaled)"
    assert codec_of(array / array, "fp16") == "fp16"
    assert through(array, "fp16(upstream)")[0] == (65504 if value > 1 else 0)


@pytest.mark.parametrize(("codec", "parts"), [("uniform8", 510), ("quantile8", 129)])
def test_h6_outliers_keep_a_stated_bound(codec, parts):
    for values in (np.r_[normal(0, 5000), 6, 20], np.r_[np.zeros(2000), 1, 5, 100]):
        bound = np.ptp(values) / parts * 1.001
        assert np.abs(through(values, codec) - values).max() <= bound
    outliers = np.r_[normal(0, 5000), 6, 20]
    assert np.abs(through(outliers, f"{codec}(upstream)") - outliers).max() > 5


@pytest.mark.parametrize(
    "codec", ["raw", "fp16", "meanstd16", "uniform8", "quantile8", "blockwise8"]
)
def test_h7_a_buffer_must_fit_its_shape(codec):
    array = normal(0, 4, 10)
    message = _core.to_hivemind(to_core([array]), codec)
    assert snr(array, Destination(None, None)(_core.from_hivemind(message))[0]) > 30
    for shape in (b"\x04\x0b", b"\x03\x0a"):
        with pytest.raises(shoestring.CorruptPacket):
            _core.from_hivemind(
                message.replace(b"\x12\x02\x04\x0a\x22", b"\x12\x02" + shape + b"\x22")
            )


def test_h8_sizes_are_exact_and_a_codec_that_would_expand_gives_way():
    small = normal(0, 10)
    assert codec_of(small, "quantile8") == "raw"
    for recipe in ("quantile8", "quantile8(upstream)"):
        assert Policy(recipe).estimate([small]) == len(shoestring.pack([small], policy=recipe))
    assert Policy("quantile8").estimate([small]) < 70 < 1024 < Policy(recipe).estimate([small])
    assert len(shoestring.pack([normal(0, 1000, dtype=ml_dtypes.bfloat16)], policy="raw")) < 2030


@both
@pytest.mark.parametrize(
    ("dtype", "codec"), [(np.int64, "fp16"), (np.int64, "uniform8"), (ml_dtypes.bfloat16, "fp16")]
)
def test_a1_what_a_codec_cannot_take_is_exact_and_the_estimate_agrees(rule, dtype, codec):
    array, policy = normal(0, 1000, dtype=dtype, scale=100), Policy(codec + rule)
    assert through(array, policy, dtype).tobytes() == array.tobytes()
    assert policy.choose(0, array.shape, dtype).ratio == 1
    assert policy.estimate([array]) > array.nbytes


def test_a2_a_missing_key_takes_the_default_or_is_named():
    assert ByName({"a": "fp16"}, default="bf16").choose("b", (3,)).recipe == "bf16"
    for policy, key, shape, words in (
        (ByName({"a": "fp16"}), "b", (3,), "no entry for tensor 'b'"),
        (ByName(["fp16"]), 1, (3,), "no entry for tensor '1'"),
        (ByName(["fp16"]), -1, (3,), "not -1"),
        (ByName(["fp16"]), None, (3,), "not None"),
        (Policy(), "b", (None, 3), "an axis of tensor 'b'"),
    ):
        with pytest.raises(shoestring.Error, match=words):
            policy.choose(key, shape)
