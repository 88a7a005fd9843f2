"""Makes private copies of the state that a stage can reach, for its recomputations.

`Capture` copies the live state before a call first runs. `Replay` copies that capture for each
recomputation, which may change its copy.

The step's graph holds the capture, and Python's collector cannot free a cycle through the graph. So
a capture must not hold a live object that may come to hold one of the graph's tensors.
"""

import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from functools import partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from shoestring.torch._memory.state import objects
from shoestring.torch._memory.state.constants import MAX_ARRAY, Constants, is_large
from shoestring.torch._memory.state.objects import Kind
from shoestring.torch._memory.state.variables import (
    FUNCTION_PARTS,
    UNSET,
    Variable,
    globals_of,
    is_framework,
    parts_of,
    slots_of,
    variables_of,
)

_BLANK = objects.fresh_tables()
_MAX_OUTSIDE_MODULES = 64  # that are searched inside modules which a stage only refers to

StandIn = Callable[[torch.Tensor], torch.Tensor]
Fill = Callable[[Any, Any], None]  # takes an original and its empty copy


class ModuleCopy(NamedTuple):
    """A module's attributes, as they were."""

    module: nn.Module
    attributes: dict[str, Any]
    tables: tuple[str, ...]  # the names of its tables that are not empty
    others: tuple[str, ...]  # those of the other attributes that may hold state


class Copies(NamedTuple):
    """The result of a `Capture`. It refers to the original objects and functions only weakly."""

    modules: list[ModuleCopy]  # starting with the stage and its descendants
    variables: list[tuple[Variable, Any]]  # each with a copy of its value
    functions: list[tuple[FunctionType, weakref.ref[FunctionType]]]  # each with its original
    sources: dict[int, weakref.ref[Any]]  # plain objects, by their copies' ids
    generators: list[Any]
    constants: list[Any]
    ids: set[int]  # of all that it has made, and of the tensors' stand-ins


class _Copier(ABC):
    """Copies each object once, breadth first. `made` has the copies by the originals' ids."""

    def __init__(self, stand_in: StandIn) -> None:
        self.made: dict[int, Any] = {}
        self._stand_in = stand_in
        self._originals: list[Any] = []  # so that no id is used again
        self._waiting: deque[tuple[Fill, Any, Any, int]] = deque()
        self._depth = 0

    @abstractmethod
    def copy(self, value: Any) -> Any:
        """Gives the value itself, or a copy that may be empty until `finish` has run."""

    def finish(self) -> None:
        """Fills the copies that are still empty."""
        while self._waiting:
            fill, original, made, self._depth = self._waiting.popleft()
            fill(original, made)
        self._depth = 0

    def _note(self, original: Any, made: Any, fill: Fill | None = None) -> Any:
        self._originals.append(original)
        self.made[id(original)] = made
        if fill is not None:
            self._waiting.append((fill, original, made, self._depth + 1))
        return made

    def _copy_data(self, value: Any, kind: Kind) -> Any:
        if type(value) in (dict, list):
            return self._note(value, value.copy(), lambda _, made: self._copy_entries(made))
        if kind is Kind.CONTAINER:
            return self._note(value, objects.empty_like(value), self._fill_container)
        if kind is Kind.OBJECT:
            return self._note(value, objects.blank_like(value), self._fill_object)
        if kind is Kind.TUPLE:
            return self._note(value, objects.tuple_like(value, self._copy_entries(list(value))))
        return self._note(value, value.copy("K") if kind is Kind.ARRAY else self._rebind(value))

    def _copy_function(self, function: FunctionType) -> Any:
        """Copies a function with its closure, in which a hook may collect activations."""
        cells = tuple(
            self.made[id(cell)]
            if id(cell) in self.made
            else self._note(cell, CellType(), self._fill_cell)
            for cell in function.__closure__ or ()
        )
        made = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
        return self._note(function, made, self._fill_function)

    def _fill_cell(self, original: CellType, made: CellType) -> None:
        Variable(made, "cell_contents").set(self.copy(Variable(original, "cell_contents").get()))

    def _fill_function(self, original: FunctionType, made: FunctionType) -> None:
        for name in FUNCTION_PARTS:
            setattr(made, name, self.copy(getattr(original, name)))

    def _rebind(self, value: Any) -> Any:
        if isinstance(value, partial):
            function, args = self.copy(value.func), self.copy(value.args)
            keywords = self._copy_entries(value.keywords.copy())
            return partial(function, *args, **keywords) if type(value) is partial else value
        self.copy(getattr(value, "fget" if isinstance(value, property) else "__func__", None))
        owner = getattr(value, "__self__", None)
        if (twin := self.copy(owner)) is owner:
            return value
        if isinstance(value, BuiltinMethodType):
            return getattr(twin, value.__name__)
        return MethodType(value.__func__, twin)

    def _fill_container(self, original: Any, made: Any) -> None:
        contents = objects.contents_of(original)
        # A set's members are found by their hashes, which copies would not share.
        objects.fill(made, contents if isinstance(original, set) else self._copy_entries(contents))

    def _fill_object(self, original: Any, made: Any) -> None:
        if attributes := getattr(original, "__dict__", None):
            vars(made).update(self._copy_entries(attributes.copy()))
        for name in slots_of(type(original)):  # type: ignore[arg-type]
            if (held := Variable(original, name).get()) is not UNSET:
                object.__setattr__(made, name, self.copy(held))

    def _copy_entries(self, contents: Any) -> Any:
        for key, held in objects.entries_of(contents):
            contents[key] = self.copy(held)
        return contents

    def _copy_attributes(self, source: ModuleCopy, empty: dict[str, Any]) -> dict[str, Any]:
        own, made = source.attributes, source.attributes | empty
        for name in source.tables:
            if not isinstance(held := own[name], dict):  # as in a scripted module
                made[name] = held
                continue
            made[name] = table = held.copy()
            if name != "_modules":
                for key, value in held.items():
                    table[key] = self.copy(value)
        for name in source.others:
            made[name] = self.copy(own[name])
        return made


