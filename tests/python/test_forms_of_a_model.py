"""One model is one base, with or without its wrappers, its ties and its names."""

import pickle

import numpy as np
import pytest

import shoestring
from samples import assert_same_bits, copied, normal


def tied(seed):
    embed = normal(0, 300, 64) + normal(seed + 5, 300, 64, scale=0.01)
    return {"embed": embed, "mid": normal(1, 64, 64) + np.float32(seed), "head": embed}


def without(name):
    return lambda model: {own: x for own, x in model.items() if own != name}


def prefixed(prefix, form=dict):
    return lambda model: {prefix + name: x for name, x in form(model).items()}


FORMS = {
    "live": dict,
    "cloned": copied,
    "saved": without("head"),
    "saved by its head": without("embed"),
    "under DDP": prefixed("module."),
    "compiled and saved": prefixed("_orig_mod.", without("head")),
}


# Two that were saved under different names have nothing to tell that these are one tensor.
PAIRS = [
    (one, other)
    for one in FORMS
    for other in FORMS
    if "saved" not in one or "saved" not in other or ("head" in one) == ("head" in other)
]


@pytest.mark.parametrize(("sender", "receiver"), PAIRS)
def test_every_form_takes_the_packets_of_every_other(sender, receiver):
    data = shoestring.pack(FORMS[sender](tied(1)), FORMS[sender](tied(0)))
    old, wanted = FORMS[receiver](tied(0)), FORMS[receiver](tied(1))
    found = shoestring.unpack(data, old)
    assert_same_bits({name: found[name] for name in wanted}, wanted)

    total = shoestring.Aggregator(old)
    total.add(data)
    assert_same_bits(total.finish(), wanted)
    shoestring.apply(data, old)
    assert_same_bits(old, wanted)
    with pytest.raises(shoestring.WrongBase, match="values"):
        shoestring.apply(data, old)


@pytest.mark.parametrize(("model", "base"), PAIRS)
def test_every_form_is_packed_against_every_other(model, base):
    new, old = FORMS[model](tied(1)), FORMS[base](tied(0))
    found = shoestring.unpack(shoestring.Sender().pack(new, old), old)
    assert_same_bits(found, new)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_follows_a_publisher(form):
    publisher, worker = shoestring.Publisher(tied(0)), FORMS[form](tied(7))
    shoestring.apply(*publisher.catch_up(None), worker)
    shoestring.apply(publisher.publish(FORMS[form](tied(1))), worker)
    assert_same_bits(worker, FORMS[form](tied(1)))


@pytest.mark.parametrize("layer", ["weight", "head.weight"])
def test_a_copy_of_a_network_is_no_tie(layer):
    old = normal(0, 9, 9)
    data = shoestring.pack({f"online.{layer}": old + 1}, {f"online.{layer}": old})
    with pytest.raises(shoestring.WrongBase, match=f"'target.{layer}' was not in"):
        shoestring.apply(data, {f"online.{layer}": old.copy(), f"target.{layer}": old.copy()})


def test_a_list_is_its_state_dict_in_order():
    new, old = without("head")(tied(1)), without("head")(tied(0))
    shoestring.apply(
        shoestring.pack([*new.values()][::-1], [*old.values()][::-1]), dict(reversed(old.items()))
    )
    assert_same_bits(old, new)


def test_a_tie_that_the_packet_breaks_is_refused_where_it_has_one_name():
    data = shoestring.pack(tied(1) | {"head": tied(2)["head"]}, tied(0))
    saved = without("head")(tied(0))
    assert np.array_equal(shoestring.unpack(data, saved)["head"], tied(2)["head"])
    for use in (shoestring.Aggregator(saved).add, lambda packet: shoestring.apply(packet, saved)):
        with pytest.raises(shoestring.WrongBase, match="'head' are one tensor"):
            use(data)
    assert_same_bits(saved, without("head")(tied(0)))


def test_more_names_for_a_base_tensor_count_against_the_limit():
    old = {"w": normal(0, 1000)}
    data = shoestring.pack(dict.fromkeys(["w", *"abcdefgh"], old["w"] + 1), old)
    with pytest.raises(shoestring.Unsupported, match="over the limit"):
        shoestring.unpack(data, old, max_decoded_bytes=30_000)


@pytest.mark.parametrize("form", ["live", "cloned"])
@pytest.mark.parametrize(("budget", "times"), [({"ratio": 20}, 20), ({"bits": 2}, 16)])
def test_ties_count_once_in_a_budget(form, budget, times):
    new, old = FORMS[form](tied(1)), FORMS[form](tied(0))
    cap = (new["embed"].nbytes + new["mid"].nbytes) / times
    packets = (
        shoestring.pack(new, old, **budget),
        shoestring.Sender(**budget).pack(new, old),
        shoestring.Publisher(old, **budget).publish(new),
    )
    assert all(0.95 * cap <= len(data) <= cap for data in packets)


def test_ties_are_held_once():
    once = tied(0)["embed"].nbytes + tied(0)["mid"].nbytes
    publisher = shoestring.Publisher(tied(0), ratio=50, error_feedback=True)
    assert len(publisher.save()) < 1.05 * once
    publisher.publish(tied(1))
    assert len(pickle.loads(pickle.dumps(publisher)).save()) < 2.1 * once
    assert np.shares_memory(*map(publisher.replica.get, ("embed", "head")))

    sender = shoestring.Sender(ratio=50)
    found = shoestring.unpack(sender.pack(tied(1), tied(0)), tied(0))
    assert np.shares_memory(found["embed"], found["head"])
    assert len(shoestring.Sender.load(sender.save()).save()) < 1.05 * once


def test_tensors_that_are_equal_by_chance_do_not_share_memory():
    old = {"a": np.zeros(3), "b": np.zeros(3)}
    found = shoestring.unpack(shoestring.pack({"a": np.ones(3), "b": np.ones(3)}, old), old)
    assert not np.shares_memory(found["a"], found["b"])


def test_tied_tensors_may_part_and_each_is_then_owed_its_own():
    publisher, worker = shoestring.Publisher(tied(0)), copied(tied(0))
    apart = tied(1) | {"head": tied(2)["head"]}
    shoestring.apply(publisher.publish(apart), worker)
    assert_same_bits(worker, apart)
    assert_same_bits(shoestring.Publisher.load(publisher.save()).replica, apart)

    sender, sent = shoestring.Sender(ratio=30), dict.fromkeys(apart, 0)
    updates = [tied(1), apart, without("head")(tied(3))]
    for update in updates:
        for name, x in shoestring.unpack(sender.pack(update)).items():
            sent[name] += x
        sender = shoestring.Sender.load(sender.save())
    for _ in range(60):
        for name, x in shoestring.unpack(
            sender.pack({n: np.zeros_like(x) for n, x in apart.items()})
        ).items():
            sent[name] += x
    for name, total in sent.items():
        np.testing.assert_allclose(total, sum(each.get(name, 0) for each in updates), atol=1e-3)
