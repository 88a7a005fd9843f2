"""Reads from a function's bytecode which names it uses, assigns to, and changes in place."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_MUTATORS = {
    *("append", "appendleft", "extend", "extendleft", "insert", "pop", "popleft", "popitem"),
    *("add", "discard", "remove", "clear", "update", "setdefault", "sort", "reverse", "fill"),
}


_LIBRARIES = {"F", "math", "nn", "np", "torch"}  # as they are usually imported
NO_OWNER = "<none>"  # stands as the owner of a key, a global or a closure's variable
ANY_LOCAL = "<local>"  # stands for a local variable, which may hold any object


class CodeNames(NamedTuple):
    """The names in a piece of code, by what it does with them."""

    used: frozenset[str]  # with its string constants, which may be keys or go to `getattr`
    read: frozenset[str]  # those that may give data, unlike `log` in `x.log()` or `torch.log`
    # The name and the owner's name, as in `owner.name = 1`. Keys and globals count as names too.
    assigned: frozenset[tuple[str, str]]
    mutated: frozenset[str]  # as in `name.append(1)` or `x.name[i] = 1`


@lru_cache(4096)
def scan_names(code: CodeType) -> CodeNames:
    """Reads the code, and the functions that it defines. The result may list too much."""
    used, assigned, mutated = set[str](), set[tuple[str, str]](), set[str]()
    read: set[str] = set()
    for inner in _nested_code(code):
        used.update(inner.co_names, inner.co_freevars)
        used.update(constant for constant in inner.co_consts if isinstance(constant, str))
        loads: list[dis.Instruction] = []  # since the last store, and so of this statement
        steps = list(dis.get_instructions(inner))
        for index, step in enumerate(steps):
            operation, _, target = step.opname.partition("_")
            if operation == "LOAD":
                is_attribute = target in ("ATTR", "METHOD")
                if is_attribute and (step.argval in _MUTATORS or _is_in_place(step.argval)):
                    mutated |= _receiver_names(loads)
                if isinstance(step.argval, str) and not _loads_function(steps, index):
                    read.add(step.argval)
                loads.append(step)
            elif operation in ("STORE", "DELETE") or step.opname == "POP_TOP":
                if target in ("SUBSCR", "SLICE"):
                    keys = (load.argval for load in loads if load.opname == "LOAD_CONST")
                    assigned.update((key, NO_OWNER) for key in keys if isinstance(key, str))
                    mutated |= _receiver_names(loads, is_indexed=True)
                elif target in ("ATTR", "GLOBAL", "DEREF", "NAME"):
                    owner = _owner_name(steps, index) if target == "ATTR" else NO_OWNER
                    assigned.add((step.argval, owner))
                    if any(load.argval == step.argval for load in loads):  # as in `name += [1]`
                        mutated.add(step.argval)
                loads = []
    return CodeNames(frozenset(used), frozenset(read), frozenset(assigned), frozenset(mutated))


def _loads_function(steps: list[dis.Instruction], load: int) -> bool:
    """Whether the instruction loads a method to call it, or an attribute of a usual library."""
    step, before = steps[load], steps[load - 1]
    if step.opname != "LOAD_ATTR":
        return step.opname == "LOAD_METHOD"
    return "NULL" in step.argrepr or (
        before.opname == "LOAD_GLOBAL" and before.argval in _LIBRARIES
    )


def _owner_name(steps: list[dis.Instruction], store: int) -> str:
    """Gives the `owner` of the instruction that stores in `owner.name = 1` or `owner.name += 1`."""
    if steps[store - 1].opname in ("SWAP", "ROT_TWO"):  # `+=` has loaded the owner, and copied it.
        copies = (i for i in range(store - 1, 0, -1) if steps[i].opname in ("COPY", "DUP_TOP"))
        store = next(copies, store)
    load = steps[store - 1]
    name = load.argval[-1] if "FAST" in load.opname and type(load.argval) is tuple else load.argval
    is_named = load.opname in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF") or name == "self"
    return str(name) if is_named else ANY_LOCAL


def _is_in_place(method: str) -> bool:
    return method.endswith("_") and not method.startswith("_")  # as torch names them


def _receiver_names(loads: list[dis.Instruction], *, is_indexed: bool = False) -> set[str]:
    """Gives the names that may hold the object which a statement changes, from its loads so far."""
    named = [load for load in loads if load.opname != "LOAD_CONST" and load.argval]
    names: set[str] = set()
    for load, following in zip(named, [*named[1:], None], strict=True) if named else ():
        is_path = following is not None and following.opname == "LOAD_ATTR"  # the `x` of `x.name`
        if following is None or (is_indexed and not is_path):
            names.update(load.argval if isinstance(load.argval, tuple) else [load.argval])
            names.update([ANY_LOCAL] if "FAST" in load.opname else [])
    return names


@lru_cache(4096)
def names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Gives the globals that the code uses, and its globals and attributes together."""
    codes = list(_nested_code(code))
    steps = (step for inner in codes for step in dis.get_instructions(inner))
    own = frozenset(step.argval for step in steps if step.opname.endswith("_GLOBAL"))
    return own, frozenset(name for inner in codes for name in inner.co_names)


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    """Gives the code, and that of the functions and comprehensions that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)
