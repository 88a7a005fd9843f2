"""Weighted means of packets."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import xxhash

import shoestring
from samples import INTEGERS, assert_same_bits, low_rank, model_pair, normal, update


def mean_of(models, weights=None, base=None, **options):
    total = shoestring.Aggregator(base, **options)
    for model, weight in zip(models, weights or [1] * len(models), strict=True):
        total.add(shoestring.pack(model, base), weight)
    return total.finish()


@pytest.mark.parametrize("budget", [{}, {"ratio": 4}, {"ratio": 100}])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize("with_base", [False, True])
def test_it_averages_what_unpack_gives(budget, dtype, with_base):
    old = model_pair(dtype=dtype)[1] if with_base else None
    packets = [shoestring.pack(model_pair(seed, dtype)[0], old, **budget) for seed in range(3)]
    total = shoestring.Aggregator(old)
    for data, weight in zip(packets, (5, 0.5, 70), strict=True):
        total.add(data, weight=weight)
    models = [shoestring.unpack(data, old) for data in packets]
    for name, found in total.finish().items():
        wanted = np.average([model[name].astype(float) for model in models], 0, (5, 0.5, 70))
        assert found.dtype == models[0][name].dtype
        tolerance = 0.5 if found.dtype == np.int64 else 1e-12
        np.testing.assert_allclose(
            found.astype(float), wanted, rtol=float(ml_dtypes.finfo(dtype).eps), atol=tolerance
        )


@pytest.mark.parametrize("ratio", [10, 60, 1000])
def test_one_large_packet_averages_to_itself(ratio):
    old = {"w": normal(0, 1100, 2100)}
    data = shoestring.pack({"w": old["w"] + update(1, 1100, 2100)}, old, ratio=ratio)
    total = shoestring.Aggregator(old)
    total.add(data, 4)
    assert_same_bits(total.finish(), shoestring.unpack(data, old))


@pytest.mark.parametrize("with_base", [False, True])
@pytest.mark.parametrize(
    ("divisor", "wanted"),
    [("all", [1, 2, 0, 3]), ("tensor", [2, 4, 0, 6]), ("element", [4, 8, 0, 6])],
)
def test_divisors(divisor, wanted, with_base):
    start = 10.0 if with_base else 0.0
    base = {"w": np.full(4, start), "b": np.full(1, start)} if with_base else None
    changes = [{"w": [4, 0, 0, 4], "b": [1]}, {"w": [0, 8, 0, 8]}, {"b": [1]}]
    models = [{name: start + np.array(x) for name, x in change.items()} for change in changes]
    if divisor == "all" and not with_base:
        models = [{"w": np.zeros(4), "b": np.zeros(1)} | model for model in models]
        models = [{name: x.astype(float) for name, x in model.items()} for model in models]
    assert (mean_of(models, [1, 1, 2], base, divisor=divisor)["w"] - start).tolist() == wanted


def test_what_nobody_changed_comes_back_as_the_base():
    odd = np.array([-0.0, np.inf, np.nan, 1], np.float16)
    base = {"unsent": odd, "same": odd, "part": odd, "count": np.array(7)}
    part = {"same": odd, "part": np.append(odd[:3], np.float16(3)), "count": np.array(7)}
    assert_same_bits(mean_of([part, part], base=base), base | part)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("with_base", [False, True])
def test_integer_means_round_to_even_in_their_own_dtype(dtype, with_base):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    base = [np.zeros(5, dtype)] if with_base else None
    a, b = (np.array(x, dtype) for x in ([low, high, high - 2, 1, 3], [low, high, high, 2, 2]))
    for pair in ([[a], [b]], [[b], [a]]):
        (found,) = mean_of(pair, base=base)
        assert found.dtype == dtype
        assert found.tolist() == [low, high, high - 1, 2, 2]


def test_bools_go_by_majority():
    votes = [[np.array(vote, bool)] for vote in ([1, 1, 0], [1, 0, 0], [1, 1, 1])]
    assert mean_of(votes)[0].tolist() == [True, True, False]


def test_variances_never_average_below_zero():
    base = {"v": np.abs(normal(0, 5000))}
    assert (mean_of([{"v": 0 * base["v"]}] * 3, [0.1, 0.7, 1.3], base)["v"] >= 0).all()


@pytest.mark.parametrize("unit", [1e-300, 1e300])
@pytest.mark.parametrize("divisor", ["all", "element"])
def test_the_unit_of_the_weights_does_not_matter(unit, divisor):
    models = [[np.float32([3e38, 1])], [np.float32([1e38, 5])]]
    found = mean_of(models, [unit, 3 * unit], divisor=divisor)
    np.testing.assert_allclose(found[0], [1.5e38, 4], rtol=1e-6)


@pytest.mark.parametrize("weights", [[1e-40, 1, 1], [1e-300, 1e300, 1e300], [1, 1e12, 1e12]])
@pytest.mark.parametrize("divisor", ["all", "element"])
def test_a_negligible_weight_is_negligible_in_any_order(weights, divisor):
    models = [[np.float32([value]), np.array(100 * value)] for value in (1, 3, 5)]
    for order in (1, -1):
        found = mean_of(models[::order], weights[::order], divisor=divisor)
        assert (found[0][0], found[1]) == (4, 400)


def test_ten_thousand_senders_lose_no_precision():
    new = [normal(0, 50)]
    data = shoestring.pack(new)
    total = shoestring.Aggregator()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: total.add(data, 0.1), range(10_000)))
    assert np.array_equal(total.finish()[0], new[0])


def test_a_call_that_raises_changes_nothing():
    new = {"a": normal(0, 9), "b": normal(1, 9)}
    good = shoestring.pack(new)
    total = shoestring.Aggregator()
    total.add(good)
    doubled = {"a": 2 * new["a"]}
    for error, cause, tensors, weight in [
        (shoestring.Error, "weight.*-1", new, -1),
        (shoestring.Error, "weight.*nan", new, float("nan")),
        (shoestring.Error, "weight.*inf", new, float("inf")),
        (shoestring.Error, "weight must be a number", new, "3"),
        (shoestring.Error, "unknown name: tensor 'c'", doubled | {"c": new["b"]}, 1),
        (shoestring.Error, "wrong shape: tensor 'b'", doubled | {"b": normal(0, 3, 3)}, 1),
        (shoestring.Error, "lists", list(new.values()), 1),
        (shoestring.NonFinite, "'b'", doubled | {"b": new["b"] * np.inf}, 1),
    ]:
        with pytest.raises(error, match=cause):
            total.add(shoestring.pack(tensors), weight)
        assert_same_bits(total.finish(), new)


def test_a_total_weight_of_zero_is_an_error_until_there_is_more():
    new = {"w": normal(0, 9)}
    total = shoestring.Aggregator()
    for _ in range(2):
        with pytest.raises(shoestring.Error, match="total weight is zero"):
            total.finish()
        total.add(shoestring.pack({"w": -new["w"]}), weight=0)
    total.add(shoestring.pack(new))
    assert_same_bits(total.finish(), new)


def test_a_base_that_changes_meanwhile_is_noticed():
    new, old = model_pair()
    total = shoestring.Aggregator(old)
    total.add(shoestring.pack(new, old))
    old["fc.bias"][0] += 1
    with pytest.raises(shoestring.WrongBase, match="has changed"):
        total.finish()


def test_a_packet_without_the_base_is_refused():
    new, old = model_pair()
    with pytest.raises(shoestring.WrongBase, match="without a base"):
        shoestring.Aggregator(old).add(shoestring.pack(new))


def test_factors_over_a_base_that_is_not_finite_are_refused_and_spoil_nothing():
    """No Sender writes such a packet, so an honest one is given another base's fingerprint."""
    base = {"w": np.zeros((200, 300), np.float32)}
    packet = shoestring.pack({"w": low_rank(0, 200, 300, 2)}, base, ratio=200)
    assert shoestring.inspect(packet).entries[0].codec == "lowrank"
    base["w"][5, 5] = np.inf
    honest = shoestring.pack({"w": base["w"] + 1}, base)
    body = packet[:6] + honest[6:14] + packet[14:-8]
    total = shoestring.Aggregator(base)
    with pytest.raises(shoestring.NonFinite, match="in the base"):
        total.add(body + xxhash.xxh3_64_intdigest(body).to_bytes(8, "little"))
    total.add(honest)
    np.testing.assert_array_equal(total.finish()["w"], base["w"] + 1)
