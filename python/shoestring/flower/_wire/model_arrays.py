"""What the arrays of a message mean: named tensors, whatever layout they came in."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from flwr.common import Array

from shoestring import Error, Sparse, inspect, pack, unpack
from shoestring._views import is_packable
from shoestring.fl4health import ParameterPackerWithLayerNames, SparseCooParameterPacker
from shoestring.flower._wire.records import Tensors, Values, make_array, to_array, view_of

# "layers" and "coo" are FL4Health's lists that end in an array of names.
Form: TypeAlias = Literal["named", "list", "layers", "coo"]
Item: TypeAlias = Values | Sparse | Array  # an Array holds something other than numbers


@dataclass(frozen=True)
class ModelArrays:
    """A record's content by name, in its order."""

    form: Form
    items: dict[str, Item]

    @classmethod
    def read(cls, arrays: Mapping[str, Array]) -> "Cargo":
        """Views the arrays. Their values are not copied."""
        views = {name: view_of(array) for name, array in arrays.items()}
        is_list = list(arrays) == _positions(len(arrays))
        listed = [values for values in views.values() if values is not None]
        if is_list and len(listed) == len(arrays) and (named := _by_last_names(listed)):
            return named
        items = {
            name: values if values is not None and _is_tensor(values) else arrays[name]
            for name, values in views.items()
        }
        return cls("list" if is_list else "named", items)

    @property
    def tensors(self) -> Tensors:
        """The items that are dense numbers."""
        return {name: item for name, item in self.items.items() if isinstance(item, np.ndarray)}

    def keys(self) -> list[str]:
        """The keys of `arrays()`."""
        if self.form in ("named", "list"):
            return list(self.items)
        return _positions(len(self.items) * (3 if self.form == "coo" else 1) + 1)

    def arrays(self) -> dict[str, Array]:
        """Undoes `read`."""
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
            for key, item in zip(self.keys(), items, strict=True)
        }

    def is_whole(self) -> bool:
        """Whether the items are of the kinds that the form has."""
        kinds = {"coo": Sparse, "layers": np.ndarray}.get(self.form, (np.ndarray, Array))
        return all(isinstance(item, kinds) for item in self.items.values())


def read_all(models: Iterable[Mapping[str, Array]]) -> list[ModelArrays]:
    """As `ModelArrays.read` of each, but equal models give one and the same cargo."""
    seen: list[list[tuple[str, str, bytes]]] = []
    cargos, places = [], []
    for arrays in models:
        content = [(name, array.dtype, array.data) for name, array in arrays.items()]
        if content not in seen:
            seen.append(content)
            cargos.append(ModelArrays.read(arrays))
        places.append(seen.index(content))
    return [cargos[place] for place in places]


def pack_exactly(items: Mapping[str, Item]) -> bytes:
    """Packs what has nothing to be a difference from. No items take no bytes."""
    if not items:
        return b""
    opaque = {name: item for name, item in items.items() if isinstance(item, Array)}
    contents = {name: np.frombuffer(array.data, np.uint8) for name, array in opaque.items()}
    labels = {name: json.dumps([a.dtype, list(a.shape), a.stype]) for name, a in opaque.items()}
    return pack({**items, **contents}, extras=labels)


def unpack_exactly(packet: bytes, max_decoded_bytes: int | None = None) -> dict[str, Item]:
    """Undoes `pack_exactly`."""
    if not packet:
        return {}
    items: dict[str, Item] = unpack(packet, max_decoded_bytes=max_decoded_bytes)
    try:
        for name, label in inspect(packet).extras.items():
            dtype, shape, stype = json.loads(label)
            items[name] = make_array(dtype, shape, stype, np.asarray(items[name]).tobytes())
        return dict(items.items())
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise Error("the packet of exact arrays is not as shoestring.flower writes it") from None


def _is_tensor(values: Values) -> bool:
    """A packet does not record byte order."""
    return is_packable(values.dtype) and values.dtype.isnative


def _by_last_names(arrays: list[Values]) -> ModelArrays | None:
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
