"""Profiles each call in a forward pass: what it takes and saves, and whether it can be repeated."""

import math
import time
from typing import Any

import torch
from torch.utils import _pytree as pytree

from shoestring import Unsupported
from shoestring.torch._memory.interception import Call
from shoestring.torch._memory.measuring.allocations import Mark
from shoestring.torch._memory.measuring.operations import OperationTracer
from shoestring.torch._memory.profiles import CallProfile, DearPart
from shoestring.torch._memory.recomputing.dear_results import DearResults
from shoestring.torch._memory.recomputing.digest import Digest
from shoestring.torch._memory.recomputing.recorded_call import RecordedCall
from shoestring.torch._memory.recomputing.stage_state import CaptureOptions
from shoestring.torch._memory.saved_tensors import (
    Saved,
    Unpack,
    activation_bytes,
    intercept_saves,
    refuse_dropped,
)
from shoestring.torch._memory.state.reachable import ReachableState
from shoestring.torch._memory.state.writers import WriteConflict
from shoestring.torch._memory.tensors import (
    LastOutputs,
    Storages,
    nbytes_of,
    storages_of,
    tensors_in,
    version_of,
)


class CallProfiler:
    """A `Handler` that drops all saved tensors, and adds each call's profile to `profiles`.

    Args:
        tracer: Has traced an earlier forward pass.
        finds_dear: Whether to find each call's dear part, which takes two more runs of it.

    Attributes:
        outside_bytes: What the model saves outside its stages.
    """

    def __init__(
        self, options: CaptureOptions, tracer: OperationTracer, mark: Mark, *, finds_dear: bool
    ) -> None:
        self._finds_dear = finds_dear
        self.profiles: list[CallProfile] = []
        self.outside_bytes = 0
        self._options, self._tracer, self._mark = options, tracer, mark
        self._last = LastOutputs()
        self._stage_saves: Storages = {}  # what the latest stage has made and saved
        self._takers: dict[Any, list[tuple[CallProfile, int]]] = {}  # calls and places, by storage

    def pack(self, tensor: torch.Tensor) -> Unpack:
        """Counts and keeps a tensor that the model saves outside its stages."""
        self.outside_bytes += activation_bytes(tensor)
        return Saved(tensor)

    def __call__(self, call: Call) -> Any:
        """Runs the call, recomputes it as a step would, and notes its profile."""
        links, inputs = self._last.links(call.leaves), call.tensors
        is_scripted = any(isinstance(m, torch.jit.ScriptModule) for m in call.module.modules())
        is_exact = self._options.device.type == "cpu"
        profile = CallProfile(
            call.module, bool(links), nbytes_of(inputs.values()), is_exact, not is_scripted
        )
        profile.has_unstable_saves = call.module in self._tracer.unstable_savers
        versions = {place: version_of(tensor) for place, tensor in inputs.items()}
        # Which inputs it overwrites is not known yet, so the record copies them all.
        profile.overwritten = dict.fromkeys(inputs, 0)
        records = [RecordedCall(call, profile, {}, self._options)]
        profile.overwritten = {}

        saved: Storages = {}

        def pack(tensor: torch.Tensor) -> Unpack:
            saved.update(storages_of([tensor]))
            profile.saved_bytes += activation_bytes(tensor)
            return records[0].pack(tensor, refuse_dropped)

        self._mark(("start", len(self.profiles)))
        with intercept_saves(pack), records[0].monitoring_hooks():
            result = call.run()
        self._mark(("end", len(self.profiles)))
        _check_result(call, result)
        records[0].finish(result)
        self._repeat(call, records.pop())  # The graph holds `pack`, and so this list.

        written = storages_of(t for p, t in inputs.items() if version_of(t) != versions[p])
        taken = storages_of(inputs[place] for place in links)
        given = storages_of([*inputs.values(), *call.module.parameters(), *call.module.buffers()])
        made = {storage: nbytes for storage, nbytes in saved.items() if storage not in given}
        reused = written | storages_of(tensors_in(result))
        profile.joins = self._should_join(taken, saved, made, reused)
        self._stage_saves = self._stage_saves | made if profile.joins else made

        is_fed = profile.joins and self.profiles[-1].is_repeatable
        for place in inputs.keys() - (links if is_fed else ()):
            for storage in storages_of([inputs[place]]):
                self._takers.setdefault(storage, []).append((profile, place))
        for storage, nbytes in written.items():
            for taker, place in self._takers.get(storage, ()):
                taker.overwritten[place] = nbytes
        self._last = LastOutputs(result)
        self.profiles.append(profile)
        return result

    def _repeat(self, call: Call, record: RecordedCall) -> None:
        """Recomputes the call, and notes how closely that agrees with the first run."""
        profile = record.profile
        if call.module in self._tracer.unrepeatable:
            profile.is_repeatable = False
            return
        self._options.scans.forget_others()
        digest = _agreeing_digest(record)
        profile.is_repeatable = digest is not None
        if digest is not None and not digest.equals(record.digest):
            profile.is_exact = False
        is_tidy = profile.stops_early and not (record.has_hooks or profile.has_unstable_saves)
        if self._finds_dear and profile.is_repeatable and is_tidy:
            profile.dear = _find_dear_part(record)
        profile.last_dropped = record.last_dropped
        profile.record_bytes = record.state.nbytes + record.digest.nbytes
        profile.digest_bytes = record.digest.nbytes
        if profile.is_repeatable:
            return
        if iterators := ReachableState(self._options.constants, call.module, call.leaves).iterators:
            raise Unsupported(
                f"the stage {type(call.module).__name__} gives other values each time, and holds "
                f"an iterator ({type(iterators[0]).__name__}) that measuring cannot wind back; "
                "count with a number, or draw from a generator of torch, NumPy or `random`"
            )

    def _should_join(
        self, taken: Storages, saved: Storages, made: Storages, reused: Storages
    ) -> bool:
        """Whether this call and the one before should be one stage of the chain.

        The planner assumes that a stage keeps its input, and that its output is other memory. For a
        call that works in place, or whose input nobody saves, that counts too much. Joining the
        calls removes the excess, but also removes a place for a checkpoint. So they are joined only
        if one of the two saves little.
        """
        is_counted_truly = taken.keys() & (saved | self._stage_saves) and not taken.keys() & reused
        if not taken or is_counted_truly:
            return False
        nbytes = sum(taken.values())
        return sum(self._stage_saves.values()) < 2 * nbytes or sum(made.values()) < nbytes / 8


