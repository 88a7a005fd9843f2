"""The model that both ends of a packet hold."""

from typing import Any, TypeAlias

import numpy as np

from shoestring import _core
from shoestring._arguments import thread_count
from shoestring._arrays import Arrays, Destination, Framework, base_to_core, named_items, stand_ins
from shoestring._live_base import check_base_is_apart


class Base:
    """A copy of a model that is hashed once, to give as the `base` of many calls.

    A plain state dict is hashed again by each call, and moves along with its model unless you copy
    it. A Base does neither. `pack`, `unpack`, `inspect`, `Sender.pack`, `Aggregator` and
    `Policy.estimate` take one, and their packets are the same as with the plain tensors. It lies
    in host memory, threads may share it, and it pickles.

    Args:
        tensors: The model to copy. Results that are unpacked against the Base take its tensors'
            devices if they are torch's, and are otherwise NumPy arrays.
        threads: As for `pack`.

    Examples:
        >>> import numpy as np, shoestring
        >>> model = {"w": np.zeros(3)}
        >>> base = shoestring.Base(model)
        >>> base.fingerprint == shoestring.fingerprint(model)
        True
        >>> model["w"] += 1  # Training does not change the Base.
        >>> shoestring.unpack(shoestring.pack(model, base), base)
        {'w': array([1., 1., 1.])}
        >>> base.tensors
        {'w': array([0., 0., 0.])}
    """

    def __init__(self, tensors: Arrays, *, threads: int | None = None) -> None:
        named_items(tensors, "tensors")  # so that an error names this argument
        self._copy = _core.Base(base_to_core(tensors), thread_count(threads))
        self._like = stand_ins(tensors)

    @property
    def fingerprint(self) -> str:
        """The `shoestring.fingerprint` of the model as it was copied."""
        return f"{self._copy.fingerprint():016x}"

    @property
    def tensors(self) -> Any:
        """A fresh copy of the model as it was, for `load_state_dict` or any other call."""
        return destination_for(self, None)(_core.Base(self._copy.tensors(), 1).tensors())

    def __getstate__(self) -> tuple[Arrays, dict[str, Any]]:
        """Tied tensors become one object, which pickle stores once."""
        tensors = Destination(None, "numpy")(self._copy.tensors())
        by_place: dict[object, Any] = {}
        for key in range(len(tensors)) if isinstance(tensors, list) else tensors:
            if isinstance(array := tensors[key], np.ndarray):
                place = array.ctypes.data, array.shape, array.dtype
                tensors[key] = by_place.setdefault(place, array)
        return tensors, self._like

    def __setstate__(self, state: tuple[Arrays, dict[str, Any]]) -> None:
        tensors, self._like = state
        self._copy = _core.Base(base_to_core(tensors), thread_count(None))


AnyBase: TypeAlias = Base | Arrays | None


def open_base(base: AnyBase) -> _core.Base | _core.Tensors | None:
    """Gives what the core takes as a base."""
    if isinstance(base, Base):
        return base._copy
    return None if base is None else base_to_core(base)


def destination_for(base: AnyBase, framework: Framework | None) -> Destination:
    """Gives where the results of decoding against this base go."""
    return Destination(base._like if isinstance(base, Base) else base, framework)


def check_is_a_copy(base: AnyBase, tensors: Arrays, *, has_residual: bool) -> None:
    """Raises if plain tensors serve as their own base. A Base is a copy, and needs no check."""
    if base is not None and not isinstance(base, Base):
        check_base_is_apart(tensors, base, has_residual=has_residual)
