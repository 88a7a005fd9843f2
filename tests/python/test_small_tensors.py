"""What is small, or must keep its relative precision, under budgets that would round it away."""

import ml_dtypes
import numpy as np
import pytest

import shoestring
from samples import low_rank, normal, snr

EFFORTS = pytest.mark.parametrize("effort", ["best", "fast"])


def through(tensors, base=None, **options):
    return shoestring.unpack(shoestring.pack(tensors, base, **options), base)


def squares(seed, rows, columns):
    """Like a second moment: lines that differ by many decades, and a little of each value's own."""
    lines = normal(seed, rows, 1, scale=4) + normal(seed + 1, columns, scale=2)
    return np.exp(lines + normal(seed + 2, rows, columns, scale=0.2) - 20)


def worst_factor(found, wanted):
    return np.exp(abs(np.log(found.astype(float) / wanted.astype(float))).max())


@EFFORTS
@pytest.mark.parametrize("budget", [{"ratio": 10}, {"ratio": 100}, {"snr": 3}])
def test_small_positive_tensors_keep_every_value(budget, effort):
    small = [np.float32([0.07]), np.float32([0.2, 1e-5, 0.3]), np.exp(normal(1, 64, scale=3) - 9)]
    small += [np.exp(normal(2, 8, 4, scale=2) - 12)]
    _, *found = through([normal(0, 400, 400), *small], effort=effort, **budget)
    assert max(map(worst_factor, found, small)) < 1.07


@EFFORTS
@pytest.mark.parametrize("shape", [(300, 300), (1600, 1400)])
@pytest.mark.parametrize("has_base", [False, True])
def test_a_small_tensor_is_sent_however_small_its_values(has_base, shape, effort):
    change = {"w": low_rank(0, *shape, 30), "norm": normal(1, 100, scale=1e-4)}
    change["temperature"] = np.float32([-1e-6])
    base = {name: np.zeros_like(x) for name, x in change.items()} if has_base else None
    found = through(change, base, ratio=200, effort=effort)
    assert snr(change["norm"], found["norm"]) > 7
    assert snr(change["temperature"], found["temperature"]) > 7


@pytest.mark.parametrize("name", ["weight_scale", "weight_scale_inv", "wscales", "weight.absmax"])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.float8_e4m3fn])
def test_a_quantizers_scales_never_become_zero(name, dtype):
    lines = normal(1, 256, 1).clip(-2, 2) + normal(2, 256, 32, scale=0.2)
    model = {"codes": np.zeros((256, 256), np.uint8), name: np.exp(lines).astype(dtype)}
    data = shoestring.pack(model, max_bytes=3000)
    assert 0.95 * 3000 < len(data) <= 3000
    assert worst_factor(shoestring.unpack(data)[name], model[name]) < 1.5


def test_small_positive_tensors_take_what_the_others_leave():
    model = {"w": np.ones((40, 40), np.float32), "gain": np.exp(normal(0, 400, dtype=np.float64))}
    data = shoestring.pack(model, max_bytes=2600)
    assert 0.95 * 2600 < len(data) <= 2600
    assert worst_factor(shoestring.unpack(data)["gain"], model["gain"]) < 1 + 1e-9


def test_a_cap_that_cannot_hold_the_scales_says_which_would():
    model = {"w": normal(0, 200, 200), "w_scale": np.exp(normal(1, 200, 50, scale=4))}
    with pytest.raises(shoestring.BudgetTooSmall, match="scales such as 'w_scale'") as caught:
        shoestring.pack(model, max_bytes=500)
    assert through(model, max_bytes=caught.value.minimum)["w_scale"].min() > 0


@pytest.mark.parametrize(
    ("name", "roles"),
    [("fc_exp_avg_sq_0", None), ("nu/fc/kernel", None), ("v", {"v": "optimizer"})],
)
@pytest.mark.parametrize("budget", [{"ratio": 10}, {"ratio": 100}, {"snr": 10}])
@pytest.mark.parametrize("has_base", [False, True])
def test_second_moments_keep_their_relative_precision(name, roles, budget, has_base):
    state = {"w": normal(0, 200, 300), name: squares(1, 200, 300)}
    base = {"w": normal(5, 200, 300), name: squares(6, 200, 300)} if has_base else None
    assert worst_factor(through(state, base, roles=roles, **budget)[name], state[name]) < 5


@pytest.mark.parametrize("cap", [100, 2500, 6000])
def test_second_moments_that_cannot_fit_are_raised_and_never_lowered(cap):
    state = {"w": normal(0, 100, 300), "exp_avg_sq": normal(1, 200, 300) ** 2}
    data = shoestring.pack(state, max_bytes=cap)
    assert (0.95 * cap if cap > 2000 else 0) < len(data) <= cap
    assert (shoestring.unpack(data)["exp_avg_sq"] > state["exp_avg_sq"] / 5).all()


def test_second_moments_follow_a_federation_down():
    model = {"w": normal(0, 100, 100), "exp_avg_sq": squares(1, 100, 100)}
    senders, wanted = [shoestring.Sender(ratio=30) for _ in range(2)], model["exp_avg_sq"]
    for turn in range(30):
        total = shoestring.Aggregator(model)
        for sender in senders:
            trained = {
                "w": model["w"] + normal(turn, 100, 100),
                "exp_avg_sq": model["exp_avg_sq"] * 0.9,
            }
            total.add(sender.pack(trained, model))
        model, wanted = total.finish(), wanted * 0.9
    assert worst_factor(model["exp_avg_sq"], wanted) < 1.5


@pytest.mark.parametrize("packer", ["pack", "Sender"])
@pytest.mark.parametrize("names", [None, ["w", "running_mean", "running_var", "count"]])
def test_what_is_taken_for_a_statistic_still_moves(packer, names):
    model = [normal(0, 200, 200), np.ones(200, np.float32), np.ones(200, np.float32), np.array(0)]
    model = dict(zip(names or "0123", model, strict=True))
    sender = shoestring.Sender(ratio=100)
    for turn in range(40):
        steps = normal(turn, 200, 200, scale=1e-3), np.float32(2e-4), np.float32(-2e-4), 1
        new = {name: x + step for (name, x), step in zip(model.items(), steps, strict=True)}
        data = (
            sender.pack(new, model)
            if packer == "Sender"
            else shoestring.pack(new, model, ratio=100)
        )
        model = shoestring.unpack(data, model)
    _, up, down, _ = model.values()
    assert (up.min() - 1, 1 - down.max()) == pytest.approx((0.008, 0.008), rel=0.35)


def test_a_vector_with_negative_values_is_no_variance():
    tensors = [np.ones(9, np.float32), normal(0, 9), np.array(3)]
    entries = shoestring.inspect(shoestring.pack(tensors)).entries
    assert {entry.role for entry in entries} == {"parameter"}
