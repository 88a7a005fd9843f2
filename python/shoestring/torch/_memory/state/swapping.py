"""Puts a stage's old state into the live objects for one recomputation, and takes it out again."""

import operator
from collections import deque
from collections.abc import Collection, Container, Iterator
from typing import Any

from shoestring.torch._memory.state import objects
from shoestring.torch._memory.state.objects import Kind
from shoestring.torch._memory.state.variables import UNSET, Variable, slots_of
from shoestring.torch._memory.state.writers import Writer, Writers

_DEPTH = 3  # of the containers within containers that are checked for another thread's writes


class Swap:
    """Swaps in old values, except for those that only another thread writes to.

    Args:
        owners: Modules and plain objects, each with the `__dict__` that it is to have.
        variables: Each with the value that it is to have.
        constants: The ids of the large containers that were not copied.
    """

    def __init__(
        self,
        owners: list[tuple[Any, dict[str, Any]]],
        variables: list[tuple[Variable, Any]],
        writers: Writers,
        constants: Container[int],
    ) -> None:
        self._writers = writers
        self._owners, self._variables = owners, variables
        self._live_dicts: list[dict[str, Any]] = []
        self._live_values: list[Any] = []
        self._used_values: list[Any] = []  # what the variables held when the swap ended
        if writers:
            self._leave_out_others()
            self._dicts_before = [attributes.copy() for _, attributes in self._owners]
            self._containers = [
                (variable, value, _flatten(value))
                for variable, value in self._swapped_in_containers()
                if id(value) not in constants and not _is_frozen(value)
            ]

    def begin(self) -> None:
        """Puts the old values in."""
        self._live_dicts = [vars(owner) for owner, _ in self._owners]
        self._live_values = [variable.get() for variable, _ in self._variables]
        for owner, attributes in self._owners:
            object.__setattr__(owner, "__dict__", attributes)
        for variable, value in self._variables:
            variable.set(value)

    def end(self) -> None:
        """Puts the live values back."""
        self._used_values = [variable.get() for variable, _ in self._variables]
        for (owner, _), attributes in zip(self._owners, self._live_dicts, strict=False):
            object.__setattr__(owner, "__dict__", attributes)
        for (variable, _), value in zip(self._variables, self._live_values, strict=False):
            variable.set(value)

    def keep_other_writes(self, active: Writers) -> str | None:
        """Follows `end`, and repeats on the live objects what others have written to old values.

        Args:
            active: Has the threads that have run meanwhile.

        Returns:
            The name of a variable for which that cannot be done, if there is one.
        """
        conflicts = [
            variable.name
            for variable, before, after in self._assignments()
            if not self._keep_assignment(variable, before, after, active)
        ]
        for variable, used, before in self._containers:
            if not self._keep_contents(variable, used, before, active):
                conflicts.append(variable.name)
        return conflicts[0] if conflicts else None

    def is_grown_by_model(self, constant: Any) -> bool:
        """Follows `end`, and tells whether it is the model that has appended to a constant."""
        if not self._writers:
            return True
        holders = (variable for variable, held in self._swapped_in_containers() if held is constant)
        is_unused = any(_is_unused_by_model(variable, self._writers) for variable in holders)
        return not is_unused and self._writers.of_contents(constant) is not Writer.OTHER

    def _swapped_in_containers(self) -> Iterator[tuple[Variable, Any]]:
        """Gives each live variable that gets a copy of a container, with that copy."""
        yield from (pair for pair in self._variables if _is_container(pair[1]))
        for owner, attributes in self._owners:
            for name in attributes.keys() - objects.MODULE_FIELDS:
                if type(value := attributes[name]) not in objects.ATOMS and _is_container(value):
                    yield Variable(vars(owner), name), value

    def _assignments(self) -> Iterator[tuple[Variable, Any, Any]]:
        """Gives each variable that has changed during the swap, with its values at both ends."""
        for (variable, before), after in zip(self._variables, self._used_values, strict=False):
            if after is not before:
                yield variable, before, after
        dicts = zip(self._owners, self._live_dicts, self._dicts_before, strict=False)
        for (_, used), live, first in dicts:
            if _are_identical(used.values(), first.values()):
                continue
            for name in used.keys() | first.keys():
                if (after := used.get(name, UNSET)) is not (before := first.get(name, UNSET)):
                    yield Variable(live, name), before, after

    def _keep_assignment(
        self, variable: Variable, before: Any, after: Any, active: Writers
    ) -> bool:
        writer = active.of_entry(variable)
        if writer is Writer.MODEL and not active.model_cannot_assign(variable, after):
            return True
        # A number that was computed from an old value, as by `+= 1`, is wrong for the live one.
        is_number = isinstance(after, int | float) and not isinstance(after, bool)
        is_plain = type(after) in objects.ATOMS and not is_number
        if writer is Writer.BOTH or not (variable.get() is before or is_plain):
            return False
        variable.set(after)
        return True

    def _keep_contents(
        self, variable: Variable, used: Any, before: list[Any], active: Writers
    ) -> bool:
        live, after = variable.get(), _flatten(used)
        if live is used or not _is_container(live) or _are_identical(before, after):
            return True
        writers = _writers_within(live, active)
        if writers == {Writer.MODEL} and not _is_unused_by_model(variable, active):
            return True
        if Writer.BOTH in writers or len(_containers_in(used)) > 1 or _members_of(used):
            return False
        if isinstance(live, list | deque) and _are_identical(before, after[: len(before)]):
            live.extend(after[len(before) :])
        elif not isinstance(live, tuple) and _are_identical(before, _flatten(live)):
            objects.fill(live, objects.contents_of(used))
        else:
            return False
        return True

    def _leave_out_others(self) -> None:
        """An object that another thread uses keeps its `__dict__`, and is swapped name by name."""
        owners, variables = [], list(self._variables)
        for owner, attributes in self._owners:
            if self._writers.others.reaches(live := vars(owner)):
                variables += _pair_entries(live, attributes)
            else:
                owners.append((owner, attributes))
        self._owners, self._variables = owners, []
        seen: set[int] = set()
        for variable, old in variables:  # The list grows.
            if not self._writers.others.reaches(variable.owner):
                self._variables.append((variable, old))
                continue
            live = variable.get()
            if (parts := self._split(variable, live, old)) is not None:
                variables += [] if id(live) in seen else parts
                seen.add(id(live))
            elif not self._stays_live(variable, live, old):
                self._variables.append((variable, old))

    def _split(self, variable: Variable, live: Any, old: Any) -> list[tuple[Variable, Any]] | None:
        """Gives the entries or attributes of a value that is shared with another thread."""
        writers = self._writers
        if live is old or type(live) is not type(old) or variable.name in objects.MODULE_FIELDS:
            return None
        if not _is_container(live) or not writers.others.reaches(live):
            return None
        if writers.of_entry(variable) is not Writer.MODEL or writers.model.assigns(variable):
            return None  # The live value need not be the one that the stage saw.
        if isinstance(live, dict):
            is_written = writers.others.mutates(live, through_locals=True)
            return _pair_entries(live, old) if is_written else None
        if members := _members_of(live):
            return [(member, Variable(old, member.name).get()) for member in members]
        return None

    def _stays_live(self, variable: Variable, live: Any, old: Any) -> bool:
        """Whether another writes to it, and the stage does not need its old value."""
        writers = self._writers
        assigner = writers.of_entry(variable)
        found = {assigner}
        if variable.name not in objects.MODULE_FIELDS:
            found |= _writers_within(live, writers)
        if Writer.OTHER not in found or Writer.BOTH in found:
            return False
        if assigner is Writer.MODEL and writers.model.assigns(variable):
            return False
        is_read = writers.model.names(variable) and writers.model.reaches(variable.owner)
        if live is old or not (is_read or writers.model.reaches(live)):
            return True
        if not _is_container(live) or not _is_container(old):
            return False
        is_read_only = not writers.model.mutates(live, through_locals=True)
        return is_read_only and _are_identical(_flatten(live), _flatten(old))


