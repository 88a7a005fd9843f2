"""Reading a pickle as inert data. No name in it is looked up, and nothing is called or hashed."""

import io
import pickletools
import warnings
from dataclasses import dataclass, field
from typing import Any

from shoestring._checkpoint.containers.scan_result import Malformed, MappedReader
from shoestring._checkpoint.files.inputs import ByteArray

_MOST_STEPS = 1 << 22  # enough for over 100,000 tensors
_LONGEST_VALUE = 1 << 16  # Longer ones are skipped, as they are no names or sizes.

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
DICT, LIST, SET = "builtins.dict", "builtins.list", "builtins.set"
_EMPTY = {"EMPTY_DICT": DICT, "EMPTY_LIST": LIST, "EMPTY_SET": SET}


@dataclass(eq=False, slots=True)
class Name:
    """A class or a function, such as "collections.OrderedDict"."""

    text: str


@dataclass(eq=False, slots=True)
class Object:
    """What a call would have made, and what the pickle then puts into it."""

    maker: str
    arguments: Any = ()
    items: list[tuple[Any, Any]] = field(default_factory=list)
    elements: list[Any] = field(default_factory=list)
    state: Any = None


@dataclass(eq=False, slots=True)
class Persistent:
    """What lies outside the pickle, as torch's storages do."""

    key: Any


def load(data: ByteArray, outside: list[Persistent] | None = None) -> tuple[Any, int]:
    """Gives the value at the start of these bytes, and its size. Dicts and lists are Objects.

    Each Persistent in it is also added to `outside`.
    """
    try:
        with warnings.catch_warnings():  # about escapes in the oldest protocol's strings
            warnings.simplefilter("ignore")
            return _Machine(io.BufferedReader(MappedReader(data))).run(
                [] if outside is None else outside
            )
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise Malformed("its pickle is cut short or damaged") from None


class _Machine:
    def __init__(self, stream: "io.BufferedReader") -> None:
        self._stream = stream
        self._stack: list[Any] = []
        self._marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def run(self, outside: list[Persistent]) -> tuple[Any, int]:
        for _ in range(_MOST_STEPS):
            opcode = _OPCODES[self._stream.read(1)[0]]
            if opcode.name == "STOP":
                return self._stack[-1], self._stream.tell()
            self._step(opcode, opcode.arg and self._argument(opcode.arg))
            if opcode.name == "BINPERSID":
                outside.append(self._stack[-1])
        raise Malformed(f"its pickle has over {_MOST_STEPS:,} steps")

    def _argument(self, kind: pickletools.ArgumentDescriptor) -> Any:
        if kind.n in _LENGTH_BYTES:
            prefix = self._stream.read(_LENGTH_BYTES[kind.n])
            if (length := int.from_bytes(prefix, "little")) > _LONGEST_VALUE:
                self._stream.seek(min(length, 1 << 60), io.SEEK_CUR)
                return Object("a long value")
            self._stream.seek(-len(prefix), io.SEEK_CUR)
        return kind.reader(self._stream)

    def _step(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        name, stack = opcode.name, self._stack
        if name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(self._memo[argument])
        elif name == "MARK":
            self._marks.append(stack)
            self._stack = []
        elif pickletools.markobject in opcode.stack_before:
            self._stack = self._marks.pop()
            self._close_mark(name, stack)
        elif name in ("APPEND", "SETITEM"):
            self._close_mark(f"{name}S", self._pop(len(opcode.stack_before) - 1))
        elif name == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif name == "POP":
            stack.pop()
        elif name not in ("PROTO", "FRAME", "READONLY_BUFFER"):
            taken = [stack[-1]] if name == "DUP" else self._pop(len(opcode.stack_before))
            stack.append(_make(name, argument, taken))

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _close_mark(self, name: str, values: list[Any]) -> None:
        stack = self._stack
        if name in ("DICT", "LIST", "FROZENSET"):
            stack.append(Object(f"builtins.{name.lower()}"))
        if name in ("SETITEMS", "DICT"):
            stack[-1].items += zip(values[::2], values[1::2], strict=True)
        elif name in ("APPENDS", "ADDITEMS", "LIST", "FROZENSET"):
            stack[-1].elements += values
        elif name != "POP_MARK":
            stack.append(tuple(values) if name == "TUPLE" else Object("an instance", tuple(values)))


def _make(name: str, argument: Any, taken: list[Any]) -> Any:
    if name in _TUPLES:
        return tuple(taken)
    if name in _CONSTANTS:
        return _CONSTANTS[name]
    if name in _EMPTY:
        return Object(_EMPTY[name])
    if name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
        return Object(taken[0].text if isinstance(taken[0], Name) else "a call", taken[1])
    if name in ("GLOBAL", "STACK_GLOBAL"):
        module, _, member = (
            argument.partition(" ") if name == "GLOBAL" else (taken[0], "", taken[1])
        )
        return Name(".".join(["builtins" if module == "__builtin__" else module, member]))
    if name == "BINPERSID":
        return Persistent(taken[0])
    return taken[0] if name == "DUP" else argument
