"""The allocator's own account of a pass, between marks."""

import gc
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch.autograd import profiler

from shoestring import Unsupported

_EVENT = "shoestring.mark"

Label = tuple[str, int]
Mark = Callable[[Label], None]


class Reading(NamedTuple):
    """In bytes above the level at the start."""

    level: int  # at a mark
    peak: int  # since the mark before


def metered(device: torch.device, work: Callable[[Mark], None]) -> dict[Label, Reading]:
    """Runs `work`, and gives a reading for each of its marks, in their order.

    Only the profiler sees the scratch memory inside a CPU kernel.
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
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == _EVENT:
            readings.append(Reading(level, peak))
            peak = level
        elif event.name() == "[memory]" and event.device_type().name.lower() == device.type:
            level += event.nbytes()
            peak = max(peak, level)
    return dict(zip(names, readings, strict=True))
