"""Arrays that are decoded only when a strategy reads them."""

import threading
from typing import Any

from flwr.app import Array, ArrayRecord

from shoestring.flower._server.packed_reply import PackedReply
from shoestring.flower._wire.records import make_record

# A strategy may read its replies on several threads. Decoding uses all cores as it is.
_LOADING = threading.RLock()


def make_lazy_record(reply: PackedReply, *, exact_only: bool = False) -> ArrayRecord:
    """Gives an ordinary record of the reply's arrays, none of which is decoded yet."""
    cache = _DecodedReply(reply, exact_only)
    keys = reply.list_keys(exact_only=exact_only)
    return make_record({key: _LazyArray.of(cache, key) for key in keys})


def find_packed_reply(record: ArrayRecord) -> PackedReply | None:
    """Gives the reply whose packets hold just what the record holds, or None if it has changed."""
    first = next(iter(record.values()), None)
    if not isinstance(first, _LazyArray) or list(record) != first.cache.reply.keys:
        return None
    is_unchanged = all(
        isinstance(array, _LazyArray) and (array.cache, array.key) == (first.cache, key)
        for key, array in record.items()
    )
    return first.cache.reply if is_unchanged else None


def load_record(record: ArrayRecord) -> None:
    """Turns any lazy arrays of the record into ordinary ones."""
    for array in record.values():
        if isinstance(array, _LazyArray):
            _LazyArray.load(array)


class _DecodedReply:
    """A reply's arrays, from the moment that one of them is read until each has been."""

    def __init__(self, reply: PackedReply, exact_only: bool) -> None:
        self.reply, self._exact_only = reply, exact_only
        self.times_decoded = 0
        self._arrays: dict[str, Array] = {}

    def get(self, key: str) -> Array:
        if key not in self._arrays:
            self._arrays = self.reply.decode(exact_only=self._exact_only)
            self.times_decoded += 1
        return self._arrays[key]

    def pop(self, key: str) -> Array:
        self.get(key)
        return self._arrays.pop(key)


class _LazyArray(Array):
    """One array of a packed reply.

    The first read of its data keeps nothing, so a strategy that goes through the replies once, as
    FedAvg does, holds one decoded reply at a time. When it is read again, changed, compared or
    copied, it turns into an ordinary `Array`. So no reply is decoded more than twice.

    A method may still be running when that happens, so each names the class to call `load`.
    """

    cache: _DecodedReply
    key: str

    @classmethod
    def of(cls, cache: _DecodedReply, key: str) -> "_LazyArray":
        """Makes one. The constructor stays that of `Array`, for `dataclasses.replace`."""
        array = cls.__new__(cls)
        object.__setattr__(array, "cache", cache)
        object.__setattr__(array, "key", key)
        return array

    def load(self) -> Array:
        """Turns this very object into an ordinary `Array`, and gives it."""
        with _LOADING:
            state = self.__dict__
            if "cache" in state:
                state.update(vars(self.cache.pop(self.key)))
                del state["cache"], state["key"]
            object.__setattr__(self, "__class__", Array)
        return self

    def deflate(self) -> bytes:
        """Serializes it as an ordinary `Array`, since Flower writes the name of the class."""
        return _LazyArray.load(self).deflate()

    def __getattr__(self, name: str) -> Any:
        if name not in ("dtype", "shape", "stype", "data"):
            raise AttributeError(name)
        with _LOADING:
            if "cache" not in self.__dict__:  # Another thread has loaded it meanwhile.
                return getattr(self, name)
            array = self.cache.get(self.key)
            if self.cache.times_decoded > 1:
                return getattr(self.load(), name)
            self.__dict__.update(dtype=array.dtype, shape=array.shape, stype=array.stype)
            return self.cache.pop(self.key).data if name == "data" else getattr(array, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_LazyArray.load(self), name, value)

    def __eq__(self, other: object) -> bool:
        return _LazyArray.load(self) == other

    def __repr__(self) -> str:
        return repr(_LazyArray.load(self))

    def __reduce_ex__(self, protocol: Any) -> Any:  # for `copy` and `pickle`
        return _LazyArray.load(self).__reduce_ex__(protocol)
