"""A result's list of tensors that is decoded only when a strategy reads it."""

import threading
from collections import UserList
from collections.abc import Iterator
from typing import Any

from flwr.common import Parameters

from shoestring.flower._server.packed_reply import PackedReply
from shoestring.flower._wire.records import NUMPY


def make_lazy_parameters(reply: PackedReply, *, exact_only: bool = False) -> Parameters:
    """Gives ordinary parameters, whose tensors are not decoded yet."""
    return Parameters(_LazyTensors(reply, exact_only), NUMPY)


def find_packed_reply(parameters: Parameters) -> PackedReply | None:
    """Gives the reply whose packets hold these tensors, or None if they may have been changed."""
    tensors = getattr(parameters, "tensors", None)
    return tensors.reply if isinstance(tensors, _LazyTensors) else None


def load_parameters(parameters: Parameters) -> None:
    """Gives the parameters an ordinary list, if theirs is lazy."""
    if isinstance(parameters.tensors, _LazyTensors):
        parameters.tensors = parameters.tensors.data


class _LazyTensors(UserList[bytes]):
    """The tensors of a packed reply, which pass for a list.

    The first iteration keeps nothing, so a strategy that goes through the results once, as FedAvg
    does, holds one decoded reply at a time. Any other use decodes the tensors for good.
    """

    def __init__(self, reply: PackedReply, exact_only: bool) -> None:
        self.reply: PackedReply | None = reply  # until it is decoded for good
        self._exact_only, self._was_iterated = exact_only, False
        self._data: list[bytes] = []
        self._lock = threading.Lock()  # A strategy may read it on several threads.

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # For `isinstance`. It also makes slices and sums ordinary lists.
        return list

    @property
    def data(self) -> list[bytes]:
        """The list behind all of `UserList`'s methods."""
        with self._lock:
            if self.reply is not None:
                self._data, self.reply = self._decode(self.reply), None
            return self._data

    @data.setter
    def data(self, tensors: list[bytes]) -> None:
        with self._lock:
            self._data, self.reply = tensors, None

    def __iter__(self) -> Iterator[bytes]:
        if (reply := self.reply) is None or self._was_iterated:
            return iter(self.data)
        self._was_iterated = True
        return iter(self._decode(reply))

    def __len__(self) -> int:
        if (reply := self.reply) is None:
            return len(self.data)
        return len(reply.list_keys(exact_only=self._exact_only))

    def __copy__(self) -> Any:
        return self.data.copy()

    def __reduce_ex__(self, protocol: Any) -> Any:  # for `deepcopy` and `pickle`
        return list, (self.data,)

    def _decode(self, reply: PackedReply) -> list[bytes]:
        return [array.data for array in reply.decode(exact_only=self._exact_only).values()]
