"""One source and many replicas."""

import itertools
import pickle
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import shoestring
from samples import assert_same_bits, copied, model_pair, nbytes, normal, snr


def walk(steps, scale=1e-5, dtype=ml_dtypes.bfloat16):
    """The first model and one for each step, with tied weights, a variance and a counter."""
    weight, bias = normal(0, 60, 80, scale=0.02), normal(1, 80)
    for step in range(steps + 1):
        narrow = weight.astype(dtype)
        yield {
            "in": narrow,
            "b": bias,
            "bn.running_var": bias**2,
            "out": narrow,
            "t": np.array(step),
        }
        weight = weight + normal(2 * step + 2, 60, 80, scale=scale)
        bias = bias + (np.arange(80) == step % 80).astype(np.float32) / 8


def test_with_no_budget_the_replica_is_the_model():
    first, *models = walk(5)
    publisher = shoestring.Publisher(first)
    receiver = first
    for model in models:
        patch = publisher.publish(model, extras={"step": 7})
        assert len(patch) < nbytes(model) / 10
        receiver = shoestring.unpack(patch, receiver)
        assert_same_bits(receiver, model)
        assert_same_bits(publisher.replica, model)
        assert publisher.fingerprint == shoestring.fingerprint(model)
    (full,) = publisher.catch_up(None)
    assert shoestring.inspect(full).extras == shoestring.inspect(patch).extras == {"step": 7}


@pytest.mark.parametrize("error_feedback", [False, True])
def test_receivers_that_drop_and_repeat_patches_end_as_the_replica(error_feedback):
    random = np.random.default_rng(0)
    first, *models = walk(1000, scale=1e-3)
    publisher = shoestring.Publisher(first, ratio=30, error_feedback=error_feedback, history=4)
    receivers = [copied(first) for _ in range(4)]
    receivers[0]["out"] = receivers[0]["in"]
    full_copies = []

    def catch_up(receiver):
        for packet in publisher.catch_up(shoestring.fingerprint(receiver)):
            full_copies.append(shoestring.inspect(packet).base_fingerprint is None)
            shoestring.apply(packet, receiver)

    for before, model in itertools.pairwise([first, *models]):
        if error_feedback:
            now = publisher.replica
            patch = publisher.publish(
                {name: now[name] + (model[name] - before[name]) for name in now}
            )
        else:
            patch = publisher.publish(model)
        assert len(patch) <= nbytes(model) / 30
        for receiver, loss in zip(receivers, (0.05, 0.2, 0.5, 0.9), strict=True):
            for _ in range(0 if random.random() < loss else random.choice([1, 1, 2])):
                try:
                    shoestring.apply(patch, receiver)
                except shoestring.WrongBase:
                    catch_up(receiver)
    for receiver in receivers:
        catch_up(receiver)
        assert_same_bits(receiver, publisher.replica)
    assert set(full_copies) == {False, True}


def test_a_missed_or_repeated_patch_is_refused_and_can_be_made_up():
    first, second, third = walk(2)
    publisher = shoestring.Publisher(first)
    patches = [publisher.publish(second), publisher.publish(third)]
    live = copied(first)
    with pytest.raises(shoestring.WrongBase):
        shoestring.apply(patches[1], live)
    assert_same_bits(live, first)
    assert publisher.catch_up(shoestring.fingerprint(live)) == patches
    shoestring.apply(patches[0], live)
    with pytest.raises(shoestring.WrongBase):
        shoestring.apply(patches[0], live)
    assert_same_bits(live, second)
    assert publisher.catch_up(shoestring.fingerprint(live)) == patches[1:]
    assert publisher.catch_up(shoestring.fingerprint(third)) == []


@pytest.mark.parametrize("history", [0, 3, 64])
@pytest.mark.parametrize("scale", [1e-5, 1e-3])
def test_catch_up_is_the_smaller_of_patches_and_a_full_copy(history, scale):
    models = list(walk(8, scale))
    publisher = shoestring.Publisher(models[0], history=history)
    patches = [publisher.publish(model) for model in models[1:]]
    full = publisher.catch_up(None)
    assert publisher.catch_up("0" * 16) == full
    assert_same_bits(shoestring.unpack(full[0]), models[-1])
    for step, model in enumerate(models):
        missed = patches[step:]
        are_better = len(missed) <= history and sum(map(len, missed)) <= len(full[0])
        assert publisher.catch_up(shoestring.fingerprint(model)) == (missed if are_better else full)


def test_history_never_outweighs_the_model_by_much():
    publisher = shoestring.Publisher([normal(0, 100_000)], history=1000)
    for seed in range(1, 12):
        publisher.publish([normal(seed, 100_000)])
    assert len(publisher.save()) < 2.2 * 400_000


