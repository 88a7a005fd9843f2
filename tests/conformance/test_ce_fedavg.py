"""CE-FedAvg's sparsification, index code, quantizers and whole updates."""

import numpy as np

import shoestring
from shoestring import _core
from vectors import assert_identical, each, floats, tensor


def through(arrays, policy):
    return shoestring.unpack(shoestring.pack(arrays, policy=policy))


def coded(values, recipe, side_size):
    """The side information and the codes, which end the one entry of a packet, and their values."""
    data = shoestring.pack([values], policy=recipe)
    payload = data[-8 - len(values) - side_size : -8]
    return payload[:side_size], list(payload[side_size:]), shoestring.unpack(data)[0]


def assert_keeps(found, case):
    assert np.flatnonzero(found).tolist() == case["indices"]
    assert_identical(found.ravel()[case["indices"]], floats(case["values"]))


@each("sparsify", "flatten")
def test_one_tensor_is_sparsified(case):
    assert_keeps(
        through([floats(case["input"], case["shape"])], f"topk(drop={case['s']})")[0], case
    )


@each("sparsify", "model")
def test_a_model_keeps_its_vectors_whole(case):
    arrays = [floats(part["input"], part["shape"]) for part in case["tensors"]]
    found = through(arrays, f"topk(drop={case['s']}, matrices)")
    for array, part in zip(found, case["tensors"], strict=True):
        assert_keeps(array, part)
        assert_identical(array, floats(part["dense"], part["shape"]))


@each("golomb")
def test_indices_have_the_same_bits(case):
    stream = bytes.fromhex(case["hex"])
    assert _core.to_golomb(case["indices"], case["s"]) == (stream, case["nbits"], case["bstar"])
    assert "".join(f"{byte:08b}" for byte in stream)[: case["nbits"]] == case["bits"]
    assert _core.from_golomb(stream, len(case["indices"]), case["s"]) == case["indices"]


@each("golomb", "bstar_table")
def test_the_code_follows_the_share_dropped(case):
    assert _core.to_golomb([], case["s"])[2] == case["bstar"]


@each("uniform_quant")
def test_the_uniform_quantizer(case):
    values = floats(case["input"])
    side, codes, found = coded(values, "signsplit8(upstream)", 16)
    assert codes == case["codes"]
    assert side == floats([case[k] for k in ("neg_min", "neg_max", "pos_min", "pos_max")]).tobytes()
    np.testing.assert_allclose(found, case["dequantized"], 0, 1e-6 * np.abs(values).max())


@each("exp_quant")
def test_the_exponential_quantizer(case):
    side, codes, found = coded(floats(case["input"]), "exp8(upstream)", 16)
    assert codes == case["codes"]
    np.testing.assert_allclose(np.frombuffer(side)[1], np.float32(case["base"]), 2.5e-7)
    np.testing.assert_allclose(found, case["dequantized"], 4e-5, 0)


def weights_of(case):
    return [tensor(fields) for layer in case["deltas"] for fields in layer]


def recipe_of(case):
    return f"topk(drop={case['s']}, matrices, upstream)+signsplit8(upstream)"


def assert_weights(found, case):
    outputs = [tensor(fields) for layer in case["output"] for fields in layer]
    for got, sent, wanted, kept in zip(found, weights_of(case), outputs, case["kept"], strict=True):
        assert (got.shape, np.flatnonzero(got).tolist()) == (wanted.shape, kept)
        np.testing.assert_allclose(got, wanted, 0, 1e-6 * np.abs(sent).max())


@each("fedavg_pipeline", "fedavg")
def test_a_fedavg_update(case):
    assert_weights(through(weights_of(case), recipe_of(case)), case)


@each("fedavg_pipeline", "ce_fedavg")
def test_a_ce_fedavg_update(case):
    weights = weights_of(case)
    recipes = [recipe_of(case)] * len(weights) + [
        "exp8(upstream)" if owner < 0 else f"like({owner})+exp8(upstream)"
        for owner in case["optim_owner"]
    ]
    found = through([*weights, *map(tensor, case["optim_deltas"])], shoestring.ByName(recipes))
    assert_weights(found[: len(weights)], case)
    for got, wanted in zip(found[len(weights) :], map(tensor, case["optim_output"]), strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, 4e-5 if got.dtype.kind == "f" else 0, 0)
