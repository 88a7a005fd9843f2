"""FL4Health's packers."""

import numpy as np

from shoestring import fl4health
from vectors import assert_identical, each, tensor

PACKERS = {
    "clipping_bit": fl4health.ParameterPackerWithClippingBit,
    "adaptive_constraint": fl4health.ParameterPackerAdaptiveConstraint,
    "layer_names": fl4health.ParameterPackerWithLayerNames,
    "sparse_coo": fl4health.SparseCooParameterPacker,
}


def parsed(value):
    if isinstance(value, list):
        return [parsed(item) for item in value]
    if isinstance(value, dict):
        return (
            tensor(value)
            if "dtype" in value
            else tuple(parsed(value[k]) for k in ("indices", "shapes", "names"))
        )
    return value


def assert_same(found, wanted):
    if isinstance(wanted, np.ndarray):
        assert_identical(found, wanted)
    elif isinstance(wanted, list | tuple):
        assert type(found) is type(wanted)
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
    else:
        assert (type(found), found) == (type(wanted), wanted)


@each("packers")
def test_lists_are_packed_and_split(case):
    if case["packer"] == "control_variates":
        packer = fl4health.ParameterPackerWithControlVariates(case["size_of_model_params"])
    else:
        packer = PACKERS[case["packer"]]()
    packed = parsed(case["packed"])
    assert_same(packer.pack_parameters(parsed(case["weights"]), parsed(case["extra"])), packed)
    wanted = parsed(case["unpacked_weights"]), parsed(case["unpacked_extra"])
    assert_same(packer.unpack_parameters(packed), wanted)


@each("packers", "coo_from_dense")
def test_coordinates_are_taken_from_a_dense_tensor(case):
    found = fl4health.SparseCooParameterPacker.extract_coo_info_from_dense(tensor(case["dense"]))
    assert_same(found, tuple(tensor(case[key]) for key in ("values", "indices", "shape")))