class Capture(_Copier):
    """Copies the live state. Modules, classes, generators and constants are noted, not copied.

    Args:
        stand_in: Gives what takes a tensor's place in the copy.
        modules: A stage and all its descendants.
    """

    def __init__(self, stand_in: StandIn, modules: list[nn.Module], constants: Constants) -> None:
        super().__init__(stand_in)
        self._found = Copies([], [], [], {}, [], [], set())
        self._known = constants
        self._allowance = objects.MAX_OBJECTS + objects.OBJECTS_A_MODULE * len(modules)
        self._outside_allowance = _MAX_OUTSIDE_MODULES
        self.made |= {id(module): module for module in modules}
        for module in modules:
            self._search_module(module)

    def copy(self, value: Any) -> Any:
        """Gives a copy of the value. After a few thousand objects, it gives the value itself."""
        if id(value) in self.made:
            return self.made[id(value)]
        kind = objects.kind_of(type(value))  # type: ignore[arg-type]
        if kind is Kind.TENSOR:
            return self._note(value, self._stand_in(value))
        if kind is Kind.OPAQUE or kind is Kind.ITERATOR or self._depth > objects.MAX_DEPTH:
            return value
        if kind is Kind.SCOPE and _has_parts(value):
            self._found.functions.append((made := self._copy_function(value), weakref.ref(value)))
            self._note_variables(globals_of(value))
            return made
        if kind is Kind.SCOPE:
            return self._note(value, value, self._search_variables)
        if kind is Kind.MODULE:
            return self._note(value, value, self._search_outside_module)
        if kind is Kind.METHOD or kind is Kind.PARTIAL:
            return self._copy_data(value, kind)
        if kind is Kind.GENERATOR:
            self._found.generators.append(value)
        elif kind is Kind.WEAK:
            self.copy(objects.referent_of(value))
        elif id(value) in self._known:
            self._found.constants.append(value)
        elif self._allowance > 0 and _is_worth_copying(value, kind):
            self._allowance -= 1
            made = self._copy_data(value, kind)
            if kind is Kind.OBJECT:
                self.copy(type(value))
                if objects.can_swap_attributes(type(value)):  # type: ignore[arg-type]
                    self._found.sources[id(made)] = weakref.ref(value)
            return made
        return self._note(value, value)

    def copies(self) -> Copies:
        """Gives the result. Call it last, after `finish`."""
        for original in self._originals:
            made = self.made[id(original)]
            if made is not original or issubclass(type(made), torch.Tensor):
                self._found.ids.add(id(made))
        return self._found

    def _search_module(self, module: nn.Module) -> None:
        own = vars(module).copy()
        tables, others = objects.filled_tables(own), objects.own_attributes(own)
        attributes = self._copy_attributes(ModuleCopy(module, own, tables, others), _BLANK)
        self._found.modules.append(ModuleCopy(module, attributes, tables, others))
        self.copy(type(module))
        self._search_variables(module)

    def _search_outside_module(self, module: nn.Module, _: Any) -> None:
        self._search_module(module)
        for child in module._modules.values():
            if self._outside_allowance > 0 and id(child) not in self.made:
                self._outside_allowance -= 1
                self.copy(child)

    def _search_variables(self, value: Any, _: Any = None) -> None:
        self._note_variables(variables_of(value))

    def _note_variables(self, variables: list[Variable]) -> None:
        for variable in variables:
            self._found.variables.append((variable, self.copy(variable.get())))


