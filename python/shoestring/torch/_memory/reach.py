"""Finding the state that a forward pass can reach, and putting it back in place."""

import operator
from collections.abc import Callable, Container, Iterable
from contextvars import copy_context
from functools import partial
from itertools import filterfalse
from typing import Any

import numpy as np
import torch
from torch import nn

from shoestring.torch._memory import objects
from shoestring.torch._memory.constants import MAX_ARRAY, Constants, Lengths, is_large
from shoestring.torch._memory.objects import Kind
from shoestring.torch._memory.randomness import RandomState
from shoestring.torch._memory.tensors import version_of
from shoestring.torch._memory.variables import UNSET, Variable, variables_of
from shoestring.torch._memory.writers import (
    SharedScans,
    WriteConflict,
    Writer,
    Writers,
    active_frames,
    describe_conflict,
)

_AT_ONCE = "_modules", "_parameters", "_buffers"


def ambient() -> list[Any]:
    """Gives the hooks that torch runs for every module."""
    names = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
    return [getattr(nn.modules.module, f"_global_{name}") for name in names]


class Reach:
    """All that can be reached from the roots, through attributes, containers, hooks and closures.

    Attributes:
        containers: Each with a shallow copy. An object's attributes are one of them.
        empty_tables: The modules' dicts of hooks and the like that hold nothing.
        variables: Each with its value.
        constants: Those of the known ones that it has met. It has not looked into them.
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
        self.roots = [*roots, *ambient(), *copy_context().values()]
        self._known = known
        self._seen: dict[int, Any] = {}
        self._room = objects.MAX_OBJECTS
        level = self.roots
        for _ in range(objects.MAX_DEPTH):
            level = [part for value in level for part in self._visit(value)]

    def replace(self, stand_in: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Puts what `stand_in` gives for each tensor wherever that tensor is held."""
        made = {id(t): new for t in self.tensors if (new := stand_in(t)) is not t}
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
        """Notes it, and gives its parts."""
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
        elif self._room > 0:
            self._room -= 1
            if kind is Kind.TUPLE:
                return [] if is_large(value) else [part for _, part in objects.entries_of(value)]
            if kind is Kind.CONTAINER:
                return self._visit_container(value, objects.MAX_ENTRIES)
            if not objects.is_shared(attributes := getattr(value, "__dict__", {})):
                own = self._visit_container(attributes, None)
                return *own, *self._visit_variables(value), type(value)
        return ()

    def _visit_module(self, module: nn.Module) -> list[Any]:
        """Takes in its descendants at once, however deep they lie."""
        self._room += objects.OBJECTS_A_MODULE
        self.containers.append((vars(module), attributes := vars(module).copy()))
        parts = [attributes[name] for name in objects.own_attributes(attributes)]
        parts += type(module), *self._visit_variables(module)
        self.empty_tables += filterfalse(None, objects.tables_of(attributes))
        for name in objects.filled_tables(attributes):
            if isinstance(table := attributes[name], dict):
                self.containers.append((table, table.copy()))
                for value in table.values():
                    parts += self._visit(value) if name in _AT_ONCE else (value,)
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


