"""The variables that code can reach without being given them: closures, globals and classes."""

import dis
import sys
import sysconfig
import threading
from collections import OrderedDict
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import torch

UNSET = object()
FUNCTION_PARTS = "__defaults__", "__kwdefaults__", "__dict__"

_FRAMEWORKS = sys.stdlib_module_names | {"torch", "numpy", "shoestring"}


class Variable(NamedTuple):
    """An attribute of an object, or an entry of a dict of globals."""

    owner: Any
    name: str

    def get(self) -> Any:
        """Gives its value, or `UNSET`."""
        owner, name = self
        if isinstance(owner, dict):
            return dict.get(owner, name, UNSET)
        if isinstance(owner, type):
            return vars(owner).get(name, UNSET)
        try:
            return getattr(owner, name)
        except (AttributeError, ValueError):  # The second is an empty cell's.
            return UNSET

    def set(self, value: Any) -> None:
        """Goes past a class's own `__setattr__`, which a frozen dataclass uses to refuse."""
        if self.get() is value:
            return
        if value is UNSET and isinstance(self.owner, dict):
            _dict_base_of(self.owner).__delitem__(self.owner, self.name)
        elif value is UNSET:
            delattr(self.owner, self.name)
        elif isinstance(self.owner, dict):
            _dict_base_of(self.owner).__setitem__(self.owner, self.name, value)
        elif isinstance(self.owner, type | threading.local | torch.jit.ScriptModule):
            setattr(self.owner, self.name, value)
        else:
            object.__setattr__(self.owner, self.name, value)


def _dict_base_of(owner: dict[Any, Any]) -> Any:
    return OrderedDict if isinstance(owner, OrderedDict) else dict


def is_framework(value: type | FunctionType) -> bool:
    """Whether it belongs to Python, torch, NumPy or this package, whose state is their own."""
    is_class = isinstance(value, type)
    module = value.__module__ if is_class else value.__globals__.get("__name__")  # type: ignore[union-attr]
    return is_framework_module(module)


def is_framework_module(name: object) -> bool:
    """As `is_framework`, for the name of a Python module."""
    return str(name).partition(".")[0] in _FRAMEWORKS


def variables_of(value: Any) -> list[Variable]:
    """Gives those of a function or a class, and those attributes that are not in `vars(value)`."""
    if _has_only_a_dict(type(value)):  # type: ignore[arg-type]
        return []
    if isinstance(value, FunctionType):
        return _of_function(value)
    if isinstance(value, type):
        return [Variable(base, name) for base in _own_classes(value) for name in _members(base)]
    if isinstance(value, threading.local):
        return [Variable(value, name) for name in vars(value)]
    if isinstance(value, torch.jit.ScriptModule):
        names = "training", *value._parameters.keys(), *value._buffers.keys()
        return [Variable(value, name) for name in names]
    return [Variable(value, name) for name in slots_of(type(value))]  # type: ignore[arg-type]


@lru_cache(1024)
def slots_of(kind: type) -> list[str]:
    """Gives the names of its instances' slots."""
    bases = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [n for own in bases for n, v in own.items() if isinstance(v, MemberDescriptorType)]


@lru_cache(1024)
def _has_only_a_dict(kind: type) -> bool:
    special: Any = FunctionType, type, threading.local, torch.jit.ScriptModule
    return not issubclass(kind, special) and not slots_of(kind)


def _of_function(function: FunctionType) -> list[Variable]:
    if is_framework(function):
        # torch wraps the user's functions, as `no_grad` does.
        wrapped = vars(function).get("__wrapped__")
        return [own for own in parts_of(function) if wrapped is not None and own.get() is wrapped]
    return parts_of(function) + globals_of(function)


def parts_of(function: FunctionType) -> list[Variable]:
    """Gives the variables that go when the function goes: its closure, defaults and attributes."""
    cells = [Variable(cell, "cell_contents") for cell in function.__closure__ or ()]
    return cells + [Variable(function, name) for name in FUNCTION_PARTS]


def globals_of(function: FunctionType) -> list[Variable]:
    """Gives those that it names, also in another module. An installed library has none."""
    if is_installed(function.__code__.co_filename):
        return []
    own, attributes = names_in(function.__code__)
    found = [Variable(function.__globals__, name) for name in own]
    for value in [variable.get() for variable in found + parts_of(function)]:
        if isinstance(value, ModuleType) and _is_own_module(value):
            found += [Variable(vars(value), name) for name in attributes & vars(value).keys()]
    return found


def _members(kind: type) -> list[str]:
    """Leaves out what Python puts in a class, and special methods such as `__init__`."""
    names = (name for name in vars(kind) if name != "_abc_impl")
    return [name for name in names if name == "__call__" or not name.startswith("__")]


@lru_cache(1024)
def _own_classes(kind: type) -> list[type]:
    bases = (base for base in kind.__mro__ if not is_framework(base))
    return [base for base in bases if _is_own_module(sys.modules.get(base.__module__))]


def _is_own_module(module: ModuleType | None) -> bool:
    """An installed library's globals are registries and caches, which are costly to follow."""
    names = {} if module is None else vars(module)
    is_known = is_framework_module(names.get("__name__"))
    return not is_known and not is_installed(names.get("__file__") or "")


@lru_cache(1024)
def is_installed(path: str) -> bool:
    """Whether a source file belongs to an installed library or to Python."""
    return "-packages" in path or path.startswith(sysconfig.get_path("stdlib"))


@lru_cache(4096)
def names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Gives the globals that it uses, and all the names that it uses."""
    codes = list(nested_code(code))
    steps = (step for inner in codes for step in dis.get_instructions(inner))
    own = frozenset(step.argval for step in steps if step.opname.endswith("_GLOBAL"))
    return own, frozenset(name for inner in codes for name in inner.co_names)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Gives the code, and that of the functions and comprehensions that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)
