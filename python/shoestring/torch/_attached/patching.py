"""Changing one object of a host, where the host has no hook. Its class stays as it is."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any

from shoestring import Error

_MARK = "_has_shoestring"


@contextmanager
def setting(owner: Any, name: str, value: object) -> Iterator[None]:
    """Gives an attribute this value for the length of the block."""
    old = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, old)


def surround(
    owner: Any, name: str, context: Callable[..., AbstractContextManager[Any]]
) -> Callable[[], None]:
    """Runs a method inside `context`, which gets its arguments. Gives a way to undo that."""
    method = getattr(owner, name)

    @wraps(method)
    def surrounded(*args: Any, **kwargs: Any) -> Any:
        with context(*args, **kwargs):
            return method(*args, **kwargs)

    setattr(owner, name, surrounded)
    return partial(setattr, owner, name, method)


def precede(owner: Any, name: str, call: Callable[[], object]) -> Callable[[], None]:
    """Is `surround` for a call that only comes first."""
    return surround(owner, name, lambda *_, **__: nullcontext(call()))


@contextmanager
def claim(host: Any) -> Iterator[None]:
    """Raises if shoestring is attached to this object. It counts as such if the block succeeds."""
    if vars(host).get(_MARK):
        raise Error(f"shoestring is attached to this {type(host).__name__} already")
    yield
    setattr(host, _MARK, True)


def release(host: Any) -> None:
    """Lets it be claimed again."""
    setattr(host, _MARK, False)