class Snapshot:
    """The state within a reach, and the random state, now.

    Args:
        copied: The ids of the tensors whose values are saved.
        max_array: In values, of the NumPy arrays that are saved.
    """

    def __init__(
        self, reach: Reach, device: torch.device, copied: Container[int], max_array: int = MAX_ARRAY
    ) -> None:
        self._reach, self._lengths = reach, Lengths(reach.constants)
        self._scans = SharedScans(reach.roots)
        self._stacks = self._scans.other_stacks()
        self._random = RandomState(device, reach.generators)
        self._arrays = [
            (a, a.copy()) for a in reach.arrays if a.size <= max_array and a.flags.writeable
        ]
        self._copies = [(t, t.data, t.data.clone()) for t in reach.tensors if id(t) in copied]
        self._others = [(t, version_of(t)) for t in reach.tensors if id(t) not in copied]

    def is_complete(self) -> bool:
        """Whether no tensor has been written to but those whose values are saved."""
        return all(version_of(tensor) == version for tensor, version in self._others)

    def update(self, constants: Constants) -> None:
        """Leaves in them just the large containers and arrays that have not changed since."""
        found = self._lengths.unchanged()
        found += (now for now, then in self._reach.containers if is_large(then) and _has(now, then))
        found += (now for now, then in self._arrays if is_large(then) and _has_bytes(now, then))
        constants.clear()
        constants.update((id(value), value) for value in found)

    def restore(self, handlers: Iterable[Any]) -> None:
        """Takes back the model's writes, and leaves those of other threads and signal handlers.

        Args:
            handlers: The signal handlers that have run since the snapshot.

        Raises:
            WriteConflict: The model and another may both have written to something.
        """
        now = self._scans.other_stacks()
        active = [*active_frames(self._stacks, now), *handlers]
        undo = _Undo(Writers(self._scans, [*active, *now.values()]), Writers(self._scans, active))
        self._lengths.restore(undo.is_models)
        for variable, value in self._reach.variables:
            undo.restore_variable(variable, value)
        for container, contents in self._reach.containers:
            if not _has(container, contents):
                undo.restore_container(container, contents)
        for table in filter(None, self._reach.empty_tables):
            table.clear()
        for array, values in self._arrays:
            if not undo.writers or (not _has_bytes(array, values) and undo.is_models(array)):
                array[...] = values
        for tensor, memory, values in self._copies:
            if undo.writers.of_contents(tensor) is Writer.OTHER:
                continue
            is_same = memory.layout == torch.strided and 0 not in memory.stride()
            tensor.data = memory.copy_(values) if is_same and not memory.is_inference() else values
        self._random.restore(undo.writers.draws_alone)
        if undo.conflicts:
            raise WriteConflict(describe_conflict(undo.conflicts[0]))


class _Undo:
    """Takes back each change that is the model's.

    Args:
        writers: Has all the other threads, as one that has been idle may wake at any moment.
        active: Has only the threads and handlers that have run since the snapshot.

    Attributes:
        conflicts: Describes what the model and another may both have written to.
    """

    def __init__(self, writers: Writers, active: Writers) -> None:
        self.writers, self._active = writers, active
        self.conflicts: list[str] = []

    def is_models(self, changed: Any) -> bool:
        """Whether a container or an array has been changed by the model."""
        if self._active.of_contents(changed) is Writer.BOTH:
            self.conflicts.append(f"a {type(changed).__name__}")
        if self._active and self._active.model_cannot_reach(changed):
            return False
        return self.writers.of_contents(changed) is not Writer.OTHER

    def restore_variable(self, variable: Variable, value: Any) -> bool:
        """Gives whether the variable now has the value."""
        if (now := variable.get()) is value:
            return True
        if self._active.of_entry(variable) is Writer.BOTH:
            self.conflicts.append(repr(variable.name))
        if self._active and self._active.model_cannot_assign(variable, now):
            return False
        # A tensor that another assigns to may be one of measuring's own stand-ins.
        if self.writers.of_entry(variable) is Writer.OTHER and not isinstance(now, torch.Tensor):
            return False
        variable.set(value)
        return True

    def restore_container(self, container: Any, contents: Any) -> None:
        """Restores a dict entry by entry, since it may hold an object's attributes."""
        if not self.writers or not isinstance(container, dict):
            if self.is_models(container):
                objects.fill(container, contents)
            return
        restored = [
            self.restore_variable(Variable(container, key), contents.get(key, UNSET))
            for key in {**contents, **objects.contents_of(container)}
        ]
        if all(restored) and list(container) != list(contents):
            objects.fill(container, contents)  # for the order of its keys


def _has_bytes(array: np.ndarray[Any, Any], values: np.ndarray[Any, Any]) -> bool:
    return array.tobytes() == values.tobytes()


def _has(container: Any, contents: Any) -> bool:
    now = objects.contents_of(container)
    if isinstance(now, dict):
        now, contents = [*now, *now.values()], [*contents, *contents.values()]
    return len(now) == len(contents) and all(map(operator.is_, now, contents))
