"""Finds the objects that some code may get to, and which of them it may write to.

Python does not record which thread has written to an object. But code can only write to an
attribute that it names, unless it computes the name. So a scan starts from some functions or stack
frames, and follows just the attributes, globals and closure variables that their code names.
"""

from collections import defaultdict, deque
from collections.abc import Iterable
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import nn

from shoestring.torch._memory.state import objects
from shoestring.torch._memory.state.bytecode import ANY_LOCAL, NO_OWNER, scan_names
from shoestring.torch._memory.state.objects import Kind
from shoestring.torch._memory.state.variables import (
    Variable,
    is_framework_module,
    is_installed,
    is_users_class,
    slots_of,
)

_REFLECTION = {"getattr", "setattr", "delattr", "vars", "globals", "__dict__", "__setattr__"}
_CALLED_BY_TORCH = {"forward", "backward"}
_CONSTRUCTORS = {"__init__", "__new__", "__post_init__", "__setstate__"}
_DATA = Kind.CONTAINER, Kind.ARRAY, Kind.TENSOR
_METHOD_PARTS = "__self__", "__func__", "fget", "fset"


class CodeScan:
    """What the code that starts from some roots may read and write.

    Args:
        roots: Stack frames, callables, modules, or objects that the code is given.
        max_objects: The scan stops after this many.
        calls_modules: The code runs the modules that it gets to, and so their hooks.
    """

    def __init__(self, roots: Iterable[Any], max_objects: int, *, calls_modules: bool) -> None:
        self._is_reflective = self._has_reflective_library = False
        self._calls_modules = calls_modules
        self._used = {"__wrapped__", "__getitem__", *(_CALLED_BY_TORCH if calls_modules else ())}
        self._read: set[str] = set()  # the names under which the user's own code reads data
        self._mutated: set[str] = set()
        self._assigned: dict[str, set[Any]] = defaultdict(set)  # each name's possible owners
        self._assigned_on_users: set[str] = set()  # those that the user's objects may get
        self._classes: dict[int, type] = {}  # of each object, and under the id of its `__dict__`
        self._found: dict[int, Any] = {}
        self._aliases: dict[int, set[str]] = defaultdict(set)  # the names that hold each object
        self._unused: dict[str, list[Any]] = defaultdict(list)  # values, until code names them
        self._unread: dict[str, list[Any]] = defaultdict(list)  # the same, for the user's data
        self._waiting: deque[tuple[str, Any]] = deque(("", root) for root in roots)
        while self._waiting and len(self._found) < max_objects:
            name, value = self._waiting.popleft()
            if type(value) not in objects.ATOMS:
                self._aliases[id(value)].add(name)
                if id(value) not in self._found:
                    self._found[id(value)] = value
                    self._visit(name, value)
        self._is_reflective |= bool(self._waiting)  # The scan was cut short.
        # From here on it knows objects by their ids, and keeps none of them alive.
        self._found = dict.fromkeys(self._found)
        self._waiting.clear()
        self._unused.clear()
        self._unread.clear()

    def may_compute_names(self, owner: Any = None) -> bool:
        """Whether the code may use attributes that it does not name, as with `getattr`.

        A library is taken to do so only on modules and on objects of a library's classes.

        Args:
            owner: The owner of a variable. With None, the answer is for any object.
        """
        if self._is_reflective or not self._has_reflective_library:
            return self._is_reflective
        if owner is None:
            return True
        return id(owner) in self._classes and not self._is_users(owner)

    def knows_class_of(self, attributes: dict[str, Any]) -> bool:
        """Whether the dict is the `__dict__` of an object that the scan has found."""
        return id(attributes) in self._classes

    def reaches(self, value: Any) -> bool:
        """Whether the code may get hold of the object."""
        return id(value) in self._found

    def names(self, variable: Variable) -> bool:
        """Whether the code has the variable's name in it, for this owner or another."""
        names = self._read if self._is_users(variable.owner) else self._used
        return not names.isdisjoint(self._names_of(variable))

    def assigns(self, variable: Variable) -> bool:
        """Whether the code assigns to the variable's name, for this owner or another."""
        if self._is_users(variable.owner):
            return variable.name in self._assigned_on_users
        return any(name in self._assigned for name in self._names_of(variable))

    def assigns_to_owner(self, variable: Variable) -> bool:
        """As `assigns`, but leaves out assignments whose owner has another name or class."""
        key = id(variable.owner)
        owners = {
            ANY_LOCAL,
            *(() if key in self._classes else [NO_OWNER]),
            *self._aliases.get(key, ()),
        }
        owners.update(base.__qualname__ for base in self._classes.get(key, object).__mro__)
        found = (self._assigned.get(name, set()) for name in self._names_of(variable))
        return self.reaches(variable.owner) and not all(map(owners.isdisjoint, found))

    def mutates(self, value: Any, *, through_locals: bool) -> bool:
        """Whether the code changes the object in place, under a name that holds it.

        With `through_locals`, a change to any local variable counts too, as it may hold the object.
        """
        if not self.reaches(value):
            return False
        is_named = not self._mutated.isdisjoint(self._aliases[id(value)])
        return is_named or (through_locals and ANY_LOCAL in self._mutated)

    def _is_users(self, owner: Any) -> bool:
        return _is_users_object(self._classes.get(id(owner), object))

    def _names_of(self, variable: Variable) -> Iterable[str]:
        is_cell = variable.name == "cell_contents"
        return self._aliases.get(id(variable.owner), ()) if is_cell else (variable.name,)

    def _visit(self, name: str, value: Any) -> None:
        cls: Any = type(value)
        kind = objects.kind_of(cls)
        if cls is FrameType:
            own_class = (
                type(value.f_locals["self"]).__qualname__ if "self" in value.f_locals else ""
            )
            self._visit_code(value.f_code, value.f_globals, own_class)
            if value.f_locals is not value.f_globals:
                self._waiting += dict(value.f_locals).items()
        elif cls is FunctionType:
            self._visit_function(value)
        elif kind is Kind.METHOD:
            parts = (getattr(value, part, None) for part in _METHOD_PARTS)
            self._waiting += (("", part) for part in parts)
        elif kind is Kind.PARTIAL:
            self._waiting += ((name, part) for part in (value.func, value.args, value.keywords))
        elif kind is Kind.WEAK:
            self._waiting.append((name, objects.referent_of(value)))
        elif kind is Kind.CONTAINER or kind is Kind.TUPLE:
            self._visit_entries(name, value)
        elif issubclass(cls, type):
            self._visit_class(value)
        elif issubclass(cls, ModuleType):
            self._visit_python_module(value)
        elif kind not in (Kind.TENSOR, Kind.ARRAY, Kind.GENERATOR):
            self._visit_attributes(value)

    def _visit_code(self, code: CodeType, own_globals: dict[str, Any], own_class: str) -> None:
        names = scan_names(code)
        for name in names.used - self._used:
            self._waiting += ((name, value) for value in self._unused.pop(name, ()))
        self._used |= names.used
        if not is_installed(code.co_filename):
            for name in names.read - self._read:
                self._waiting += ((name, value) for value in self._unread.pop(name, ()))
            self._read |= names.read
        is_framework = is_framework_module(own_globals.get("__name__"))
        for name, owner in names.assigned:
            if not is_framework or (owner == "self" and self._calls_modules):
                self._assigned[name].add((own_class or ANY_LOCAL) if owner == "self" else owner)
                if owner != NO_OWNER and not (owner == "self" and is_installed(code.co_filename)):
                    self._assigned_on_users.add(name)
        if not is_framework:
            self._mutated |= names.mutated
            if not _REFLECTION.isdisjoint(names.used):
                self._has_reflective_library |= is_installed(code.co_filename)
                self._is_reflective |= not is_installed(code.co_filename)
            self._found[id(own_globals)] = own_globals
            held = [(name, own_globals[name]) for name in names.used if name in own_globals]
            if not is_installed(code.co_filename):
                self._waiting += held
            elif self._calls_modules:  # A library's classes and registries would take long to scan.
                self._waiting += (pair for pair in held if _is_function_or_framework(pair[1]))

    def _visit_function(self, function: FunctionType) -> None:
        scope = function.__qualname__.rpartition(".")[0]
        own_class = "" if scope.endswith("<locals>") else scope
        self._visit_code(function.__code__, function.__globals__, own_class)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self._found[id(cell)] = cell
            self._aliases[id(cell)].add(name)
            self._waiting.append((name, Variable(cell, "cell_contents").get()))
        self._waiting += (("", part) for part in (function.__defaults__, function.__kwdefaults__))
        self._offer(vars(function))

    def _visit_entries(self, name: str, container: Any) -> None:
        if isinstance(container, dict):
            entries = objects.last_values(dict.items(container))
            self._waiting += ((name, value) for _, value in entries)
            self._waiting += (entry for entry in entries if isinstance(entry[0], str))
        elif not isinstance(container, set):
            last = objects.last_values(container)
            self._waiting += ((name, value) for value in last)

    def _visit_class(self, cls: type) -> None:
        is_ours = str(cls.__module__).startswith("shoestring.torch._memory")
        if cls is nn.Module or is_ours or cls.__module__ in ("builtins", "threading"):
            return
        self._waiting += (("", base) for base in cls.__bases__)
        if is_framework_module(cls.__module__) and not self._calls_modules:
            return
        runs_special = self._calls_modules or is_users_class(cls)
        for name, member in vars(cls).copy().items():
            is_special = runs_special and name.startswith("__") and name not in _CONSTRUCTORS
            if is_special and isinstance(member, FunctionType):  # Python calls it unnamed.
                self._waiting.append((name, member))
            elif name not in _CONSTRUCTORS:
                self._offer_one(name, member)

    def _visit_python_module(self, module: ModuleType) -> None:
        """Of the frameworks, it follows only the ways to the shared random generators."""
        name = vars(module).get("__name__")
        if name == "numpy":
            self._offer_one("random", vars(module).get("random"))
        elif name in ("random", "numpy.random") or not is_framework_module(name):
            self._aliases[id(vars(module))] = self._aliases[id(module)]
            self._offer(vars(module))

    def _visit_attributes(self, value: Any) -> None:
        cls: Any = type(value)
        self._waiting.append(("", cls))
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:
            attributes = None
        self._classes[id(value)] = cls
        if attributes is not None:
            self._classes[id(attributes)] = cls
            self._aliases[id(attributes)] = self._aliases[id(value)]
            self._offer(attributes, is_users=self._calls_modules and _is_users_object(cls))
        if issubclass(cls, nn.Module):
            self._visit_tables(attributes)
        for name in slots_of(cls):
            self._offer_one(name, Variable(value, name).get())

    def _visit_tables(self, attributes: dict[str, Any]) -> None:
        """Takes a module's. torch uses its hooks, weights and children without naming them."""
        for name in objects.filled_tables(attributes):
            table = attributes[name]
            if self._calls_modules:
                self._waiting.append((name, table))
            elif name in ("_modules", "_parameters", "_buffers") and isinstance(table, dict):
                for key, value in table.copy().items():
                    self._offer_one("__getitem__" if key.isdigit() else key, value)

    def _offer(self, namespace: dict[str, Any], *, is_users: bool = False) -> None:
        """A library does not know the data in the user's objects, whatever names it uses."""
        self._found[id(namespace)] = namespace
        for name, value in namespace.copy().items():
            cls: Any = type(value)
            if cls in objects.ATOMS or name in objects.MODULE_FIELDS:
                continue
            if is_users and name not in self._read and objects.kind_of(cls) in _DATA:
                self._unread[name].append(value)
            else:
                self._offer_one(name, value)

    def _offer_one(self, name: str, value: Any) -> None:
        """Follows the value if any code names it, now or later."""
        if name in self._used:
            self._waiting.append((name, value))
        else:
            self._unused[name].append(value)


@lru_cache(1024)
def _is_users_object(cls: type) -> bool:
    """Whether the user has written the class and all its bases, unlike a module's."""
    return all(map(is_users_class, cls.__mro__[:-1])) and cls is not object


def _is_function_or_framework(value: Any) -> bool:
    if type(value) is ModuleType:
        return is_framework_module(value.__name__)
    return type(value) is FunctionType
