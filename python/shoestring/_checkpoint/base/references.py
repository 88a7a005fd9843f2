"""Files with no tensors, coded against the base's copy of them."""

from typing import NamedTuple

import numpy as np

from shoestring import _core
from shoestring._arrays import to_core
from shoestring._checkpoint.files.inputs import NO_BYTES, ByteArray
from shoestring._checkpoint.model.contents import Contents
from shoestring._errors import WrongBase

# Files this small travel even if the base has them, since they differ between copies of one base.
_SMALL_FILE = 4096
# Below this, a changed file travels whole, so that unpacking does not hang on the base's copy.
_SMALLEST_PATCHED = 1 << 20


class Reference(NamedTuple):
    """The start of a file in the base. It may have grown since, as a log does."""

    path: str
    size: int
    fingerprint: str


def reference_for(
    data: ByteArray, base: Contents, match: str | None
) -> tuple[Reference | None, ByteArray]:
    """Gives what a file with no tensors is to be coded against, if anything."""
    if match is None or len(data) <= _SMALL_FILE or base.listing.size_of(match) <= _SMALL_FILE:
        return None, NO_BYTES
    try:
        known = base.map(match)
    except PermissionError:
        return None, NO_BYTES
    if len(data) >= _SMALLEST_PATCHED or np.array_equal(known, data):
        return Reference(match, len(known), _fingerprint(known)), known
    base.release(match, was_used=False)
    return None, NO_BYTES


def read_reference(reference: Reference, base: Contents | None) -> ByteArray:
    """Gives the bytes that the reference names. Raises WrongBase if the base lacks them."""
    name = reference.path if base is None or base.is_folder else base.path.name
    if base and name in base.listing.files:
        known = base.map(name)[: reference.size]
        base.release(name)
        if _fingerprint(known) == reference.fingerprint:
            return known
    cause = "wrong base: it lacks" if base else "the packet needs a base that has"
    raise WrongBase(f"{cause} the file {reference.path!r} as it was when the packet was made")


def _fingerprint(data: ByteArray) -> str:
    return f"{_core.fingerprint(to_core([data]), 1):016x}"
