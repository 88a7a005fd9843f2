"""How the tensors of a reply relate to those that the node was sent."""

import re
from typing import Any, NamedTuple

import numpy as np

from shoestring import CorruptPacket
from shoestring.flower._wire.headers import UplinkHeader
from shoestring.flower._wire.masks import (
    decode_dtypes,
    decode_labels,
    decode_names,
    encode_dtypes,
    encode_labels,
    encode_names,
)
from shoestring.flower._wire.tensors import (
    DType,
    Tensors,
    Values,
    are_comparable,
    cast,
    compute_dtype,
    is_cropped,
    zeros_like,
)


class ReplyLayout(NamedTuple):
    """A reply's *matched* tensors: those with the name and the shape of one that was sent.

    A lossy one may also be *cropped*: it is then the first rows or columns of the one sent.

    They travel as differences. Anything else in the reply travels *whole*, and exactly.

    Attributes:
        dtypes: The dtype that the node gave each matched tensor, in the order of the replica.
        lossy: Those that travel within the budget. The other matched ones travel exactly.
        updates: Those that hold an update in place of new values. Their base is zero.
        shapes: The shapes of the cropped ones.
    """

    dtypes: dict[str, DType]
    lossy: frozenset[str]
    updates: frozenset[str]
    shapes: dict[str, tuple[int, ...]]

    @classmethod
    def from_header(cls, header: UplinkHeader, sent: Tensors) -> "ReplyLayout":
        """Reads an untrusted header, and checks it against the tensors that were sent."""
        changed = decode_dtypes(header.dtypes, sent)
        matched = decode_names(header.twins, sent)
        dtypes = {name: changed.get(name, sent[name].dtype) for name in matched}
        lossy = frozenset(decode_names(header.lossy, sent))
        can_subtract = all(are_comparable(dtypes[name], sent[name].dtype) for name in matched)
        are_floats = all(n in dtypes and compute_dtype(dtypes[n]).kind in "fc" for n in lossy)
        crops = decode_labels(header.crops, sent)
        shapes = {name: _read_crop(crop, sent[name].shape) for name, crop in crops.items()}
        are_crops = all(
            name in lossy and is_cropped(shape, sent[name].shape) for name, shape in shapes.items()
        )
        if not (can_subtract and are_floats and are_crops):
            raise CorruptPacket("the header does not fit the server's model")
        return cls(dtypes, lossy, frozenset(decode_names(header.updates, sent)), shapes)

    def header_fields(self, sent: Tensors) -> dict[str, Any]:
        """Gives the fields of an `UplinkHeader` that describe this layout."""
        crops = {name: _write_crop(shape, sent[name].shape) for name, shape in self.shapes.items()}
        return {
            "crops": encode_labels(crops, sent),
            "twins": encode_names(self.dtypes, sent),
            "lossy": encode_names(self.lossy, sent),
            "updates": encode_names(self.updates, sent),
            "dtypes": encode_dtypes(self.dtypes, sent),
        }

    def crop(self, name: str, values: Values) -> Values:
        """Gives a view of the part of a whole tensor that the reply has."""
        return values[tuple(map(slice, self.shapes[name]))] if name in self.shapes else values

    def lossy_base(self, sent: Tensors) -> Tensors:
        """Gives the base of the packet that holds the lossy tensors."""
        names = (name for name in self.dtypes if name in self.lossy)
        return self._base({n: _lossy_dtype(self.dtypes[n], sent[n].dtype) for n in names}, sent)

    def exact_base(self, sent: Tensors) -> Tensors:
        """Gives the base of the packet that holds the other matched tensors."""
        return self._base({n: d for n, d in self.dtypes.items() if n not in self.lossy}, sent)

    def _base(self, dtypes: dict[str, DType], sent: Tensors) -> Tensors:
        return {
            name: (zeros_like if name in self.updates else cast)(self.crop(name, sent[name]), dtype)
            for name, dtype in dtypes.items()
        }


def _write_crop(shape: tuple[int, ...], whole: tuple[int, ...]) -> str:
    return ",".join(f"{axis}:{own}" for axis, own in enumerate(shape) if own != whole[axis])


def _read_crop(label: str, whole: tuple[int, ...]) -> tuple[int, ...]:
    """Gives the whole shape if the label is not well formed."""
    lengths = {
        int(axis): int(own) for axis, own in re.findall(r"([0-9]{1,2}):([0-9]{1,18})", label)
    }
    return tuple(lengths.get(axis, length) for axis, length in enumerate(whole))


def _lossy_dtype(own: DType, sent: DType) -> DType:
    """Gives the dtype in which a lossy tensor is packed.

    Bfloat16 is widened, or the mean would lose the steps that are under half its unit. Float64 is
    narrowed where the replica is narrower, since the residual would take twice the memory.
    """
    is_narrow = compute_dtype(sent).kind == "f" and sent.itemsize < 8
    return np.dtype(np.float32) if own == np.float64 and is_narrow else compute_dtype(own)
