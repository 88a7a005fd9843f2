"""Sorts Python objects by how their state can be copied, and reads and fills containers."""

import enum
import random
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import compress, filterfalse, islice
from types import BuiltinMethodType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from shoestring.torch._memory.state.variables import is_framework, slots_of

# A model may refer to a trainer or a data set. These bound the time that a search spends there.
MAX_DEPTH = 12
MAX_OBJECTS = 2000  # not counting modules, tensors and code
OBJECTS_A_MODULE = 20  # that each module adds to that allowance
MAX_ENTRIES = 256  # that are looked into, from the end of a container

_READ_ATTEMPTS = 8

ATOMS = frozenset({int, float, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size})

# A module's *tables* are the dicts of its parameters, buffers, children and hooks. Most are empty.
_TABLES = {name: type(held) for name, held in vars(nn.Module()).items() if isinstance(held, dict)}

MODULE_FIELDS = frozenset(vars(nn.Module()))  # the attributes that every module has
_PLAIN_BASES = {"abc", "argparse", "collections", "collections.abc", "contextlib", "typing"}
_SHARED = {"_io", "_thread", "asyncio", "multiprocessing", "queue", "socket", "threading"}


class Kind(enum.Enum):
    """How an object holds state, and so how it is searched and copied."""

    OPAQUE = enum.auto()  # It is neither searched nor copied.
    TENSOR = enum.auto()
    ARRAY = enum.auto()
    MODULE = enum.auto()
    TUPLE = enum.auto()
    CONTAINER = enum.auto()  # a dict, a list, a deque or a set
    OBJECT = enum.auto()  # with nothing but attributes
    METHOD = enum.auto()
    PARTIAL = enum.auto()
    SCOPE = enum.auto()  # a function, a class or a thread's local, which has variables
    WEAK = enum.auto()  # a weak reference or proxy
    GENERATOR = enum.auto()  # of random numbers
    ITERATOR = enum.auto()


_KINDS: list[tuple[Any, Kind]] = [
    (torch.Tensor, Kind.TENSOR),
    (np.ndarray, Kind.ARRAY),
    (nn.Module, Kind.MODULE),
    (tuple, Kind.TUPLE),
    ((dict, list, deque, set), Kind.CONTAINER),
    ((MethodType, BuiltinMethodType, staticmethod, classmethod, property), Kind.METHOD),
    (partial, Kind.PARTIAL),
    ((FunctionType, type, threading.local), Kind.SCOPE),
    (random.SystemRandom, Kind.OPAQUE),
    ((torch.Generator, random.Random), Kind.GENERATOR),
    ((np.random.Generator, np.random.RandomState), Kind.GENERATOR),
    ((weakref.ref, *weakref.ProxyTypes), Kind.WEAK),
    ((SimpleNamespace, torch.distributions.Distribution), Kind.OBJECT),
]


@lru_cache(4096)
def kind_of(cls: Any) -> Kind:
    """Gives the kind of a class's instances."""
    for bases, kind in _KINDS:
        if issubclass(cls, bases):
            return kind
    if _is_plain(cls):
        return Kind.OBJECT
    is_iterator = issubclass(cls, Iterator) and not hasattr(cls, "write")
    return Kind.ITERATOR if is_iterator else Kind.OPAQUE


def tables_of(attributes: dict[str, Any]) -> list[Any]:
    """Gives a module's tables, from its `__dict__`."""
    return list(map(attributes.get, _TABLES))


def filled_tables(attributes: dict[str, Any]) -> tuple[str, ...]:
    """Gives the names of a module's tables that are not empty, from its `__dict__`."""
    return tuple(compress(_TABLES, map(attributes.get, _TABLES)))


def fresh_tables() -> dict[str, Any]:
    """Gives empty tables, as a new module has."""
    return {name: kind() for name, kind in _TABLES.items()}


def own_attributes(attributes: dict[str, Any]) -> tuple[str, ...]:
    """Gives the names in a module's `__dict__` that may hold state and are not torch's own."""
    names = list(filterfalse(MODULE_FIELDS.__contains__, attributes))  # A thread may add to them.
    return tuple([name for name in names if type(attributes.get(name)) not in ATOMS])


