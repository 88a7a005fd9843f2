"""Error feedback, reclaiming, saving and loading."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import shoestring
from samples import assert_same_bits, model_pair, normal, snr


def drain(sender, base, rounds=12):
    """Sends no new change until the residual is through, and gives what the receiver then holds."""
    for _ in range(rounds):
        base = shoestring.unpack(sender.pack(base, base), base)
    return base


def test_the_first_packet_is_that_of_pack():
    new, old = model_pair()
    assert shoestring.Sender(ratio=50).pack(new, old) == shoestring.pack(new, old, ratio=50)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_what_did_not_fit_comes_later(dtype):
    new, old = model_pair(dtype=dtype)
    sender = shoestring.Sender(bits=2)
    first = shoestring.unpack(sender.pack(new, old), old)
    assert snr(new["fc.weight"], first["fc.weight"], old["fc.weight"]) < 20
    assert snr(new["fc.weight"], drain(sender, first)["fc.weight"], old["fc.weight"]) > 80


def test_gradients_add_up_without_a_base():
    sender = shoestring.Sender(ratio=30, roles="gradient")
    wanted, sent = np.zeros((100, 100)), np.zeros((100, 100))
    for step in range(100):
        gradient = normal(step, 100, 100)
        wanted += gradient
        sent += shoestring.unpack(sender.pack([gradient]))[0]
    assert snr(wanted, sent) > 20


@pytest.mark.parametrize("budget", [{"bits": 1}, {"bits": 40}, {"snr": 10}, {}])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
def test_a_reclaimed_packet_is_sent_again(budget, dtype):
    new, old = model_pair(dtype=dtype)
    sender = shoestring.Sender(**budget)
    lost = sender.pack(new, old)
    sender = shoestring.Sender.load(sender.save())
    sender.reclaim(lost)
    found = drain(sender, old, rounds=20)
    for name in ("fc.weight", "fc.bias"):
        assert snr(new[name], found[name], old[name]) > 70, name


def test_a_reclaimed_second_moment_is_sent_again():
    old = {"v": normal(0, 5000) ** 2}
    new = {"v": old["v"] + normal(1, 5000) ** 2}
    sender = shoestring.Sender(bits=2, roles="optimizer")
    sender.reclaim(sender.pack(new, old))
    assert snr(new["v"], drain(sender, old, rounds=20)["v"], old["v"]) > 70


@pytest.mark.parametrize("cap", [200, 5000])
def test_running_statistics_are_not_counted_twice(cap):
    settled = np.exp(normal(0, 200, scale=0.5) - 1)
    model = {"w": normal(1, 100, 100), "bn.running_var": np.ones(200, np.float32)}
    sender = shoestring.Sender(max_bytes=cap)
    for step in range(12):
        new = {"w": model["w"] + normal(step, 100, 100), "bn.running_var": settled}
        data = sender.pack(new, model)
        if step == 0:
            sender.reclaim(data)
            continue
        model = shoestring.unpack(data, model)
        assert model["bn.running_var"].min() > 0
    assert snr(settled, model["bn.running_var"]) > 20


def test_an_earlier_packet_can_be_reclaimed_once():
    sender = shoestring.Sender(bits=4)
    gradients = [normal(step, 50, 50) for step in range(3)]
    packets = [sender.pack([gradient]) for gradient in gradients]
    sender.reclaim(packets[1])
    state = sender.save()
    for data in (packets[1], shoestring.pack([gradients[0]])):
        with pytest.raises(shoestring.Error, match="cannot be reclaimed"):
            sender.reclaim(data)
    with pytest.raises(shoestring.CorruptPacket):
        sender.reclaim(packets[0][:-1])
    assert sender.save() == state

    counted = [packets[0], packets[2], *(sender.pack([0 * gradients[0]]) for _ in range(6))]
    assert snr(sum(gradients), sum(shoestring.unpack(data)[0] for data in counted)) > 80


def test_its_state_stops_growing():
    new, old = model_pair(dtype=ml_dtypes.bfloat16)
    sender = shoestring.Sender(ratio=100)
    packets = [sender.pack(new, old) for _ in range(60)]
    assert len(sender.save()) < 1.4 * 4 * sum(array.size for array in new.values())
    sender.reclaim(packets[-16])
    with pytest.raises(shoestring.Error, match="latest"):
        sender.reclaim(packets[-17])


def test_a_call_that_raises_changes_nothing():
    new, old = model_pair()
    sender = shoestring.Sender(ratio=100)
    sender.pack(new, old)
    state = sender.save()
    for error, cause, tensors, base, extras in [
        (shoestring.NonFinite, "'fc.bias'", new | {"fc.bias": new["fc.bias"] * np.nan}, old, None),
        (shoestring.NonFinite, "'late'", new | {"late": np.array([np.inf])}, None, None),
        (shoestring.WrongBase, "'late'", new | {"late": np.ones(1)}, old, None),
        (shoestring.Error, "wrong shape.*'fc.bias'", new | {"fc.bias": normal(0, 3)}, None, None),
        (shoestring.BudgetTooSmall, "extras", new, old, {"log": "x" * 9999}),
    ]:
        with pytest.raises(error, match=cause):
            sender.pack(tensors, base, extras=extras)
        assert sender.save() == state


def test_an_infinity_that_is_as_the_base_is_no_error():
    old = {"mask": np.array([0, -np.inf, np.nan], np.float16), "w": normal(0, 999)}
    new = {"mask": np.array([1, -np.inf, np.nan], np.float16), "w": normal(1, 999)}
    sender = shoestring.Sender(ratio=10)
    sender.reclaim(sender.pack(new, old))
    assert shoestring.unpack(sender.pack(old, old), old)["mask"].tobytes() == new["mask"].tobytes()


def test_a_tensor_left_out_keeps_its_residual():
    old = {"a": normal(0, 2000), "b": normal(1, 2000)}
    new = {name: 2 * array for name, array in old.items()}
    sender = shoestring.Sender(bits=3)
    held = shoestring.unpack(sender.pack(new, old), old)
    held |= shoestring.unpack(sender.pack({"a": held["a"]}, held), held)
    assert snr(new["b"], drain(sender, held)["b"]) > 80


def test_it_pickles_with_its_options():
    new, old = model_pair()
    sender = shoestring.Sender(snr=9, effort="fast", roles={"fc.bias": "gradient"})
    sender.pack(new, old)
    twin = pickle.loads(pickle.dumps(sender))
    assert twin.pack(new, old) == sender.pack(new, old)
    assert_same_bits(drain(twin, old, 1), drain(sender, old, 1))


def test_damaged_states_are_corrupt():
    sender = shoestring.Sender(max_bytes=60)
    packet = sender.pack([normal(0, 40)])
    state = sender.save()
    for bad in (b"", packet, state[:-1], state[:50] + b"\xff" + state[51:]):
        with pytest.raises(shoestring.CorruptPacket):
            shoestring.Sender.load(bad)


def test_a_new_budget_keeps_the_residual():
    update = {"w": np.random.default_rng(0).standard_normal((100, 100), np.float32)}
    sender = shoestring.Sender(ratio=100)
    first = shoestring.unpack(sender.pack(update))["w"]
    sender._set_budget(20_000, "fast", {})
    data = sender.pack({"w": np.zeros_like(first)})
    assert 19_000 <= len(data) <= 20_000
    np.testing.assert_allclose(first + shoestring.unpack(data)["w"], update["w"], atol=1e-3)
