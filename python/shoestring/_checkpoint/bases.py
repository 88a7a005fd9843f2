"""Which parts of a base each part of a checkpoint is coded against."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from shoestring import _core
from shoestring._arrays import to_core
from shoestring._checkpoint.container import Located
from shoestring._checkpoint.contents import Contents, companion_name
from shoestring._checkpoint.inputs import NOTHING, Octets
from shoestring._checkpoint.weights import natural_order
from shoestring._errors import WrongBase

_Result = TypeVar("_Result")

# Files this small travel even if the base has them, since they differ between copies of one base.
_SMALL_FILE = 4096
# Below this, a changed file travels whole, so that unpacking does not hang on the base's copy.
_SMALLEST_PATCHED = 1 << 20


class Reference(NamedTuple):
    """The start of a file in the base. It may have grown since, as a log does."""

    path: str
    size: int
    fingerprint: str


def arrays_of(tensors: Mapping[str, Located], *, as_list: bool = False) -> _core.Tensors:
    """Views them for the core."""
    arrays = {name: located.array for name, located in tensors.items()}
    return to_core(list(arrays.values()) if as_list else arrays)


def in_form_of(tensors: dict[str, Located], *, is_list: bool) -> dict[str, Located]:
    """If a list is wanted, puts a base's tensors in the order of their numbers, if any."""
    if is_list and all(re.fullmatch(r"(arr_)?\d+", name) for name in tensors):
        return {name: tensors[name] for name in sorted(tensors, key=natural_order)}
    return tensors


def with_model_of(
    base: Contents | None, is_list: bool, use: Callable[[_core.Tensors | None], _Result]
) -> _Result:
    """Tries each set of files that could be the base's model, and makes the one that fits so."""
    if base is None:
        return use(None)
    failures = []
    for model in base.candidates():
        try:
            tensors = in_form_of(base.model_tensors(model), is_list=is_list)
            result = use(arrays_of(tensors, as_list=is_list))
        except WrongBase as error:
            failures.append(error)
        else:
            base.model = model
            return result
    raise failures[0]


def pair_groups(groups: Mapping[str, object], base: Contents) -> dict[str, str]:
    """Gives each group of companions its twin in the base, if it has one."""
    known = Twins(base.groups(with_model=True) if groups else {}, is_folder=base.is_folder)
    return {group: twin for group in groups if (twin := known.find(group)) is not None}


def companions_base(pairs: Mapping[str, str], base: Contents) -> dict[str, Located]:
    """Gives the tensors of those twins, under the names that they have in the packet."""
    known = base.groups(with_model=True) if pairs else {}
    for twin in pairs.values():
        if twin not in known:
            raise WrongBase(f"wrong base: it lacks the tensors of {twin or 'the file'!r}")
    return {
        companion_name(group, name): located
        for group, twin in pairs.items()
        for name, located in known[twin].items()
    }


class Twins:
    """Finds a path among the base's, though a step's number or the folder above it has changed."""

    def __init__(self, paths: Mapping[str, object], *, is_folder: bool) -> None:
        self._paths = paths
        self._lone = None if is_folder else next(iter(paths), None)
        ordered = sorted(paths, key=natural_order)  # so that the latest step wins
        self._by_key = {key: path for path in ordered for key in _keys_of(path)}

    def find(self, path: str) -> str | None:
        """Gives the same path if the base has it."""
        if path in self._paths:
            return path
        similar = (self._by_key[key] for key in _keys_of(path) if key in self._by_key)
        return next(similar, self._lone if path == "" else None)


def reference_for(
    data: Octets, base: Contents, twin: str | None
) -> tuple[Reference | None, Octets]:
    """Gives what a file with no tensors is to be coded against, if anything."""
    if twin is None or len(data) <= _SMALL_FILE or base.listing.size_of(twin) <= _SMALL_FILE:
        return None, NOTHING
    try:
        known = base.map(twin)
    except PermissionError:
        return None, NOTHING
    if len(data) >= _SMALLEST_PATCHED or np.array_equal(known, data):
        return Reference(twin, len(known), _fingerprint(known)), known
    base.release(twin, was_used=False)
    return None, NOTHING


def read_reference(reference: Reference, base: Contents | None) -> Octets:
    """Raises WrongBase unless the base has those bytes."""
    name = reference.path if base is None or base.is_folder else base.path.name
    if base and name in base.listing.files:
        known = base.map(name)[: reference.size]
        base.release(name)
        if _fingerprint(known) == reference.fingerprint:
            return known
    cause = "wrong base: it lacks" if base else "the packet needs a base that has"
    raise WrongBase(f"{cause} the file {reference.path!r} as it was when the packet was made")


def _fingerprint(data: Octets) -> str:
    return f"{_core.fingerprint(to_core([data]), 1):016x}"


def _keys_of(path: str) -> Iterator[str]:
    """From the most telling: a rank's number is in a file's name, and a step's in its folder's."""
    folder, _, name = path.rpartition("/")
    yield f"{re.sub(r'[0-9]+', '0', folder)}/{name}"
    yield f"//{name}"
    yield f"///{re.sub(r'[0-9]+', '0', name)}"
