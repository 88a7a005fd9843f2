"""Turns the allocator's readings into the sizes of a chain. `recompute.Chain` defines them."""

from itertools import pairwise

from shoestring.torch._memory.measuring.allocations import Label, Reading
from shoestring.torch._memory.measuring.stagewise import StagewiseStep
from shoestring.torch._memory.profiles import CallProfile

Readings = dict[Label, Reading]


def compute_chain_sizes(
    stagewise: StagewiseStep, readings: Readings, dropping: list[int]
) -> list[list[int]]:
    """Gives `x`, `xbar`, `ftmp` and `btmp`. `x[0]` is what stays throughout the backward pass."""
    x = [0, *stagewise.outputs]
    waiting = (readings["stub", s].level - nbytes for s, nbytes in stagewise.gradients.items())
    fixed = max([0, *waiting])
    # The peak from each stub to the next mark. The key None has the peak of the loss.
    ends = [mark for mark in readings if mark[0] in ("stub", "end")]
    after = {
        s: readings[end].peak for s, end in zip([None, *stagewise.gradients], ends, strict=True)
    }

    xbar, ftmp, btmp = [0], [], []
    for stage, (taken, given) in enumerate(pairwise(x)):
        start, kept, done = (readings[word, stage] for word in ("start", "kept", "done"))
        xbar.append(max(kept.level - start.level, given))
        held = max(start.level - fixed - taken, 0)  # what the stage's callers hold
        forward = max(kept.peak - start.level - xbar[-1], dropping[stage] - given, 0)
        ftmp.append(max(held + forward, start.peak - fixed - taken - given))
        backward = done.peak - stagewise.copies[stage] - start.level - xbar[-1] - given
        btmp.append(max(backward, after.get(stage, 0) - fixed - xbar[-1] - given, 0))
    btmp.append(max(after[None] - fixed - x[-1], 0))
    return [[fixed, *x[1:]], xbar, ftmp, btmp]


def find_dropping_peaks(profiles: list[CallProfile], readings: Readings) -> list[int]:
    """Gives each stage's peak above its start, in a forward pass that drops what it saves."""
    peaks = []
    for call, profile in enumerate(profiles):
        if not profile.joins:
            start = readings["start", call].level
            peaks.append(0)
        peaks[-1] = max(peaks[-1], readings["end", call].peak - start)
    return peaks


def pin_unrepeatable_stages(profiles: list[CallProfile], x: list[int], xbar: list[int]) -> int:
    """Takes out of `xbar` what the unrepeatable stages save, and gives the bytes that they hold.

    The caller adds those to `x[0]`, since no schedule can free them.
    """
    stage, stages, nbytes = 0, set(), 0
    for profile, following in zip(profiles, [*profiles[1:], None], strict=True):
        stage += not profile.joins
        if not profile.is_repeatable:
            stages.add(stage)
            # The next call cannot have its input made again, and so holds it.
            nbytes += profile.input_bytes + (following.input_bytes if following else 0)
    for stage in stages:
        nbytes += xbar[stage]
        xbar[stage] = x[stage]
    return nbytes
