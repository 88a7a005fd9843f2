"""Caps are kept and filled, floors are met, and the bytes go where they should."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shoestring
from samples import FLOATS, assert_same_bits, model_pair, nbytes, normal, snr, update


def assert_fills(cap, new, old=None, **options):
    data = shoestring.pack(new, old, max_bytes=cap, **options)
    found = shoestring.unpack(data, old)
    assert len(data) <= cap
    assert all(np.isfinite(array.astype(np.float64)).all() for array in found.values())
    if cap >= 2000 and len(data) < 0.95 * cap:
        assert all(np.array_equal(found[name], new[name]) for name in new), len(data) / cap
    return found


@pytest.mark.parametrize("with_base", [False, True])
def test_error_falls_as_the_cap_grows_from_5000x_to_2x(with_base):
    old = {"w": normal(0, 1500, 2100, scale=0.5)} if with_base else None
    base = old["w"] if old else 0
    new = {"w": base + update(1, 1500, 2100)}
    levels = []
    for ratio in (5000, 1000, 100, 32, 8, 2):
        data = shoestring.pack(new, old, ratio=ratio, effort="fast")
        assert 0.98 * nbytes(new) / ratio <= len(data) <= nbytes(new) / ratio
        levels.append(snr(new["w"], shoestring.unpack(data, old)["w"], base))
    assert levels == sorted(levels)
    assert levels[0] > 0
    assert levels[-1] > 95


def test_a_normal_source_comes_close_to_the_limit_of_scalar_quantizers():
    new = {"w": normal(0, 500, 500)}
    for bits, limit in ((1, 4.64), (2, 10.55), (4, 22.55)):
        found = shoestring.unpack(shoestring.pack(new, bits=bits))
        assert snr(new["w"], found["w"]) > limit - 0.25


def test_the_three_caps_are_one():
    new, old = model_pair()
    values = sum(array.size for array in new.values())
    data = shoestring.pack(new, old, max_bytes=4000)
    assert shoestring.pack(new, old, max_bytes="4kB") == data
    assert shoestring.pack(new, old, ratio=nbytes(new) / 4000.5) == data
    assert shoestring.pack(new, old, bits=8 * 4000.5 / values) == data


def awkward(kind, random, shape):
    values = random.standard_normal(shape)
    return {
        "normal": lambda: values,
        "heavy": lambda: random.standard_cauchy(shape),
        "signs": lambda: np.sign(values),
        "constant": lambda: np.full(shape, 0.3),
        "few": lambda: np.round(2 * values),
        "sparse": lambda: values * (random.random(shape) < 0.02),
        "pruned": lambda: values * (random.random(shape) < 0.5),
        "positive": lambda: values**2,
        "outlier": lambda: np.where(values == values.max(), 1e30, values),
        "scales": lambda: values * np.exp(8 * random.standard_normal(shape)),
    }[kind]()


KINDS = "normal heavy signs constant few sparse pruned positive outlier scales"
TENSORS = st.tuples(
    st.sampled_from(KINDS.split()),
    st.sampled_from([(1,), (77,), (30_000,), (1, 9000), (9000, 3), (150, 200), (16, 8, 3, 3)]),
    st.sampled_from([np.float32] * 4 + FLOATS),
    st.sampled_from([1, 1, 1, 1e-3, 1e-38, 1e37]),
    st.sampled_from(["parameter", "parameter", "optimizer", "buffer"]),
)


def draw_models(tensors, seed, with_base):
    random = np.random.default_rng(seed)
    new, old, roles = {}, {}, {}
    for position, (kind, shape, dtype, scale, role) in enumerate(tensors):
        name, top = f"t{position}", float(ml_dtypes.finfo(dtype).max)
        start = random.standard_normal(shape) * scale * with_base
        old[name] = start.clip(-top, top).astype(dtype)
        moved = old[name].astype(np.float64) + awkward(kind, random, shape) * scale
        new[name], roles[name] = moved.clip(-top, top).astype(dtype), role
    return new, old if with_base else None, roles


@settings(max_examples=400)
@given(
    st.lists(TENSORS, min_size=1, max_size=4), st.integers(0, 99), st.booleans(), st.floats(0, 1)
)
def test_any_values_keep_and_fill_any_cap(tensors, seed, with_base, share):
    new, old, roles = draw_models(tensors, seed, with_base)
    cap = int(1000 * max(nbytes(new) / 1000, 2) ** share)
    found = assert_fills(cap, new, old, roles=roles)
    for name, array in new.items():
        assert (array < 0).any() or not (found[name] < 0).any()


@settings(max_examples=200)
@given(
    st.lists(TENSORS, min_size=1, max_size=3), st.integers(0, 99), st.booleans(), st.floats(1, 90)
)
def test_any_values_meet_any_floor(tensors, seed, with_base, floor):
    new, old, roles = draw_models(tensors, seed, with_base)
    found = shoestring.unpack(shoestring.pack(new, old, snr=floor, roles=roles), old)
    for name in new:
        assert snr(new[name], found[name], old[name] if old else 0) >= floor


@pytest.mark.parametrize("kind", ["signs", "sparse", "outlier"])
def test_large_awkward_models_fill_their_caps(kind):
    random = np.random.default_rng(0)
    new = {f"w{i}": awkward(kind, random, (700, 800)).astype(np.float32) for i in range(4)}
    for cap in (2000, 150_000):
        assert_fills(cap, new)


def test_a_floor_is_met_without_waste():
    new = {"w": update(0, 300, 300)}
    for floor in (3, 20, 50):
        data = shoestring.pack(new, snr=floor)
        assert floor <= snr(new["w"], shoestring.unpack(data)["w"]) < floor + 0.1


def test_what_fits_exactly_is_exact():
    new, old = model_pair()
    exact = shoestring.pack(new, old)
    assert_same_bits(shoestring.unpack(shoestring.pack(new, old, max_bytes=len(exact)), old), new)
    assert_same_bits(shoestring.unpack(exact, old), new)


def test_too_small_a_cap_names_the_least_that_works():
    new, old = model_pair()
    with pytest.raises(shoestring.BudgetTooSmall) as caught:
        shoestring.pack(new, old, max_bytes=10)
    minimum = caught.value.minimum
    assert str(minimum) in str(caught.value)
    assert pickle.loads(pickle.dumps(caught.value)).minimum == minimum
    assert len(shoestring.pack(new, old, max_bytes=minimum)) == minimum
    with pytest.raises(shoestring.BudgetTooSmall):
        shoestring.pack(new, old, max_bytes=minimum - 1)


def test_headers_take_under_48_bytes_and_4_a_tensor():
    model = {f"a.long.name.{i}": normal(i, 5, 7) for i in range(300)}
    assert len(shoestring.pack(model, model, ratio=10)) <= 48 + 4 * len(model)


def test_one_roles_scale_does_not_starve_anothers():
    new = {"w": normal(0, 300, 300, scale=1e3), "m": normal(1, 300, 300, scale=1e-6)}
    shared = shoestring.unpack(shoestring.pack(new, bits=2))
    apart = shoestring.unpack(shoestring.pack(new, bits=2, roles={"m": "optimizer"}))
    assert not shared["m"].any()
    assert min(snr(new[name], apart[name]) for name in new) > 10


@pytest.mark.parametrize("budget", [{"ratio": 8}, {"snr": 15}])
def test_adams_moments_do_not_share_a_step_and_its_count_is_exact(budget):
    gradient = normal(0, 200, 200, scale=1e-3)
    state = {"m": gradient, "v": normal(1, 200, 200, scale=1e-3) ** 2, "step": np.float32(7)}
    found = shoestring.unpack(shoestring.pack(state, roles="optimizer", **budget))
    assert found["step"] == 7
    assert min(snr(state[name], found[name]) for name in "mv") >= 15


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("budget", [{"ratio": 30}, {"ratio": 300}, {"snr": 5}])
def test_running_statistics_keep_each_values_precision(as_list, budget):
    new, old = model_pair()
    shaped = (lambda model: list(model.values())) if as_list else dict
    found = shoestring.unpack(shoestring.pack(shaped(new), shaped(old), **budget), shaped(old))
    found = dict(zip(new, found, strict=True)) if as_list else found
    for name in ("bn.running_mean", "bn.running_var"):
        np.testing.assert_allclose(found[name], new[name], rtol=0.01)


def test_nan_and_inf_travel_exactly_and_stay_in_their_tensor():
    new = {"bad": normal(0, 100), "good": normal(1, 100, 100)}
    new["bad"].view(np.uint32)[:3] = [0x7FC01234, 0xFF800000, 0x7F800001]
    found = shoestring.unpack(shoestring.pack(new, ratio=10))
    assert found["bad"].tobytes() == new["bad"].tobytes()
    assert snr(new["good"], found["good"]) > 10
    with pytest.raises(shoestring.BudgetTooSmall, match=r"'bad'.*NaN"):
        shoestring.pack(new, max_bytes=300)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"ratio": 10, "snr": 10}, "at most one"),
        ({"ratio": 0}, "ratio must be"),
        ({"ratio": "100"}, "ratio must be a number"),
        ({"bits": float("nan")}, "bits must be"),
        ({"snr": float("inf")}, "snr must be"),
        ({"max_bytes": -1}, "max_bytes must be"),
        ({"effort": "quick"}, "best, fast"),
        ({"roles": "weights"}, "parameter, gradient"),
        ({"threads": 0}, "threads must be"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(shoestring.Error, match=cause):
        shoestring.pack({"w": normal(0, 9)}, **arguments)
    with pytest.raises(shoestring.Error, match=cause):
        shoestring.Sender(**arguments)
