"""Sets of a replica's tensors as bit masks, which keep a header short however long the names are.

Both sides know the replica's names and their order. A mask has one bit for each, and is written as
a hexadecimal number. A negative number ends in ones, so "-1" is all of them.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress

from shoestring import CorruptPacket
from shoestring._views import dtype_name, is_packable, numpy_dtype
from shoestring.flower._wire.tensors import DType, Tensors


def encode_names(chosen: Collection[str], names: Collection[str]) -> str:
    """Gives the mask of the `chosen` among the `names`."""
    bits = sum(1 << place for place, name in enumerate(names) if name in chosen)
    return min(f"{bits - (1 << len(names)):x}", f"{bits:x}", key=len) if bits else "0"


def decode_names(mask: str, names: Collection[str]) -> list[str]:
    """Gives those of the `names` whose bits are set, in order."""
    bits = int(mask, 16) & ((1 << len(names)) - 1)
    return [name for place, name in enumerate(names) if bits >> place & 1]


def encode_labels(labels: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    """Turns labels by name, such as roles, into one mask for each label."""
    return {
        label: encode_names({name for name in labels if labels[name] == label}, names)
        for label in sorted(set(labels.values()))
    }


def decode_labels(masks: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    """Turns one mask for each label into labels by name."""
    return {name: label for label, mask in masks.items() for name in decode_names(mask, names)}


def encode_dtypes(dtypes: Mapping[str, DType], replica: Tensors) -> dict[str, str]:
    """Gives a mask for each dtype, of the tensors that have another one in the replica."""
    changed = {name: dtype_name(d) for name, d in dtypes.items() if d != replica[name].dtype}
    return encode_labels(changed, replica)


def decode_dtypes(masks: Mapping[str, str], replica: Tensors) -> dict[str, DType]:
    """Gives the dtype of each tensor in the masks, which need not be trusted."""
    with suppress(TypeError, ValueError):
        if all(re.fullmatch(r"bool|[a-z]{3,}\d\w*", label) for label in masks):
            known = {label: numpy_dtype(label) for label in masks}
            if all(map(is_packable, known.values())):
                return {name: known[label] for name, label in decode_labels(masks, replica).items()}
    raise CorruptPacket("the header names a dtype that is not one of numbers")


def are_masks(*masks: str) -> bool:
    """Whether all are well formed."""
    return all(re.fullmatch("-?[0-9a-f]+", mask) for mask in masks)
