"""Private copies of the state that a stage can reach, for it to be run again on.

A copy, unlike the original, never comes to hold a tensor of the step's graph. That graph holds the
copy, and Python's collector could not free such a cycle.
"""

import math
from collections.abc import Callable, Container
from functools import partial
from types import BuiltinMethodType, MethodType
from typing import Any

import torch
from torch import nn

from shoestring.torch._memory import objects
from shoestring.torch._memory.objects import Kind
from shoestring.torch._memory.tensors import SMALL
from shoestring.torch._memory.variables import UNSET, Variable, slots_of, variables_of

_BLANK = objects.fresh_tables()


class Copier:
    """Copies containers and plain objects, each once. Modules, code and generators stay themselves.

    Args:
        stand_in: Gives what takes a tensor's place.
        only: The ids of the objects to copy, for a copy of a copy. Nothing else is then searched.

    Attributes:
        made: The copies, by the originals' ids.
        modules: Those that it has met, each with a copy of its attributes.
        variables: Those that it has met, each with a copy of its value.
    """

    def __init__(
        self, stand_in: Callable[[torch.Tensor], torch.Tensor], only: Container[int] | None = None
    ) -> None:
        self.made: dict[int, Any] = {}
        self.modules: list[tuple[nn.Module, dict[str, Any]]] = []
        self.variables: list[tuple[Variable, Any]] = []
        self.generators: list[Any] = []
        self._stand_in, self._only = stand_in, only
        self._originals: list[Any] = []  # so that no id is used again
        self._room = objects.MAX_OBJECTS if only is None else math.inf

    def copy(self, value: Any, depth: int = 0) -> Any:
        """Gives the value itself if there is nothing in it to copy."""
        kind = objects.kind_of(type(value))  # type: ignore[arg-type]
        if kind is Kind.OPAQUE or kind is Kind.ITERATOR:
            return value
        if id(value) in self.made:
            return self.made[id(value)]
        if self._only is not None and id(value) not in self._only:
            return value
        if kind is Kind.TENSOR:
            return self._note(value, self._stand_in(value))
        if depth > objects.MAX_DEPTH:
            return value
        if kind in (Kind.MODULE, Kind.SCOPE, Kind.GENERATOR):
            if self._only is None:
                self._search(self._note(value, value), kind, depth + 1)
            return value
        if kind is Kind.METHOD or kind is Kind.PARTIAL:
            return self._note(value, self._bound_anew(value, depth + 1))
        self._room -= 1
        return value if self._room < 0 else self._copy_data(value, kind, depth + 1)

    def include(self, modules: list[nn.Module]) -> None:
        """Searches these before any other, and no module's children."""
        fresh = [self._note(module, module) for module in modules if id(module) not in self.made]
        self._room += objects.OBJECTS_A_MODULE * len(fresh)
        for module in fresh:
            self._search(module, Kind.MODULE, 0)

    def attributes(self, own: dict[str, Any], depth: int = 0) -> dict[str, Any]:
        """Copies a module's. Only in a copy of a copy does it get empty tables of its own."""
        made = own | (_BLANK if self._only is None else objects.fresh_tables())
        for name in objects.filled_tables(own):
            held = own[name]
            if not isinstance(held, dict):  # as in a scripted module
                made[name] = held
                continue
            made[name] = table = held.copy()
            if name != "_modules":
                for key, value in held.items():
                    table[key] = self.copy(value, depth)
        for name in objects.own_attributes(own):
            made[name] = self.copy(own[name], depth)
        return made

    def _note(self, original: Any, made: Any) -> Any:
        self._originals.append(original)
        self.made[id(original)] = made
        return made

    def _search(self, value: Any, kind: Kind, depth: int) -> None:
        if kind is Kind.GENERATOR:
            self.generators.append(value)
            return
        if kind is Kind.MODULE:
            self.modules.append((value, self.attributes(vars(value), depth)))
            self.copy(type(value), depth)
        for variable in variables_of(value):
            held = self.copy(variable.get(), depth)
            self.variables.append((variable, held))

    def _bound_anew(self, value: Any, depth: int) -> Any:
        if isinstance(value, partial):
            parts = [self.copy(part, depth) for part in (value.func, value.args, value.keywords)]
            return partial(parts[0], *parts[1], **parts[2]) if type(value) is partial else value
        self.copy(
            getattr(value, "fget" if isinstance(value, property) else "__func__", None), depth
        )
        owner = getattr(value, "__self__", None)
        if (twin := self.copy(owner, depth)) is owner:
            return value
        if isinstance(value, BuiltinMethodType):
            return getattr(twin, value.__name__)
        return MethodType(value.__func__, twin)

    def _copy_data(self, value: Any, kind: Kind, depth: int) -> Any:
        if kind is Kind.ARRAY:
            return self._note(value, value.copy("K") if value.size <= SMALL else value)
        if kind is Kind.TUPLE:
            parts = self._copy_contents(list(value), depth)
            return self._note(value, objects.tuple_like(value, parts))
        if kind is Kind.CONTAINER:
            made = self._note(value, objects.empty_like(value))
            contents = objects.contents_of(value)
            # A set's members are found by their hashes, which copies would not share.
            is_set = isinstance(value, set)
            objects.fill(made, contents if is_set else self._copy_contents(contents, depth))
            return made
        attributes, slots = getattr(value, "__dict__", {}), slots_of(type(value))  # type: ignore[arg-type]
        self.copy(type(value), depth)
        if not (attributes or slots) or objects.is_shared(attributes):
            return self._note(value, value)  # An empty one may be a marker that `is` looks for.
        base: Any = next(b for b in type(value).__mro__ if b.__module__ in ("builtins", "types"))
        made = self._note(value, base.__new__(type(value)))
        if attributes:
            vars(made).update(self._copy_contents(attributes.copy(), depth))
        for name in slots:
            if (held := Variable(value, name).get()) is not UNSET:
                object.__setattr__(made, name, self.copy(held, depth))
        return made

    def _copy_contents(self, contents: Any, depth: int) -> Any:
        for key, held in objects.entries_of(contents):
            contents[key] = self.copy(held, depth)
        return contents