def _is_unused_by_model(variable: Variable, writers: Writers) -> bool:
    """Whether the model's code has no way to the container that the variable holds."""
    is_unnamed = writers.model.reaches(variable.owner) and not writers.model.names(variable)
    return is_unnamed and writers.model_cannot_reach(variable.get(), variable.owner)


def _pair_entries(live: dict[Any, Any], old: dict[Any, Any]) -> list[tuple[Variable, Any]]:
    return [(Variable(live, key), old.get(key, UNSET)) for key in {**old, **live}]


def _is_container(value: Any) -> bool:
    """Whether a recomputation gets a copy of it, in which a write would be lost.

    That holds for containers, and for the plain objects whose `__dict__` cannot be swapped.
    """
    cls: Any = type(value)
    if (kind := objects.kind_of(cls)) is Kind.OBJECT:
        return not objects.can_swap_attributes(cls)
    return kind in (Kind.CONTAINER, Kind.TUPLE)


def _is_frozen(value: Any) -> bool:
    return type(value) is tuple and objects.ATOMS.issuperset(map(type, value))


def _members_of(value: Any) -> list[Variable]:
    """Gives the attributes of a plain object, and nothing for any other value."""
    cls: Any = type(value)
    if objects.kind_of(cls) is not Kind.OBJECT:
        return []
    return [Variable(value, name) for name in (*getattr(value, "__dict__", ()), *slots_of(cls))]


def _contents_of(container: Any) -> Any:
    if isinstance(container, dict | list | deque | set | tuple):
        return objects.contents_of(container)
    return {member.name: member.get() for member in _members_of(container)}


def _containers_in(value: Any, depth: int = _DEPTH) -> list[Any]:
    """Gives the value and the containers within it, or nothing if it is no container."""
    if depth == 0 or not _is_container(value):
        return []
    entries = objects.entries_of(_contents_of(value))
    return [value, *(inner for _, held in entries for inner in _containers_in(held, depth - 1))]


def _writers_within(value: Any, writers: Writers) -> set[Writer]:
    parts = _containers_in(value) or [value]
    found = set(map(writers.of_contents, parts))
    members = (member for part in parts if _is_container(part) for member in _members_of(part))
    return found.union(map(writers.of_variable, members))


def _flatten(container: Any) -> list[Any]:
    """Gives its keys and values, and those of the containers within it."""
    flat: list[Any] = []
    for contents in map(_contents_of, _containers_in(container)):
        flat += [*contents, *contents.values()] if isinstance(contents, dict) else contents
    return flat


def _are_identical(first: Collection[Any], second: Collection[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
