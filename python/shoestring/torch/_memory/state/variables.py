"""Finds the variables that code can reach without being given them: closures, globals, classes."""

import sys
import sysconfig
import threading
from collections import OrderedDict
from functools import lru_cache
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import torch

from shoestring.torch._memory.state.bytecode import names_in

UNSET = object()
FUNCTION_PARTS = "__defaults__", "__kwdefaults__", "__dict__"

_FRAMEWORKS = sys.stdlib_module_names | {"torch", "numpy", "shoestring"}


class Variable(NamedTuple):
    """An attribute of an object, or an entry of a dict such as a module's globals."""

    owner: Any
    name: str

    def get(self) -> Any:
        """Gives the variable's value, or `UNSET` if it has none."""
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
        """Sets the value, bypassing a class's own `__setattr__`, such as a frozen dataclass's."""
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
    """Whether a class or function belongs to Python, torch, NumPy or shoestring."""
    is_class = isinstance(value, type)
    module = value.__module__ if is_class else value.__globals__.get("__name__")  # type: ignore[union-attr]
    return is_framework_module(module)


def is_framework_module(name: object) -> bool:
    """As `is_framework`, for the name of a Python module."""
    return str(name).partition(".")[0] in _FRAMEWORKS


def variables_of(value: Any) -> list[Variable]:
    """Gives the variables of a function or a class, or an object's slots and the like."""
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
    """Gives the names of the slots that the class's instances have."""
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
    """Gives the variables that belong to a function: its closure, defaults and attributes."""
    cells = [Variable(cell, "cell_contents") for cell in function.__closure__ or ()]
    return cells + [Variable(function, name) for name in FUNCTION_PARTS]


def globals_of(function: FunctionType) -> list[Variable]:
    """Gives the globals that a function names, also as `module.name`. It skips libraries."""
    if is_installed(function.__code__.co_filename):
        return []
    own, attributes = names_in(function.__code__)
    found = [Variable(function.__globals__, name) for name in own]
    for value in [variable.get() for variable in found + parts_of(function)]:
        if isinstance(value, ModuleType) and _is_own_module(value):
            found += [Variable(vars(value), name) for name in attributes & vars(value).keys()]
    return found


def is_users_class(kind: type) -> bool:
    """Whether the user's own code defines the class, and not Python or a library."""
    return kind in _own_classes(kind)


def _members(kind: type) -> list[str]:
    """Gives the names of a class's attributes, without special ones such as `__init__`."""
    names = (name for name in vars(kind) if name != "_abc_impl")
    return [name for name in names if name == "__call__" or not name.startswith("__")]


@lru_cache(1024)
def _own_classes(kind: type) -> list[type]:
    bases = (base for base in kind.__mro__ if not is_framework(base))
    return [base for base in bases if _is_own_module(sys.modules.get(base.__module__))]


def _is_own_module(module: ModuleType | None) -> bool:
    """Whether a module is the user's. A library's registries are slow to search."""
    names = {} if module is None else vars(module)
    is_known = is_framework_module(names.get("__name__"))
    return not is_known and not is_installed(names.get("__file__") or "")


@lru_cache(1024)
def is_installed(path: str) -> bool:
    """Whether a source file belongs to an installed library or to Python."""
    return "-packages" in path or path.startswith(sysconfig.get_path("stdlib"))