def referent_of(weak: Any) -> Any:
    """Gives what a weak reference or proxy refers to, or None."""
    if type(weak) not in weakref.ProxyTypes:
        return weak()
    try:
        return getattr(weak.__reduce_ex__, "__self__", None)
    except ReferenceError:
        return None


@lru_cache(1024)
def can_swap_attributes(cls: type) -> bool:
    """Whether the class's instances keep all their state in a `__dict__` that can be replaced."""
    is_usual = cls.__dictoffset__ != 0 and cls.__weakrefoffset__ != 0 and not slots_of(cls)
    return is_usual and not issubclass(cls, SimpleNamespace)


def is_shared(attributes: dict[str, Any]) -> bool:
    """Whether an object holds a lock or a file, so that other threads or programs depend on it."""
    kinds = set(map(type, attributes.values())) - ATOMS
    return any(str(kind.__module__).partition(".")[0] in _SHARED for kind in kinds)


def contents_of(container: Any) -> Any:
    """Gives a shallow copy of a container, as a plain dict or list."""
    if isinstance(container, dict):
        is_plain = type(container) is dict
        return container.copy() if is_plain else dict(_base_of(container).items(container))
    return list(container)


def entries_of(contents: Any, limit: int | None = MAX_ENTRIES) -> list[tuple[Any, Any]]:
    """Gives the keys or indices of the last values that may hold state, with those values."""
    pairs: Iterable[tuple[Any, Any]]
    if isinstance(contents, dict):
        is_long = limit is not None and len(contents) > limit
        pairs = islice(reversed(contents.items()), limit) if is_long else contents.items()
    else:
        start = 0 if limit is None else max(len(contents) - limit, 0)
        pairs = enumerate(contents[start:], start)
    return [pair for pair in pairs if type(pair[1]) not in ATOMS]


def last_values(values: Any) -> list[Any]:
    """Gives the last few hundred of a sequence or of a dict's items, while they may change."""
    for _ in range(_READ_ATTEMPTS):
        with suppress(RuntimeError):  # Its size has changed meanwhile.
            return list(islice(reversed(values), MAX_ENTRIES))
    return []


def fill(container: Any, contents: Any) -> None:
    """Replaces a container's contents. It runs no code of a subclass, which may refuse changes."""
    base = _base_of(container)
    if base is dict:  # It may be an object's attributes, which must not vanish meanwhile.
        dict.update(container, contents)
        for key in dict.keys(container) - contents.keys():
            dict.__delitem__(container, key)
        if list(dict.keys(container)) == list(contents):
            return
    base.clear(container)
    if isinstance(container, dict):
        for key, value in contents.items():
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, contents)


def set_entry(container: Any, key: Any, value: Any) -> None:
    """Sets one entry of a dict, a list or a deque, past any `__setitem__` of a subclass."""
    _base_of(container).__setitem__(container, key, value)


def empty_like(container: Any) -> Any:
    """Gives an empty container of the same class and settings."""
    made = _base_of(container).__new__(type(container))
    if isinstance(container, deque):
        deque.__init__(made, (), container.maxlen)
    elif isinstance(container, defaultdict):
        made.default_factory = container.default_factory
    if attributes := getattr(container, "__dict__", None):
        made.__dict__ = made if attributes is container else dict(attributes)
    return made


def blank_like(value: Any) -> Any:
    """Gives a plain object of the same class, with no attributes."""
    base: Any = SimpleNamespace if issubclass(type(value), SimpleNamespace) else object
    return base.__new__(type(value))


def tuple_like(original: tuple[Any, ...], values: list[Any]) -> tuple[Any, ...]:
    """Gives a tuple of the original's class with these values, or the original if it has them."""
    if all(new is old for new, old in zip(values, original, strict=True)):
        return original
    is_struct = hasattr(original, "n_fields")  # as `torch.max` gives
    return type(original)(values) if is_struct else tuple.__new__(type(original), values)


def _base_of(container: Any) -> Any:
    for base in (OrderedDict, dict, list, deque):
        if isinstance(container, base):
            return base
    return set


def _is_plain(cls: type) -> bool:
    bases = (base for base in cls.__mro__[:-1] if base.__module__ not in _PLAIN_BASES)
    if cls is object or hasattr(cls, "__del__") or any(map(is_framework, bases)):
        return False
    try:
        object.__new__(cls)
    except TypeError:  # It is written in C.
        return False
    return True
