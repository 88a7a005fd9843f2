"""Undoes a forward pass, after measuring or before the pass is started again."""

import operator
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import torch

from shoestring.torch._memory.state import objects
from shoestring.torch._memory.state.constants import MAX_ARRAY, Constants, Lengths, is_large
from shoestring.torch._memory.state.randomness import RandomState
from shoestring.torch._memory.state.reachable import ReachableState
from shoestring.torch._memory.state.variables import UNSET, Variable
from shoestring.torch._memory.state.writers import (
    SharedScans,
    WriteConflict,
    Writer,
    Writers,
    active_frames,
    describe_conflict,
)
from shoestring.torch._memory.tensors import version_of


class Snapshot:
    """Saves the reachable state and the random state, to restore them in place.

    Args:
        copied: The ids of the tensors whose values are saved.
        max_array: The most values that a NumPy array may have and be saved.
    """

    def __init__(
        self,
        reachable: ReachableState,
        device: torch.device,
        copied: Container[int],
        max_array: int = MAX_ARRAY,
    ) -> None:
        self._reachable, self._lengths = reachable, Lengths(reachable.constants)
        self._scans = SharedScans(reachable.roots)
        self._stacks = self._scans.other_stacks()
        self._writers = Writers(self._scans, self._stacks.values())
        self._random = RandomState(device, reachable.generators)
        self._arrays = [
            (a, a.copy()) for a in reachable.arrays if a.size <= max_array and a.flags.writeable
        ]
        self._copies = [(t, t.data, t.data.clone()) for t in reachable.tensors if id(t) in copied]
        self._others = [(t, version_of(t)) for t in reachable.tensors if id(t) not in copied]

    def is_written_by_others(self, tensor: torch.Tensor) -> bool:
        """Whether another thread writes to the tensor in place, and the model does not."""
        return self._writers.of_contents(tensor) is Writer.OTHER

    def is_complete(self) -> bool:
        """Whether `restore` can undo everything: only tensors that were saved have changed."""
        changed = (tensor for tensor, version in self._others if version_of(tensor) != version)
        return all(map(self.is_written_by_others, changed))

    def update(self, constants: Constants) -> None:
        """Sets `constants` to the large containers and arrays that have not changed since."""
        found = self._lengths.unchanged()
        found += (
            now for now, then in self._reachable.containers if is_large(then) and _has(now, then)
        )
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
        self._scans.forget_others()
        now = self._scans.other_stacks()
        active = [*active_frames(self._stacks, now), *handlers]
        undo = _Undo(
            Writers(self._scans, [*active, *now.values()]),
            Writers(self._scans, active),
            self._reachable,
        )
        self._lengths.restore(undo.is_models)
        for variable, value in self._reachable.variables:
            undo.restore_variable(variable, value)
        for container, contents in self._reachable.containers:
            if not _has(container, contents):
                undo.restore_container(container, contents)
        for table in filter(None, self._reachable.empty_tables):
            table.clear()
        for array, values in self._arrays:
            if not undo.writers or (not _has_bytes(array, values) and undo.is_models(array)):
                array[...] = values
        for tensor, memory, values in self._copies:
            if undo.writers.of_contents(tensor) is Writer.OTHER:
                continue
            is_same = memory.layout == torch.strided and 0 not in memory.stride()
            tensor.data = memory.copy_(values) if is_same and not memory.is_inference() else values
        self._random.restore(undo.writers.only_others_draw)
        if undo.conflicts:
            raise WriteConflict(describe_conflict(undo.conflicts[0]))


class _Undo:
    """Takes back each change that is the model's.

    Args:
        writers: Has all the other threads, as one that has been idle may wake at any moment.
        active: Has only the threads and handlers that have run since the snapshot.
        reachable: The state as the snapshot found it.

    Attributes:
        conflicts: Describes what the model and another may both have written to.
    """

    def __init__(self, writers: Writers, active: Writers, reachable: ReachableState) -> None:
        self._reachable = reachable
        self.writers, self._active = writers, active
        self.conflicts: list[str] = []

    def is_models(self, changed: Any) -> bool:
        """Whether a container or an array has been changed by the model."""
        if self._active.of_contents(changed) is Writer.BOTH:
            self.conflicts.append(f"a {type(changed).__name__}")
        if self._active and self._active.model_cannot_reach(changed, self._find_owner(changed)):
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
        if (
            self.writers.of_entry(variable) is Writer.OTHER
            and id(now) not in self._reachable.stand_ins
        ):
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

    def _find_owner(self, value: Any) -> Any:
        """Gives the `__dict__` of an object that held the value, or None."""
        for owner, contents in self._reachable.containers:
            is_attributes = isinstance(contents, dict) and self._active.model.knows_class_of(owner)
            if is_attributes and any(held is value for held in contents.values()):
                return owner
        return None


def _has_bytes(array: np.ndarray[Any, Any], values: np.ndarray[Any, Any]) -> bool:
    return array.tobytes() == values.tobytes()


def _has(container: Any, contents: Any) -> bool:
    now = objects.contents_of(container)
    if isinstance(now, dict):
        now, contents = [*now, *now.values()], [*contents, *contents.values()]
    return len(now) == len(contents) and all(map(operator.is_, now, contents))