def _agreeing_digest(record: RecordedCall) -> Digest | None:
    """Recomputes the call, and gives the digest. Gives None if it differs from the first run's."""
    try:
        _, digest = record.run("Fn", needs_outputs=True)
    except (MemoryError, torch.OutOfMemoryError, WriteConflict):
        raise
    except Exception:  # The first run worked, so the stage cannot run on copies, or twice.
        return None
    return None if digest.differs(record.digest) else digest


def _find_dear_part(record: RecordedCall) -> DearPart | None:
    """Runs the call to keep its dear results, and again to use them. Both must change no bit."""
    dear = record.dear = DearResults(math.inf)
    try:
        start = time.perf_counter()
        outputs, whole = record.run("Fn", needs_outputs=True)
        dear.finish(outputs)
        sizes, middle = dear.sizes(), time.perf_counter()
        del outputs
        _, partial = record.run("Fn", needs_outputs=False)
    except (MemoryError, torch.OutOfMemoryError, WriteConflict):
        raise
    except Exception:  # Not all code runs under a dispatch mode.
        return None
    share, nbytes = (time.perf_counter() - middle) / (middle - start), sum(sizes[: dear.given])
    agrees = Digest.equals if record.profile.is_exact else lambda a, b: not a.differs(b)
    is_same = agrees(whole, record.digest) and agrees(partial, record.digest)
    return DearPart(dear.given, nbytes, share) if is_same and nbytes else None


def _check_result(call: Call, result: Any) -> None:
    for leaf in pytree.tree_leaves(result):
        if not isinstance(leaf, torch.Tensor | int | float | str | None):
            raise Unsupported(
                f"the stage {type(call.module).__name__} gives a {type(leaf).__name__}; a stage "
                "must give tensors, alone or in tuples, lists and dicts"
            )
