"""Inputs on which FL4Health's packers go wrong, and what is right."""

import numpy as np
import pytest
import torch

from samples import normal
from shoestring import Error, fl4health

WEIGHTS = [normal(0, 2, 3), normal(1, 1)]
BIT = fl4health.ParameterPackerWithClippingBit()
CONSTRAINT = fl4health.ParameterPackerAdaptiveConstraint()
NAMES = fl4health.ParameterPackerWithLayerNames()
COO = fl4health.SparseCooParameterPacker()
VARIATES = fl4health.ParameterPackerWithControlVariates


def coo_parts():
    parts = zip(*map(COO.extract_coo_info_from_dense, WEIGHTS), strict=True)
    return [*map(list, parts), ["a", "b"]]


@pytest.mark.parametrize(
    "call",
    [
        lambda: VARIATES(-1),
        lambda: VARIATES(1).pack_parameters(WEIGHTS, WEIGHTS),
        lambda: VARIATES(5).unpack_parameters(WEIGHTS + WEIGHTS),
    ],
)
def test_k1_the_split_is_checked(call):
    with pytest.raises(Error):
        call()


def test_k2_counts_and_names_are_checked_both_ways():
    for names in (["a"], ["a", "a"]):
        with pytest.raises(Error, match="name"):
            NAMES.pack_parameters(WEIGHTS, names)
        with pytest.raises(Error, match="name"):
            NAMES.unpack_parameters([*WEIGHTS, np.array(names)])
    with pytest.raises(TypeError):
        NAMES.pack_parameters(WEIGHTS, "ab")

    for short in range(4):
        parts = coo_parts()
        parts[short].pop()
        with pytest.raises(Error):
            COO.pack_parameters(parts[0], tuple(parts[1:]))
    values, *rest = coo_parts()
    packed = COO.pack_parameters(values, tuple(rest))
    for bad in (packed[1:], [packed[1], packed[0], *packed[2:]]):
        with pytest.raises(Error):
            COO.unpack_parameters(bad)


@pytest.mark.parametrize("packer", [BIT, CONSTRAINT, NAMES, COO])
def test_k3_a_missing_or_foreign_trailer_is_refused(packer):
    other = (
        NAMES.pack_parameters([], []) if packer in (BIT, CONSTRAINT) else BIT.pack_parameters([], 1)
    )
    for packed in ([], WEIGHTS, other):
        with pytest.raises(Error):
            packer.unpack_parameters(packed)


@pytest.mark.parametrize(
    ("packer", "extra"), [(BIT, 0.5), (NAMES, ["a", "b"]), (VARIATES(2), []), (COO, ([], [], []))]
)
def test_k4_an_array_is_no_list(packer, extra):
    with pytest.raises(TypeError, match="list of arrays"):
        packer.pack_parameters(np.array([1, 2]), extra)


def test_k5_trailers_have_one_dtype():
    assert NAMES.pack_parameters([], [])[-1].dtype.kind == "U"
    with pytest.raises(Error, match="NUL"):
        NAMES.pack_parameters(WEIGHTS, ["a", "b\0"])
    for bit in (1, True, np.float32(1)):
        assert BIT.pack_parameters([], bit)[-1].dtype == np.float64
    with pytest.raises(TypeError):
        BIT.pack_parameters([], None)


def test_k6_any_tensor_has_coordinates():
    values, indices, shape = COO.extract_coo_info_from_dense(torch.tensor(2.0, requires_grad=True))
    assert (values.tolist(), indices.shape, shape.tolist()) == ([2], (1, 0), [])
    assert COO.unpack_parameters(COO.pack_parameters([values], ([indices], [shape], ["x"])))[1][
        2
    ] == ["x"]
    values, indices, _ = COO.extract_coo_info_from_dense(torch.tensor([0, 1.5]).bfloat16())
    assert (values.dtype.name, indices.tolist()) == ("bfloat16", [[1]])
