"""A Base serves wherever its tensors would, as they were when it was made."""

import copy
import pickle

import numpy as np
import pytest
import torch

import shoestring
from samples import assert_same_bits, copied, model_pair


def tied_model():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(80, 80), torch.nn.BatchNorm1d(80), torch.nn.Linear(80, 80)
    ).bfloat16()
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("options", [{}, {"ratio": 20}, {"policy": "topk(0.1)+fp16"}])
def test_every_call_gives_what_it_does_with_the_plain_tensors(options, as_list):
    old, new = (list(model.values()) if as_list else model for model in model_pair())

    def results(base):
        packet = shoestring.pack(new, base, **options)
        total = shoestring.Aggregator(base)
        total.add(packet)
        return (
            packet,
            shoestring.Sender(**options).pack(new, base),
            shoestring.inspect(packet, base),
            shoestring.fingerprint(shoestring.unpack(packet, base)),
            shoestring.fingerprint(total.finish()),
            shoestring.Policy("fp16").estimate(new, base),
        )

    assert results(shoestring.Base(old)) == results(old)


@pytest.mark.parametrize(
    "clone", [lambda base: base, copy.deepcopy, lambda base: pickle.loads(pickle.dumps(base))]
)
def test_it_stays_behind_while_a_torch_model_trains(clone):
    model = tied_model()
    old, base = copy.deepcopy(model.state_dict()), clone(shoestring.Base(model.state_dict()))
    with torch.no_grad():
        model[0].weight.add_(0.25)
    packet = shoestring.pack(model.state_dict(), base)
    assert packet == shoestring.pack(model.state_dict(), old)
    received = shoestring.unpack(packet, base)
    assert torch.equal(received["0.weight"], model[0].weight)
    assert received["0.weight"].data_ptr() == received["2.weight"].data_ptr()


def test_writing_to_a_result_leaves_it_alone():
    old, _ = model_pair()
    base = shoestring.Base(old)
    packet = shoestring.pack(copied(old), base)
    for values in *shoestring.unpack(packet, base).values(), *base.tensors.values():
        values[...] = 1
    assert_same_bits(shoestring.unpack(packet, base), old)
    assert_same_bits(base.tensors, old)
    assert shoestring.fingerprint(base) == shoestring.fingerprint(old)


def test_misuse_is_named():
    old, new = model_pair()
    with pytest.raises(shoestring.WrongBase):
        shoestring.unpack(shoestring.pack(new, old), shoestring.Base(new))
    with pytest.raises(shoestring.Error, match="not Base"):
        shoestring.apply(shoestring.pack(new, old), shoestring.Base(old))
    with pytest.raises(shoestring.Error, match=r"tensors must .* not ndarray"):
        shoestring.Base(np.zeros(3))
