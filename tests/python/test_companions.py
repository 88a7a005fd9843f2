"""What travels beside weights: control variates, numbers, some layers, and sparse tensors."""

import numpy as np
import pytest
import torch

import shoestring
from samples import DTYPES, assert_same_bits, normal, snr
from shoestring import Indices, Sparse


def mean_of(packets, weights, base=None, **options):
    total = shoestring.Aggregator(base, **options)
    for data, weight in zip(packets, weights, strict=True):
        total.add(data, weight)
    return total


def test_control_variates_and_numbers_are_averaged_with_the_weights():
    old = {"w": normal(0, 60, 60), "b": normal(1, 60), "c.w": np.zeros((60, 60), np.float32)}
    clients = [
        old | {"w": normal(i, 60, 60), "c.w": normal(i + 5, 60, 60, scale=1e-6)} for i in (2, 3)
    ]
    extras = [
        {"clipped": True, "loss": 1.0, "norms": [1, 2], "site": "a", "odd": [1]},
        {"clipped": False, "loss": 3, "norms": [5, 6], "site": "b", "odd": [1, 2], "mu": 0.1},
    ]
    packets = [
        shoestring.pack(new, old, ratio=4, roles={"c.w": "control_variate"}, extras=own)
        for new, own in zip(clients, extras, strict=True)
    ]
    total = mean_of(packets, (3, 1), old)
    assert total.extras == {"clipped": 0.75, "loss": 1.5, "norms": [2, 3], "mu": 0.1}
    for name in ("w", "c.w"):
        assert snr(0.75 * clients[0][name] + 0.25 * clients[1][name], total.finish()[name]) > 35


def test_a_refused_or_weightless_packet_leaves_the_extras_alone():
    total = mean_of([shoestring.pack([np.ones(2)], extras={"loss": x}) for x in (1, 9)], (1, 0))
    with pytest.raises(shoestring.NonFinite):
        total.add(shoestring.pack([np.full(2, np.nan)], extras={"loss": 5}))
    assert total.extras == {"loss": 1}


@pytest.mark.parametrize(
    ("divisor", "wanted"), [("all", [1, 2, 0]), ("tensor", [2, 4, 0]), ("element", [4, 4, 0])]
)
@pytest.mark.parametrize("form", ["sparse", "selected"])
def test_each_divisor_counts_its_own_senders(divisor, wanted, form):
    """The first sender lists a zero, and the third has nothing to say of this layer."""
    packets = []
    for values, places in (([4, 0, 0], [0, 1]), ([0, 8, 0], [1])):
        dense = np.float32(values)
        array = Sparse(dense[places], np.c_[places], (3,)) if form == "sparse" else dense
        packets.append(shoestring.pack({"w": array, "b": np.array(1)}, policy=Indices(places)))
    third = {"w": np.zeros(3, np.float32)} if divisor == "all" else {}
    packets.append(shoestring.pack({**third, "b": np.array(1)}))
    assert mean_of(packets, (1, 1, 2), divisor=divisor).finish()["w"].tolist() == wanted


@pytest.mark.parametrize("dtype", DTYPES[:-1])
@pytest.mark.parametrize("with_base", [False, True])
def test_a_sparse_tensor_is_exact_under_any_budget(dtype, with_base):
    dense = (np.abs(normal(0, 30, 7, 400, scale=9)) * (normal(1, 30, 7, 400) > 2)).astype(dtype)
    old = {"x": np.ones_like(dense)} if with_base else None
    sender = shoestring.Sender(max_bytes=50_000, policy="uniform8")
    data = sender.pack({"x": Sparse.from_dense(dense)}, old)
    sender.reclaim(data)
    assert shoestring.inspect(data, old).entries[0].codec == "sparse"
    assert_same_bits({"x": shoestring.unpack(data, old)["x"].to_dense()}, {"x": dense})
    assert np.array_equal(mean_of([data], [2], old).finish()["x"], dense)


def test_an_entry_at_one_percent_takes_under_five_and_a_half_bytes():
    dense = normal(0, 1000, 1000) * (np.random.default_rng(1).random((1000, 1000)) < 0.01)
    sparse = Sparse.from_dense(dense)
    for data in (shoestring.pack([sparse]), shoestring.pack([dense], policy="nonzero")):
        assert len(data) <= 5.1 * len(sparse.values)
    assert shoestring.Policy().estimate([sparse]) == len(shoestring.pack([sparse]))


def test_a_huge_sparse_tensor_is_never_made_dense():
    sparse = Sparse(np.float32([1, np.nan]), np.array([[10**8, 5], [3, 10**8]]), (10**9, 10**9))
    data = shoestring.pack([sparse])
    (found,) = shoestring.unpack(data)
    assert found.indices.tolist() == [[3, 10**8], [10**8, 5]]
    assert np.array_equal(found.values, [np.nan, 1], equal_nan=True)
    with pytest.raises(shoestring.Unsupported, match="max_decoded_bytes"):
        shoestring.Aggregator().add(data)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_torchs_sparse_tensors_go_both_ways():
    table = torch.nn.Embedding(50, 4, sparse=True)
    table(torch.tensor([7, 3, 7])).sum().backward()
    new = {
        "hybrid": table.weight.grad,
        "csr": torch.eye(5, dtype=torch.bfloat16).to_sparse_csr(),
        "none": torch.zeros(0, 3).to_sparse(),
    }
    for options in ({"framework": "torch"}, {"base": new}):
        found = shoestring.unpack(shoestring.pack(new, options.get("base")), **options)
        for name, tensor in new.items():
            assert found[name].layout == torch.sparse_coo
            assert torch.equal(found[name].to_dense(), tensor.to_dense())


@pytest.mark.parametrize(
    ("indices", "words"),
    [
        ([[0], [3]], "within its shape"),
        ([[1], [1]], "'x'.* twice"),
        ([[0]], "a row of"),
        ([[0.5], [1]], "whole"),
    ],
)
def test_bad_coordinates_are_refused(indices, words):
    with pytest.raises(shoestring.Error, match=words):
        shoestring.pack({"x": Sparse(np.ones(2), np.array(indices), (3,))})
