"""Measures how much memory torch's allocator has handed out, at marked points of a pass."""

import gc
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch.autograd import profiler

from shoestring import Unsupported

_EVENT = "shoestring.mark"

Label = tuple[str, int]
Mark = Callable[[Label], None]


class Reading(NamedTuple):
    """The memory in use at one mark, in bytes above the level at the start of the pass."""

    level: int  # at a mark
    peak: int  # since the mark before


def measure_allocations(device: torch.device, work: Callable[[Mark], None]) -> dict[Label, Reading]:
    """Runs `work`, and gives a reading for each mark that it sets, in their order.

    It uses torch's profiler, as nothing else sees the temporary memory inside a CPU kernel.
    """
    if torch.autograd._profiler_enabled():
        raise Unsupported("fit_memory cannot measure a new input while torch's profiler is running")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    names: list[Label] = []

    def mark(name: Label) -> None:
        names.append(name)
        with profiler.record_function(_EVENT):
            pass

    # A backward pass that has failed leaves gradients in autograd's queue, for the next to free.
    torch.zeros((), device=device, requires_grad=True).clone().backward()
    with ExitStack() as stack:
        if gc.isenabled():  # Older garbage that is freed meanwhile would lower the readings.
            gc.disable()
            stack.callback(gc.enable)
        profile = stack.enter_context(profiler.profile(profile_memory=True, use_kineto=True))
        work(mark)

    readings, level, peak = [], 0, 0
    blocks: dict[int, int] = {}  # their bytes, by address
    for event in _events_of(profile):
        if event.name == _EVENT:
            readings.append(Reading(level, peak))
            peak = level
        elif event.name == "[memory]" and (change := event.extra_fields).device.type == device.type:
            # An older block that is freed counts for nothing. The CPU's allocator may report it
            # with the size that an earlier profile saw at its address.
            level -= blocks.pop(change.ptr, 0)
            if change.alloc_size > 0:
                blocks[change.ptr] = change.alloc_size
                level += change.alloc_size
            peak = max(peak, level)
    return dict(zip(names, readings, strict=True))


def _events_of(profile: Any) -> list[Any]:
    events = list(profile.kineto_results.experimental_event_tree())
    for event in events:  # The list grows.
        events += event.children
    return sorted(events, key=lambda event: event.start_time_ns)