def test_without_feedback_the_replica_closes_in_on_a_fixed_model():
    new, old = model_pair()
    publisher = shoestring.Publisher(old, ratio=30)
    for _ in range(12):
        publisher.publish(new)
    assert snr(new["fc.weight"], publisher.replica["fc.weight"], old["fc.weight"]) > 40


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_feedback_gets_small_updates_of_the_replica_through(dtype):
    start, step = np.zeros((50, 60), dtype), normal(0, 50, 60, scale=0.01)

    def reached(error_feedback):
        publisher = shoestring.Publisher([start], bits=1, error_feedback=error_feedback)
        for _ in range(30):
            publisher.publish([(publisher.replica[0] + step).astype(dtype)])
        return snr(30 * step, publisher.replica[0])

    assert reached(False) + 10 < reached(True)


@pytest.mark.parametrize(
    "setting",
    [{}, {"ratio": 20}, {"snr": 10, "error_feedback": True}, {"policy": "topk(0.1)", "history": 2}],
    ids=str,
)
@pytest.mark.parametrize(
    "revive",
    [lambda p: shoestring.Publisher.load(p.save()), lambda p: pickle.loads(pickle.dumps(p))],
)
def test_a_loaded_publisher_goes_on_as_the_saved_one(setting, revive):
    first, *models = walk(6, 1e-3)
    publisher = shoestring.Publisher(first, **setting)
    for model in models[:2]:
        publisher.publish(model)
    stale = publisher.fingerprint
    publisher.publish(models[2], extras={"step": 3})
    loaded = revive(publisher)
    assert loaded.catch_up(stale) == publisher.catch_up(stale)
    assert loaded.catch_up(None) == publisher.catch_up(None)
    assert [loaded.publish(m) for m in models[3:]] == [publisher.publish(m) for m in models[3:]]
    assert loaded.save() == publisher.save()


def test_damaged_or_foreign_states_are_refused():
    saved = shoestring.Publisher([np.ones(3)]).save()
    for bad in (saved[:-1], b"", shoestring.Sender().save(), saved[:9] + b"x" + saved[10:]):
        with pytest.raises(shoestring.CorruptPacket):
            shoestring.Publisher.load(bad)


def test_the_replica_is_a_copy_in_the_framework_of_the_first_model():
    live = {"w": torch.ones(4, dtype=torch.bfloat16)}
    publisher = shoestring.Publisher(live)
    live["w"] += 1
    publisher.replica["w"] += 2
    loaded = shoestring.Publisher.load(publisher.save(), framework="torch")
    for each in (publisher, loaded, pickle.loads(pickle.dumps(publisher))):
        assert torch.equal(each.replica["w"], torch.ones(4, dtype=torch.bfloat16))


def test_a_tensor_that_is_left_out_follows_its_tie():
    first, second = walk(1, 1e-3)
    publisher = shoestring.Publisher.load(shoestring.Publisher(first, ratio=4).save())
    shoestring.apply(publisher.publish({"out": second["out"]}), first)
    assert_same_bits(first, publisher.replica)
    assert snr(second["in"], first["in"]) > 30


@pytest.mark.parametrize("error_feedback", [False, True])
def test_a_part_of_the_model_sets_the_cap_and_the_rest_stays(error_feedback):
    new, old = model_pair()
    publisher = shoestring.Publisher(old, ratio=10, error_feedback=error_feedback)
    publisher.publish(new)
    old = publisher.replica
    patch = publisher.publish({"conv.weight": new["conv.weight"]})
    assert len(patch) <= new["conv.weight"].nbytes / 10
    assert_same_bits(shoestring.unpack(patch, old), publisher.replica)
    assert np.array_equal(publisher.replica["fc.weight"], old["fc.weight"])


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"other": np.ones(1)}, shoestring.WrongBase),
        ({"fc.bias": np.ones(3, np.float32)}, shoestring.WrongBase),
        ({"fc.bias": np.full(200, np.nan, np.float32)}, shoestring.NonFinite),
    ],
)
def test_a_refused_model_changes_nothing(change, error):
    new, old = model_pair()
    publisher = shoestring.Publisher(old, ratio=20, error_feedback=True)
    publisher.publish(new)
    before = publisher.save()
    with pytest.raises(error):
        publisher.publish(new | change)
    assert publisher.save() == before


def test_mistaken_arguments_are_named():
    with pytest.raises(shoestring.Error, match="history"):
        shoestring.Publisher([], history=-1)
    with pytest.raises(shoestring.Error, match="at most one"):
        shoestring.Publisher([], ratio=2, bits=1)
    with pytest.raises(shoestring.Error, match=r"shoestring\.fingerprint"):
        shoestring.Publisher([]).catch_up({"w": np.ones(3)})


def test_the_example_recovers_its_unlucky_worker():
    example = Path(__file__).parents[2] / "examples" / "own_transport.py"
    shown = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True)
    assert "worker 2 refused it, and was sent 4 to catch up" in shown.stdout
    assert "All 3 workers hold the replica" in shown.stdout
