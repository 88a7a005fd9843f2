"""Small inputs that have broken other tools."""

import ml_dtypes
import numpy as np
import pytest
import torch
import xxhash

import shoestring
from samples import assert_same_bits, model_pair, normal, snr

BUDGETS = [{}, {"max_bytes": 200}, {"snr": 3}]


@pytest.mark.parametrize("base", [None, {"steps": np.array(7)}])
def test_counters_at_100_and_200_average_to_150(base):
    total = shoestring.Aggregator(base)
    for steps in (100, 200):
        total.add(shoestring.pack({"steps": np.array(steps)}, base, max_bytes=100))
    assert_same_bits(total.finish(), {"steps": np.array(150)})


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("with_base", [False, True])
def test_scalar_and_empty_shapes_come_back(budget, with_base):
    shapes = [(), (0,), (1,), (0, 3)]
    new = [np.ones(shape, np.float32) for shape in shapes]
    base = [np.zeros(shape, np.float32) for shape in shapes] if with_base else None
    data = shoestring.Sender(**budget).pack(new, base)
    total = shoestring.Aggregator(base)
    total.add(data)
    for found in (shoestring.unpack(data, base), total.finish()):
        assert [array.shape for array in found] == shapes


@pytest.mark.parametrize("name", ["bn.running_var", "exp_avg_sq"])
def test_a_variance_is_never_stepped_below_zero(name):
    # Most values fall by 0.02 and so set the step; those that start at 0.01 would overshoot.
    old = {name: np.tile(np.float32([0.01, 1, 1, 1]), 5000)}
    new = {name: np.maximum(old[name] - 0.02 + normal(0, 20_000, scale=0.001), 0)}
    raised = 0
    for cap in range(500, 8000, 500):
        data = shoestring.Sender(max_bytes=cap).pack(new, old)
        total = shoestring.Aggregator(old)
        total.add(data, 0.3)
        found = shoestring.unpack(data, old)[name]
        assert min(found.min(), total.finish()[name].min()) >= 0
        raised += (found == 0).sum()
    assert raised > 0


def test_a_bfloat16_gradient_keeps_its_residual_in_float32():
    sender = shoestring.Sender(snr=3)
    gradient = torch.from_numpy(normal(0, 4, 4)).bfloat16()
    sent = torch.zeros(4, 4, dtype=torch.float64)
    for _ in range(2000):
        (found,) = shoestring.unpack(sender.pack([gradient]), framework="torch")
        assert found.dtype == torch.bfloat16
        sent += found
    # A residual in bfloat16 would let the sum drift by about 2^-9 of itself, or 54 dB.
    assert snr(2000 * gradient.double().numpy(), sent.numpy()) > 62


@pytest.mark.parametrize("budget", [*BUDGETS, {"ratio": 2}, {"bits": 8}])
def test_half_precision_ones_stay_ones(budget):
    ones = {"w": np.ones((5, 10), np.float16)}
    assert_same_bits(shoestring.unpack(shoestring.pack(ones, **budget)), ones)


def test_a_tensor_of_over_two_gibibytes_round_trips():
    huge = np.zeros(2**31 + 1, np.uint8)
    places = [0, 2**20, 2**31 - 1, 2**31]
    huge[places] = [1, 2, 3, 4]
    (found,) = shoestring.unpack(shoestring.pack([huge]))
    assert found.shape == huge.shape
    assert found[places].tolist() == [1, 2, 3, 4]
    assert np.count_nonzero(found) == 4


def test_an_update_whose_second_tensor_is_unreadable_does_not_count():
    good, other = ({"a": normal(seed, 999), "b": normal(seed + 1, 999)} for seed in (0, 2))
    data = shoestring.pack(other, bits=2)
    body = data[:-108] + b"\xff" * 100
    total = shoestring.Aggregator()
    total.add(shoestring.pack(good))
    with pytest.raises(shoestring.CorruptPacket, match="tensor 'b' cannot be read"):
        total.add(body + xxhash.xxh3_64_intdigest(body).to_bytes(8, "little"))
    assert_same_bits(total.finish(), good)


def test_a_patch_out_of_turn_is_refused_and_the_replica_catches_up():
    versions = [{"w": normal(seed, 99, dtype=ml_dtypes.bfloat16)} for seed in range(3)]
    first, second = (shoestring.pack(versions[i + 1], versions[i]) for i in range(2))
    replica = {"w": versions[0]["w"].copy()}
    with pytest.raises(shoestring.WrongBase):
        shoestring.unpack(second, replica)
    assert_same_bits(replica, versions[0])
    replica = shoestring.unpack(first, replica)
    with pytest.raises(shoestring.WrongBase):
        shoestring.unpack(first, replica)
    assert_same_bits(shoestring.unpack(second, replica), versions[2])


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_saving_and_loading_halfway_changes_no_bit(dtype):
    def run(pause):
        sender, packets = shoestring.Sender(ratio=100), []
        for step in range(6):
            if step == pause:
                sender = shoestring.Sender.load(sender.save())
            packets.append(sender.pack(*model_pair(step, dtype)))
        return packets, sender.save()

    assert run(pause=3) == run(pause=None)


def test_a_constant_update_below_the_step_gets_through_new_clients():
    model = {"loud": np.zeros(4000, np.float32), "quiet": normal(0, 1000)}
    start, state, arrived = model["quiet"], shoestring.Sender(bits=2).save(), []
    for step in range(200):
        client = shoestring.Sender.load(state)
        trained = {"loud": model["loud"] + normal(step, 4000), "quiet": model["quiet"] + 0.05}
        model = shoestring.unpack(client.pack(trained, model), model)
        state = client.save()
        arrived.append(np.mean(model["quiet"] - start))
    assert arrived[0] == 0
    assert arrived[-1] == pytest.approx(200 * 0.05, rel=0.1)
