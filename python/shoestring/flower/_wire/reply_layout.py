"""How the tensors of a reply relate to those that the node was sent."""

from typing import NamedTuple

import numpy as np

from shoestring import CorruptPacket
from shoestring.flower._wire.headers import UplinkHeader, dtype_masks, dtypes_in, mask_of, names_in
from shoestring.flower._wire.records import Tensors
from shoestring.flower._wire.tensors import DType, are_comparable, cast, wide, zeros_like


class ReplyLayout(NamedTuple):
    """The reply's twins: its tensors that have the name and the shape of one that was sent."""

    dtypes: dict[str, DType]  # of each twin as the node gave it, in the order of the replica
    lossy: frozenset[str]  # those that travel within the budget; the others travel exactly
    updates: frozenset[str]  # those that hold an update, and so travel as a difference from zero

    @classmethod
    def read(cls, note: UplinkHeader, sent: Tensors) -> "Layout":
        """Takes a note, trusted or not."""
        changed = dtypes_in(note.dtypes, sent)
        dtypes = {name: changed.get(name, sent[name].dtype) for name in names_in(note.twins, sent)}
        lossy, updates = (frozenset(names_in(mask, sent)) for mask in (note.lossy, note.updates))
        if not all(
            are_comparable(dtype, sent[name].dtype) for name, dtype in dtypes.items()
        ) or any(name not in dtypes or wide(dtypes[name]).kind not in "fc" for name in lossy):
            raise CorruptPacket("the note does not fit the server's model")
        return cls(dtypes, lossy, updates)

    def fields(self, sent: Tensors) -> dict[str, str | dict[str, str]]:
        """Gives the fields of the note that `read` takes."""
        return {
            "twins": mask_of(self.dtypes, sent),
            "lossy": mask_of(self.lossy, sent),
            "updates": mask_of(self.updates, sent),
            "dtypes": dtype_masks(self.dtypes, sent),
        }

    def lossy_base(self, sent: Tensors) -> Tensors:
        """Gives what the lossy packet is a difference from."""
        names = (name for name in self.dtypes if name in self.lossy)
        return self._base({n: _packed_as(self.dtypes[n], sent[n].dtype) for n in names}, sent)

    def exact_base(self, sent: Tensors) -> Tensors:
        """Gives what the other twins' packet is a difference from."""
        return self._base({n: d for n, d in self.dtypes.items() if n not in self.lossy}, sent)

    def _base(self, dtypes: dict[str, DType], sent: Tensors) -> Tensors:
        return {
            name: (zeros_like if name in self.updates else cast)(sent[name], dtype)
            for name, dtype in dtypes.items()
        }


def _packed_as(own: DType, sent: DType) -> DType:
    """Bfloat16 is widened, or the mean would lose the steps that are under half its unit.

    Float64 is narrowed where the replica is, since the residual would take twice the memory.
    """
    is_narrow = wide(sent).kind == "f" and sent.itemsize < 8
    return np.dtype(np.float32) if own == np.float64 and is_narrow else wide(own)