class Replay(_Copier):
    """Copies a capture for one recomputation.

    A plain object or a function that is still alive is not replaced, since it may be a dict's key
    or be reached by a way that was not searched. It gets its old attributes for the run instead.

    Attributes:
        owners: The modules and those objects, each with the `__dict__` that it is to have.
        variables: Each with the value that it is to have.
    """

    def __init__(self, stand_in: StandIn, copies: Copies) -> None:
        super().__init__(stand_in)
        self._copies = copies
        self.owners: list[tuple[Any, dict[str, Any]]] = []
        variables = list(copies.variables)
        for copy, reference in copies.functions:
            if (source := reference()) is not None:
                self.made[id(copy)] = source
                cells = map(id, copy.__closure__ or ())
                self.made.update(zip(cells, source.__closure__ or (), strict=True))
                variables += zip(parts_of(source), map(Variable.get, parts_of(copy)), strict=True)
        self.variables = [(variable, self.copy(value)) for variable, value in variables]
        for own in copies.modules:
            self.owners.append((own.module, self._copy_attributes(own, objects.fresh_tables())))

    def copy(self, value: Any) -> Any:
        """Takes a value from the capture, and gives what the recomputation sees in its place."""
        if id(value) not in self._copies.ids:
            return value
        if id(value) in self.made:
            return self.made[id(value)]
        if (kind := objects.kind_of(type(value))) is Kind.TENSOR:  # type: ignore[arg-type]
            return self._note(value, self._stand_in(value))
        if kind is Kind.SCOPE:
            return self._copy_function(value)
        reference = self._copies.sources.get(id(value))
        if reference is not None and (source := reference()) is not None:
            return self._note(value, source, self._swap)
        return self._copy_data(value, kind)

    def _swap(self, copy: Any, source: Any) -> None:
        self.owners.append((source, self._copy_entries(vars(copy).copy())))


def _has_parts(value: Any) -> bool:
    if not isinstance(value, FunctionType) or is_framework(value):
        return False
    return bool(value.__closure__ or value.__defaults__ or value.__kwdefaults__ or vars(value))


def _is_worth_copying(value: Any, kind: Kind) -> bool:
    if kind is Kind.OBJECT:
        return not objects.is_shared(getattr(value, "__dict__", {})) and not _is_sentinel(value)
    if kind is Kind.ARRAY:
        return bool(value.size <= MAX_ARRAY)
    return kind is Kind.CONTAINER or not is_large(value)


def _is_sentinel(value: Any) -> bool:
    """Whether the object has no attributes, so that only its identity matters."""
    cls: Any = type(value)
    return not (objects.can_swap_attributes(cls) or slots_of(cls) or getattr(value, "__dict__", []))
