"""A record's arrays as named tensors, whatever layout they came in."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from flwr.common import Array

from shoestring import Error, Sparse
from shoestring._views import is_packable
from shoestring.fl4health import ParameterPackerWithLayerNames, SparseCooParameterPacker
from shoestring.flower._wire.records import to_array, view_values
from shoestring.flower._wire.tensors import Tensors, Values

# "layers" and "coo" are FL4Health's lists, of dense and of sparse tensors. Each ends in an array
# of the tensors' names.
Form: TypeAlias = Literal["named", "list", "layers", "coo"]
Item: TypeAlias = Values | Sparse | Array  # an Array holds something other than numbers


@dataclass(frozen=True)
class ModelArrays:
    """A record's items by name and in order, and the form in which the record lays them out."""

    form: Form
    items: dict[str, Item]

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "ModelArrays":
        """Recognizes the form of a record's arrays, and views their values without a copy."""
        views = {name: view_values(array) for name, array in arrays.items()}
        is_list = list(arrays) == _positions(len(arrays))
        listed = [values for values in views.values() if values is not None]
        if is_list and len(listed) == len(arrays) and (named := _read_fl4health_list(listed)):
            return named
        items = {
            name: values if values is not None and _is_tensor(values) else arrays[name]
            for name, values in views.items()
        }
        return cls("list" if is_list else "named", items)

    def to_arrays(self) -> dict[str, Array]:
        """Serializes the items as the arrays of a record, laid out in their form."""
        items = list(self.items.values())
        if self.form == "coo":
            sparse = [item for item in items if isinstance(item, Sparse)]
            places = [s.indices for s in sparse], [np.array(s.shape, np.int64) for s in sparse]
            packer, values = SparseCooParameterPacker(), [s.values for s in sparse]
            items = list(packer.pack_parameters(values, (*places, list(self.items))))
        elif self.form == "layers":
            items.append(np.array(list(self.items), np.str_))
        return {
            key: to_array(item) if isinstance(item, np.ndarray) else item
            for key, item in zip(self.record_keys, items, strict=True)
        }

    @property
    def tensors(self) -> Tensors:
        """The items that are dense tensors."""
        return {name: item for name, item in self.items.items() if isinstance(item, np.ndarray)}

    @property
    def record_keys(self) -> list[str]:
        """The keys that the record has. In FL4Health's forms they are not the items' names."""
        if self.form in ("named", "list"):
            return list(self.items)
        return _positions(len(self.items) * (3 if self.form == "coo" else 1) + 1)

    def fits_its_form(self) -> bool:
        """Whether every item is of a kind that the form can hold."""
        kinds = {"coo": Sparse, "layers": np.ndarray}.get(self.form, (np.ndarray, Array))
        return all(isinstance(item, kinds) for item in self.items.values())


def read_models(records: Iterable[Mapping[str, Array]]) -> list[ModelArrays]:
    """Reads each record. Records that are equal give one and the same object."""
    seen: list[list[tuple[str, str, bytes]]] = []
    distinct, models = [], []
    for arrays in records:
        content = [(name, array.dtype, array.data) for name, array in arrays.items()]
        if content not in seen:
            seen.append(content)
            distinct.append(ModelArrays.from_arrays(arrays))
        models.append(distinct[seen.index(content)])
    return models


def _is_tensor(values: Values) -> bool:
    """Whether a packet gives these values back as they are. It does not record byte order."""
    return is_packable(values.dtype) and values.dtype.isnative


def _read_fl4health_list(arrays: list[Values]) -> ModelArrays | None:
    if not arrays or arrays[-1].dtype.kind != "U":
        return None
    with suppress(Error):
        layers, names = ParameterPackerWithLayerNames().unpack_parameters(arrays)
        if all(map(_is_tensor, layers)):
            return ModelArrays("layers", dict(zip(names, layers, strict=True)))
    with suppress(Error):
        values, (indices, shapes, names) = SparseCooParameterPacker().unpack_parameters(arrays)
        sparse = map(Sparse, values, indices, map(tuple, shapes))
        return ModelArrays("coo", dict(zip(names, sparse, strict=True)))
    return None


def _positions(count: int) -> list[str]:
    return [str(position) for position in range(count)]
