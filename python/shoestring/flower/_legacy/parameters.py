"""The legacy API's list of tensors, as the arrays of a record and back."""

from collections.abc import Mapping
from typing import TypeVar

from flwr.common import Array, EvaluateIns, FitIns, Parameters

from shoestring.flower._wire.records import NUMPY, make_array

Ins = TypeVar("Ins", FitIns, EvaluateIns)  # instructions, which hold parameters


def from_parameters(parameters: Parameters) -> dict[str, Array]:
    """Names the legacy API's tensors by position, as Flower does."""
    stype = parameters.tensor_type
    return {str(i): make_array("", (), stype, data) for i, data in enumerate(parameters.tensors)}


def to_parameters(arrays: Mapping[str, Array]) -> Parameters:
    """Lists the arrays' bytes in order, and drops their names."""
    stype = next((array.stype for array in arrays.values()), NUMPY)
    return Parameters([array.data for array in arrays.values()], stype)
