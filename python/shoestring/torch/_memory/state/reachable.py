"""Finds the Python state that a forward pass can reach."""

from collections.abc import Callable, Iterable
from contextvars import copy_context
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
from torch import nn

from shoestring.torch._memory.state import objects
from shoestring.torch._memory.state.constants import Constants, is_large
from shoestring.torch._memory.state.objects import Kind
from shoestring.torch._memory.state.variables import Variable, variables_of

_MEMBER_TABLES = "_modules", "_parameters", "_buffers"


def global_hooks() -> list[Any]:
    """Gives the hooks that torch runs for every module."""
    names = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
    return [getattr(nn.modules.module, f"_global_{name}") for name in names]


class ReachableState:
    """All that the roots lead to, through attributes, containers, hooks and closures.

    Attributes:
        containers: Each with a shallow copy of it. An object's `__dict__` counts as a container.
        empty_tables: The modules' dicts of hooks and the like that hold nothing.
        variables: Each with its value.
        constants: The known constants that the search has met. It has not looked into them.
        stand_ins: The tensors that `replace` has put in, by id.
    """

    def __init__(self, known: Constants, *roots: Any) -> None:
        self.containers: list[tuple[Any, Any]] = []
        self.variables: list[tuple[Variable, Any]] = []
        self.empty_tables: list[Any] = []
        self.tensors: list[torch.Tensor] = []
        self.arrays: list[Any] = []
        self.generators: list[Any] = []
        self.iterators: list[Any] = []
        self.constants: list[Any] = []
        self.roots = [*roots, *global_hooks(), *copy_context().values()]
        self.stand_ins: dict[int, torch.Tensor] = {}
        self._known = known
        self._seen: dict[int, Any] = {}
        self._allowance = objects.MAX_OBJECTS
        level = self.roots
        for _ in range(objects.MAX_DEPTH):
            level = [part for value in level for part in self._visit(value)]

    def replace(self, stand_in: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Puts what `stand_in` gives for each tensor wherever that tensor is held."""
        made = {id(t): new for t in self.tensors if (new := stand_in(t)) is not t}
        self.stand_ins |= {id(new): new for new in made.values()}
        replaced = partial(self._replaced, made)
        for container, contents in self.containers if made else ():
            pairs = objects.entries_of(contents, None)
            changes = [(key, old, new) for key, old in pairs if (new := replaced(old)) is not old]
            for key, old, new in changes:  # Another thread may be writing to the other entries.
                if isinstance(container, set):
                    set.discard(container, old)
                    set.add(container, new)
                elif isinstance(container, dict) or key < len(container):
                    objects.set_entry(container, key, new)
        for variable, value in self.variables if made else ():
            if (new := replaced(value)) is not value:
                variable.set(new)

    def _replaced(self, made: dict[int, torch.Tensor], value: Any) -> Any:
        if isinstance(value, tuple) and id(value) in self._seen and not is_large(value):
            return objects.tuple_like(value, [self._replaced(made, part) for part in value])
        return made.get(id(value), value)

    def _visit(self, value: Any) -> Iterable[Any]:
        """Notes the value, and gives the values that it holds."""
        kind = objects.kind_of(type(value))  # type: ignore[arg-type]
        if kind is Kind.OPAQUE or id(value) in self._seen:
            return ()
        self._seen[id(value)] = value
        if kind is Kind.TENSOR:
            self.tensors.append(value)
        elif kind is Kind.MODULE:
            return self._visit_module(value)
        elif kind is Kind.SCOPE:
            return self._visit_variables(value)
        elif kind is Kind.METHOD:
            return [getattr(value, name, None) for name in ("__self__", "__func__", "fget")]
        elif kind is Kind.PARTIAL:
            return value.func, value.args, value.keywords
        elif kind is Kind.WEAK:
            return [objects.referent_of(value)]
        elif id(value) in self._known:
            self.constants.append(value)
        elif kind is Kind.ARRAY:
            self.arrays.append(value)
        elif kind is Kind.GENERATOR:
            self.generators.append(value)
        elif kind is Kind.ITERATOR:
            self.iterators.append(value)
        elif self._allowance > 0:
            self._allowance -= 1
            if kind is Kind.TUPLE:
                return [] if is_large(value) else [part for _, part in objects.entries_of(value)]
            if kind is Kind.CONTAINER:
                return self._visit_container(value, objects.MAX_ENTRIES)
            if not objects.is_shared(attributes := getattr(value, "__dict__", {})):
                own = self._visit_container(attributes, None)
                return *own, *self._visit_variables(value), type(value)
        return ()

    def _visit_module(self, module: nn.Module) -> list[Any]:
        """Visits the module's descendants at once, so that the limit on depth does not stop it."""
        self._allowance += objects.OBJECTS_A_MODULE
        self.containers.append((vars(module), attributes := vars(module).copy()))
        parts = [attributes[name] for name in objects.own_attributes(attributes)]
        parts += type(module), *self._visit_variables(module)
        self.empty_tables += filterfalse(None, objects.tables_of(attributes))
        for name in objects.filled_tables(attributes):
            if isinstance(table := attributes[name], dict):
                self.containers.append((table, table.copy()))
                for value in table.values():
                    parts += self._visit(value) if name in _MEMBER_TABLES else (value,)
        if isinstance(module, torch.jit.ScriptModule):
            parts += [part for child in module.children() for part in self._visit(child)]
        return parts

    def _visit_container(self, container: Any, limit: int | None) -> list[Any]:
        self.containers.append((container, contents := objects.contents_of(container)))
        return [part for _, part in objects.entries_of(contents, limit)]

    def _visit_variables(self, value: Any) -> list[Any]:
        found = [(variable, variable.get()) for variable in variables_of(value)]
        self.variables += found
        return [held for _, held in found]
