"""The core's arithmetic that the adapters use, against NumPy's."""

import ml_dtypes
import numpy as np
import pytest
import torch

import shoestring
from samples import assert_same_bits, normal
from shoestring import _core
from shoestring._arguments import pack_options, to_budget
from shoestring._arrays import to_core
from shoestring._numerics import average, default_roles, distance

FLOATS = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]


@pytest.mark.parametrize("other_dtype", [*FLOATS, np.int64, np.uint8, bool])
@pytest.mark.parametrize("dtype", FLOATS)
def test_distance_takes_any_two_dtypes_and_strides(dtype, other_dtype):
    one = normal(0, 70, 3000, scale=9).astype(dtype).T
    other = np.abs(normal(1, 3000, 70, scale=9)).astype(other_dtype)
    wanted = np.linalg.norm(one.astype(float) - other.astype(float))
    found = distance({"w": one, "n": np.arange(5)}, {"w": other, "more": np.ones(2)})
    assert found == pytest.approx(wanted, 1e-6)


def test_distance_leaves_out_what_is_not_finite_and_never_overflows():
    assert distance([np.float32([3, np.nan, 4, 1])], [np.float32([0, 1, 0, np.inf])]) == 5
    assert distance([np.array([3e300, 4e300j])]) == pytest.approx(5e300)
    assert distance([np.float32([3e-40, 4e-40])]) == pytest.approx(5e-40, 1e-4)


def test_distance_names_a_tensor_that_has_no_match():
    with pytest.raises(shoestring.Error, match="no tensor 'w'"):
        distance({"w": np.ones(2)}, {})
    with pytest.raises(shoestring.Error, match="'w'"):
        distance({"w": np.ones(2)}, {"w": np.ones(3)})


@pytest.mark.parametrize("dtype", [*FLOATS, np.complex64, np.int32, np.uint8, bool])
def test_an_average_is_the_aggregators(dtype):
    arrays = [np.abs(normal(seed, 5000, scale=20)).round().astype(dtype) for seed in range(3)]
    total = shoestring.Aggregator()
    for array, weight in zip(arrays, (1, 1, 2), strict=True):
        total.add(shoestring.pack({"w": array}), weight)
    assert_same_bits({"w": average(arrays, (1, 1, 2))}, total.finish())


def test_an_average_leaves_out_what_is_not_finite():
    inf = torch.inf
    found = average([torch.tensor([1.0, inf, -inf, 0.1]), torch.tensor([2.0, 7.0, inf, 0.1])])
    assert torch.equal(found, torch.tensor([1.5, 7.0, -inf, 0.1]))
    assert np.signbit(average([np.array([-0.0])] * 3))


@pytest.mark.parametrize(
    ("arrays", "weights"),
    [([], None), ([np.ones(2), np.ones(3)], None), ([np.ones(2)], [0]), ([np.ones(2)], [1, 1])],
)
def test_an_average_refuses_what_has_none(arrays, weights):
    with pytest.raises(shoestring.Error):
        average(arrays, weights)


def test_default_roles_are_those_in_a_packet():
    named = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).state_dict()
    for model in named, list(named.values()):
        entries = shoestring.inspect(shoestring.pack(model)).entries
        assert default_roles(model) == {entry.name: entry.role for entry in entries}
        assert {*default_roles(model).values()} == {"parameter", "buffer"}


def test_a_budget_is_a_value():
    assert to_budget(ratio=7).cap(100) == 14
    assert to_budget(max_bytes="2kB").cap(100) == 2000
    assert not to_budget().is_set
    assert len({to_budget(ratio=7), to_budget(ratio=7.0), to_budget(max_bytes=7)}) == 2


def pack_and_subtract(sums):
    return _core.pack_and_subtract(to_core(sums), pack_options(ratio=20))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_feedback_in_place_gives_a_senders_packet_and_residual(dtype):
    update = {"a": normal(0, 60, 70, dtype=dtype), "b": normal(1, 900, dtype=dtype)}
    update["equal"] = update["a"].copy()
    sums, sender = (
        {name: values.copy() for name, values in update.items()},
        shoestring.Sender(ratio=20),
    )
    assert pack_and_subtract(sums) == sender.pack(update)
    for name, residual in sender._residuals().items():
        np.testing.assert_array_equal(sums.pop(name), residual)
    assert not sums


def test_feedback_in_place_refuses_a_nan_and_changes_nothing():
    sums = [normal(0, 60, 70), np.float32([1, np.nan])]
    before = shoestring.fingerprint(sums)
    with pytest.raises(shoestring.NonFinite, match="'1'"):
        pack_and_subtract(sums)
    assert shoestring.fingerprint(sums) == before


def test_feedback_in_place_refuses_memory_that_it_cannot_use():
    values = normal(0, 60, 70)
    for sums in [values.T], [values.astype(np.float16)], [values, values[3:]]:
        with pytest.raises(shoestring.Error, match=r"row-major|shares memory"):
            pack_and_subtract(sums)
