"""Runs the passes that measure a model, each in a sandbox that undoes its effects."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn

from shoestring import Error
from shoestring.recompute import Chain
from shoestring.torch._memory.data_access import Listener, intercept_data_access, may_access_data
from shoestring.torch._memory.head.deferring import Head, deferring, stages_without
from shoestring.torch._memory.interception import intercept_calls
from shoestring.torch._memory.measuring.allocations import Label, Mark, measure_allocations
from shoestring.torch._memory.measuring.calls import CallProfiler
from shoestring.torch._memory.measuring.operations import OperationTracer
from shoestring.torch._memory.measuring.sizes import (
    Readings,
    compute_chain_sizes,
    find_dropping_peaks,
    pin_unrepeatable_stages,
)
from shoestring.torch._memory.measuring.stagewise import StagewiseStep
from shoestring.torch._memory.profiles import CallProfile, SideEffects, TensorSet
from shoestring.torch._memory.recomputing.stage_state import CaptureOptions
from shoestring.torch._memory.saved_tensors import Saved, intercept_saves
from shoestring.torch._memory.sharding import is_fsdp, unsharded
from shoestring.torch._memory.state.constants import Constants
from shoestring.torch._memory.state.modules import state_in
from shoestring.torch._memory.state.reachable import ReachableState, global_hooks
from shoestring.torch._memory.state.signals import intercept_signals, signals_but_watchdog
from shoestring.torch._memory.state.snapshot import Snapshot
from shoestring.torch._memory.state.writers import SharedScans
from shoestring.torch._memory.tensors import (
    SMALL_TENSOR_VALUES,
    cut_history,
    leaf_like,
    memory_of,
    nbytes_of,
    tensors_within,
)

_TIMED_PASSES = 2
_MAX_ARRAY = 1 << 24  # values. A larger NumPy array is taken for data, and is not copied.
_COMPARISON_FACTOR = 7  # A digest is compared in at most this many times its own bytes.


class ProfiledCalls(NamedTuple):
    """The result of `Measurer.profile_calls`. `readings` has a mark before and after each call."""

    profiles: list[CallProfile]
    outside_bytes: int  # what the model saves outside its stages, and its result
    readings: Readings


class Measurer:
    """Measures a model on one sample. Making it runs a first, traced forward pass.

    Args:
        stages: All the modules that may become stages.
        constants: The large containers that are known not to change. The first pass updates them.
        head: The output head, if it is to run in chunks. No module that holds it is a stage.
        earlier: The side effects of an earlier call, which this one is assumed to have too.

    Attributes:
        footprint: The bytes that the first pass has allocated, call by call.
        effects: The side effects of the first pass.
        spared_bytes: The bytes of the logits that a chunked loss has done without.
    """

    def __init__(
        self,
        model: nn.Module,
        forward: Callable[..., Any],
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        device: torch.device,
        stages: Sequence[nn.Module],
        constants: Constants,
        head: Head | None,
        earlier: SideEffects | None = None,
    ) -> None:
        self.head, self.spared_bytes = head, 0
        self.stages = stages = stages_without(head, stages)
        self.model, self.device, self.constants = model, device, constants
        self._forward, self._arguments = forward, arguments
        self._tracer = tracer = OperationTracer()
        self._may_access_data = may_access_data(model)
        self._listen: Listener = tracer.note_access
        with self._sandbox() as (run, pairs):
            before = Snapshot(ReachableState(constants, model, forward), device, (), _MAX_ARRAY)
            with intercept_calls(stages, tracer.handle), tracer:
                run()
            before.update(constants)
            written = [old for old, new in pairs if tracer.has_written(new) or _differ(old, new)]
            accessed = [old for old, new in pairs if id(new) in tracer.accessed]
        self._listen = lambda *_: None
        if earlier is not None:
            written += earlier.written.now().values()
            accessed += earlier.accessed.now().values() if earlier.accessed else ()
        sample = set(map(id, tensors_within(arguments)))
        is_sharded = any(map(is_fsdp, model.modules()))
        self.footprint = tracer.footprint.copy()
        self.effects = SideEffects(
            TensorSet(model, [tensor for tensor in written if id(tensor) not in sample]),
            TensorSet(model, accessed) if self._may_access_data and not is_sharded else None,
            any(id(tensor) in sample for tensor in written),
            tracer.communicates or is_sharded,
        )

    def profile_calls(self, stages: Sequence[nn.Module], *, finds_dear: bool) -> ProfiledCalls:
        """Runs a forward pass, and profiles each call of these stages."""
        originals, profilers = self.effects.find_writable(self.model), []

        def work(mark: Mark) -> None:
            profilers.append(
                profiler := CallProfiler(options, self._tracer, mark, finds_dear=finds_dear)
            )
            with intercept_calls(stages, profiler), intercept_saves(profiler.pack):
                result = run()
            profiler.outside_bytes += nbytes_of(tensors_within(result))

        with self._sandbox() as (run, pairs):
            copied = {id(new) for old, new in pairs if id(old) in originals}
            roots = [self.model, self._forward, *global_hooks()]
            options = CaptureOptions(self.device, copied, self.constants, SharedScans(roots))
            readings = measure_allocations(self.device, work)
        if not (profiles := profilers[0].profiles):
            raise Error("the model has run none of its stages on the sample")
        is_exact = all(profile.is_exact for profile in profiles)  # Noise goes on to later stages.
        for profile in profiles:
            profile.is_exact = is_exact
        return ProfiledCalls(profiles, profilers[0].outside_bytes, readings)

    def measure(self, profiled: ProfiledCalls) -> Chain:
        """Gives the planner's chain. One stagewise step measures memory, and further ones time."""
        profiles = profiled.profiles
        if self._may_access_data or any(module._backward_hooks for module in self.model.modules()):
            self._run_stagewise(
                profiles, self._run_traced
            )  # The backward pass may write to weights too.
        stagewise, readings = self._run_stagewise(
            profiles, partial(measure_allocations, self.device)
        )
        clocks = [self._run_stagewise(profiles, self._run_timed)[1] for _ in range(_TIMED_PASSES)]
        spans = {mark: min(clock[mark] for clock in clocks) for mark in clocks[0]}
        count = len(stagewise.outputs)
        ftime = [spans["kept", stage] for stage in range(count)]
        btime = [spans["done", stage] for stage in range(count)]
        around = sum(s for (word, _), s in spans.items() if word in ("start", "stub", "end"))
        x, xbar, *scratch = compute_chain_sizes(
            stagewise, readings, find_dropping_peaks(profiles, profiled.readings)
        )
        x[0] += self._count_overhead_bytes(profiles) + pin_unrepeatable_stages(profiles, x, xbar)
        return Chain(ftime, [*btime, around], x, xbar, *scratch)

    def _run_stagewise(
        self, profiles: list[CallProfile], observe: Any
    ) -> tuple[StagewiseStep, Any]:
        """Runs a `StagewiseStep` under `observe`, and gives it with what `observe` returns."""
        runs = []

        def work(mark: Mark) -> None:
            runs.append(stagewise := StagewiseStep(profiles, self.constants, mark))
            try:
                with intercept_calls([profile.module for profile in profiles], stagewise):
                    result = run()
                stagewise.finish(result)
            finally:
                torch.clear_autocast_cache()

        with self._sandbox() as (run, _):
            seen = observe(work)
        return runs[0], seen

    @contextmanager
    def _sandbox(self) -> Iterator[tuple[Callable[[], Any], list[tuple[Any, Any]]]]:
        """Replaces the model's tensors by stand-ins, and restores all its state afterwards.

        It gives a function that runs the forward pass, and a list of each tensor with its stand-in.
        """
        arguments: list[Any] = [self._arguments[0], dict(self._arguments[1])]
        pairs: list[tuple[Any, Any]] = []
        cloned = {id(own[name]) for own, name in state_in(self.model)}
        sample = set(map(id, tensors_within(arguments)))

        def stand_in(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.requires_grad and snapshot.is_written_by_others(tensor):
                return tensor
            if id(tensor) in sample and not isinstance(tensor, nn.Parameter):
                made = cut_history(tensor.detach().clone(), tensor.requires_grad)
            else:
                made = _stand_in(
                    tensor, id(tensor) in cloned or tensor.numel() <= SMALL_TENSOR_VALUES
                )
            pairs.append((tensor, made))
            return made

        def run() -> Any:
            # The mode is on as in a step, since some of torch's modules then take another path.
            listening = intercept_data_access(self._listen, self._may_access_data)
            with listening, deferring(self.head) as spared:
                result = self._forward(*arguments[0], **arguments[1])
            self.spared_bytes = sum(spared)
            return result

        # These hooks hide the caller's, which must not see a pass that is not the caller's own.
        with (
            intercept_signals(delayed=signals_but_watchdog()) as handlers,
            torch.inference_mode(False),
            torch.enable_grad(),
            intercept_saves(Saved),
            unsharded(self.model),
        ):
            reachable = ReachableState(self.constants, arguments, self.model, self._forward)
            snapshot = Snapshot(reachable, self.device, (), _MAX_ARRAY)
            try:
                reachable.replace(stand_in)
                yield run, pairs
            finally:
                self._tracer.undo_writes()
                torch.clear_autocast_cache()
                snapshot.restore(handlers)

    def _run_traced(self, work: Callable[[Mark], None]) -> None:
        with self._tracer:
            work(lambda _: None)

    def _run_timed(self, work: Callable[[Mark], None]) -> dict[Label, float]:
        """Runs `work`, and gives for each mark the seconds since the mark before."""
        marks: list[tuple[Label, float]] = []

        def mark(name: Label) -> None:
            if self.device.type != "cpu":
                torch.get_device_module(self.device).synchronize(self.device)
            marks.append((name, time.perf_counter()))

        mark(("begin", 0))
        work(mark)
        return {name: end - start for (_, start), (name, end) in pairwise(marks)}

    def _count_overhead_bytes(self, profiles: list[CallProfile]) -> int:
        """Gives the bytes that a real step may hold throughout, and a stagewise step does not."""
        record_sizes = [profile.record_bytes for profile in profiles]
        comparing = _COMPARISON_FACTOR * max(profile.digest_bytes for profile in profiles)
        # These are saved during the forward pass, in case it must start again.
        snapshot = nbytes_of(self.effects.find_writable(self.model).values()) + max(
            profile.record_bytes - profile.digest_bytes for profile in profiles
        )
        snapshot += nbytes_of(tensors_within(self._arguments)) if self.effects.writes_sample else 0
        # A shared weight's first gradient waits for its last, and then both are added.
        users = Counter(p for profile in profiles for p in profile.module.parameters())
        inside = {id(inner) for profile in profiles for inner in profile.module.modules()}
        outside = (m for m in self.model.modules() if id(m) not in inside)
        users.update(p for module in outside for p in module.parameters(False) if p in users)
        shared = [p.nbytes for p, count in users.items() if count > 1 and p.requires_grad]
        # What is overwritten is copied when it is held, and for each recomputation.
        sizes = [sum(profile.overwritten.values()) for profile in profiles]
        copies = max(sizes) + sum(
            s for s, v in zip(sizes, profiles, strict=True) if not v.is_linked
        )
        records = sum(record_sizes) + 2 * max(record_sizes) + comparing + snapshot
        return records + sum(shared) + max(shared, default=0) + copies


def _stand_in(tensor: torch.Tensor, is_cloned: bool) -> torch.Tensor:
    """Gives a tensor with the same values, but with no history, hooks or gradient."""
    values = tensor.detach().clone() if is_cloned or tensor.is_inference() else tensor.data
    if not tensor.is_leaf:
        return cut_history(values, True)
    made = leaf_like(tensor, values, tensor.requires_grad)
    if made.requires_grad:
        made.register_post_accumulate_grad_hook(lambda own: setattr(own, "grad", None))
    return made


def _differ(original: torch.Tensor, stand_in: torch.Tensor) -> bool:
    """Whether a cloned stand-in has changed. This finds writes that no operation shows."""
    if original.layout != torch.strided or original.is_meta or original.is_nested:
        return False
    if memory_of(original) == memory_of(stand_in):
        return False
    if (original.shape, original.dtype) != (stand_in.shape, stand_in.dtype):
        return True
    return original.device != stand_in.device or not torch.equal(original, stand_in)
