"""Tells the model's writes from those of other threads and of signal handlers.

`fit_memory` takes back what the model writes while it is measured, recomputed or started again.
What anyone else writes in that time must stay.
"""

import enum
import sys
import threading
from collections.abc import Iterable
from functools import cached_property
from types import FrameType
from typing import Any

from shoestring import Unsupported
from shoestring.torch._memory.state import objects
from shoestring.torch._memory.state.code_scan import CodeScan
from shoestring.torch._memory.state.variables import Variable

_MAX_MODEL_OBJECTS = 100_000
_MAX_OTHER_OBJECTS = 5000

Stacks = dict[int, FrameType]  # the innermost frame of each thread, by the thread's id


class Writer(enum.Enum):
    """Whose code writes to a variable or an object."""

    MODEL = enum.auto()  # Anything that is not known to be another's counts as the model's.
    OTHER = enum.auto()
    BOTH = enum.auto()


class WriteConflict(Unsupported):
    """The model and another thread or a signal handler use the same variable or container."""


class SharedScans:
    """Keeps the scans of code, so that all the recomputations of a step share them.

    It holds no frame and no object that a scan has found, since the step's graph holds it.

    Args:
        model_roots: The model, its `forward` and the global hooks.
    """

    def __init__(self, model_roots: list[Any]) -> None:
        self._model_roots, self._thread = model_roots, threading.get_ident()
        self._others: dict[frozenset[Any], CodeScan] = {}

    @cached_property
    def model(self) -> CodeScan:
        """What a forward pass may read and write."""
        return CodeScan(self._model_roots, _MAX_MODEL_OBJECTS, calls_modules=True)

    def scan_others(self, others: list[Any]) -> CodeScan:
        """Scans stacks and handlers, unless it has scanned the same code before."""
        roots = list(others)
        for root in roots:  # The list grows.
            if isinstance(root, FrameType) and root.f_back is not None:
                roots.append(root.f_back)
        roots = [found for root in roots for found in _without_threading(root)]
        key = frozenset(root.f_code if isinstance(root, FrameType) else id(root) for root in roots)
        if key not in self._others:
            self._others[key] = CodeScan(roots, _MAX_OTHER_OBJECTS, calls_modules=False)
        return self._others[key]

    def forget_others(self) -> None:
        """Is called when new objects may have taken the ids of those that the scans have found."""
        self._others.clear()

    def other_stacks(self) -> Stacks:
        """Leaves out the forward pass's thread too, which waits while a GPU's thread recomputes."""
        stacks = sys._current_frames()
        for ident in (threading.get_ident(), self._thread):
            stacks.pop(ident, None)
        return stacks


class Writers:
    """Tells who writes to a variable or an object. It scans code only when it has to.

    Args:
        others: The innermost frames of other threads, and signal handlers.
    """

    def __init__(self, scans: SharedScans, others: Iterable[Any]) -> None:
        self._scans, self._others = scans, list(others)

    def __bool__(self) -> bool:
        """Whether there is anyone besides the model."""
        return bool(self._others)

    @property
    def model(self) -> CodeScan:
        """What a forward pass may read and write."""
        return self._scans.model

    @cached_property
    def others(self) -> CodeScan:
        """What the other threads and the handlers may read and write."""
        return self._scans.scan_others(self._others)

    def of_variable(self, variable: Variable) -> Writer:
        """Tells who assigns to an attribute, a global, a closure's variable or a dict's entry."""
        if variable.name in objects.MODULE_FIELDS:
            return Writer.MODEL
        if not (self.others.reaches(variable.owner) and self.others.assigns(variable)):
            return Writer.MODEL
        if not self.model.assigns(variable):
            return Writer.OTHER
        # Both assign to that name, but one of them may do so on another object.
        is_models = self.model.assigns_to_owner(variable)
        if is_models == self.others.assigns_to_owner(variable):
            return Writer.BOTH
        return Writer.MODEL if is_models else Writer.OTHER

    def of_entry(self, variable: Variable) -> Writer:
        """As `of_variable`, for a dict whose keys the code may also compute."""
        writer = self.of_variable(variable)
        owner = variable.owner
        is_entry = isinstance(owner, dict) and not self.others.knows_class_of(owner)
        if writer is not Writer.MODEL or not is_entry or not self.others.reaches(owner):
            return writer
        return writer if self.model.assigns(variable) else self.of_contents(owner)

    def of_contents(self, value: Any) -> Writer:
        """Tells who changes a container, an array or a tensor in place."""
        if not self.others.mutates(value, through_locals=True):
            return Writer.MODEL
        if not self.model.reaches(value):
            is_sure = self.others.mutates(value, through_locals=False)
            return Writer.OTHER if is_sure or not self.model.may_compute_names() else Writer.MODEL
        if not self.others.mutates(value, through_locals=False):
            return Writer.MODEL
        return Writer.BOTH if self.model.mutates(value, through_locals=True) else Writer.OTHER

    def only_others_draw(self, generator: Any) -> bool:
        """Whether others draw from a random generator, and the model does not."""
        return self.others.reaches(generator) and not self.model.reaches(generator)

    def model_cannot_assign(self, variable: Variable, value: Any) -> bool:
        """Whether a new value must be another's, even of a task that no thread's stack shows."""
        if variable.name in objects.MODULE_FIELDS or self.model.may_compute_names(variable.owner):
            return False
        if not self.model.reaches(variable.owner):
            return False  # The forward pass may have made it, so its methods were not scanned.
        is_plain = type(value) in objects.ATOMS  # torch itself sets tensors on modules.
        is_dict = isinstance(variable.owner, dict) and not self.model.knows_class_of(variable.owner)
        is_entry = is_dict and self.model.mutates(variable.owner, through_locals=True)
        return is_plain and not is_entry and not self.model.assigns(variable)

    def model_cannot_reach(self, value: Any, owner: Any) -> bool:
        """As `model_cannot_assign`, for a change inside a container or an array.

        `owner` is the `__dict__` that holds the value, or None if that is not known.
        """
        return not self.model.may_compute_names(owner) and not self.model.reaches(value)


def active_frames(before: Stacks, after: Stacks) -> list[FrameType]:
    """Gives the frames of the threads that may have run in between.

    A thread has not run if it still waits in the same call of `threading`, as on an event, on a
    `queue.Queue` or in `join`.
    """
    idle = {
        ident
        for ident, frame in before.items()
        if after.get(ident) is frame and _is_inside_threading(frame)
    }
    return [frame for own in (before, after) for ident, frame in own.items() if ident not in idle]


def _is_inside_threading(frame: Any) -> bool:
    """Whether the frame only starts a thread or waits. `Thread.run` leads to the user's code."""
    is_own = isinstance(frame, FrameType) and frame.f_globals is vars(threading)
    return is_own and frame.f_code.co_name != "run"


def _without_threading(root: Any) -> list[Any]:
    """Drops a frame of `threading`. A thread that is still starting will go on to its `run`."""
    if not _is_inside_threading(root):
        return [root]
    thread = root.f_locals.get("self") if root.f_back is None else None
    return [thread, type(thread).run] if isinstance(thread, threading.Thread) else []


def describe_conflict(name: str) -> str:
    """Gives the cause and the remedy, for an error's message."""
    return (
        f"another thread or a signal handler writes to {name}, which the model uses too, and "
        "fit_memory could not take back the model's writes without undoing the other's; pass such "
        "values through a queue.Queue, or keep them in an object that holds a threading.Lock"
    )
