"""Records a call whose saved tensors are dropped, and runs it again to get them back."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch.utils import _pytree as pytree

from shoestring.torch._memory.interception import Call
from shoestring.torch._memory.profiles import CallProfile
from shoestring.torch._memory.recomputing.dear_results import DearResults
from shoestring.torch._memory.recomputing.digest import Digest
from shoestring.torch._memory.recomputing.hooks import HookMonitor
from shoestring.torch._memory.recomputing.stage_state import CaptureOptions, StageState
from shoestring.torch._memory.saved_tensors import Saved, Unpack, intercept_saves
from shoestring.torch._memory.state.signals import ALL_SIGNALS, intercept_signals
from shoestring.torch._memory.state.writers import WriteConflict
from shoestring.torch._memory.tensors import (
    copy_with_strides,
    cut_history,
    layout_of,
    tensors_in,
    version_of,
)

Rerun = tuple[list[torch.Tensor], Digest]  # a call's outputs, and the digest of the run


class Placeholder:
    """Takes a dropped tensor's place in the graph. The graph owns it, and frees it as usual."""

    __slots__ = "__weakref__", "_fill", "layout", "saved"

    def __init__(self, tensor: torch.Tensor, fill: Callable[["Placeholder"], Saved]) -> None:
        self.layout, self._fill = layout_of(tensor), fill
        self.saved: Saved | None = None

    def __call__(self) -> torch.Tensor:
        """Gives the tensor, after having it recomputed if it is still missing."""
        return (self.saved or self._fill(self))()


class Unrepeatable(Exception):
    """A call cannot be repeated exactly. The message is written to follow the stage's name."""


class _StopEarly(Exception):
    """Ends a recomputation that has saved its last tensor, if nothing needs its output."""


class RecordedCall:
    """Holds what a call needs to run again: its inputs, its Python state and its digest.

    The links among its inputs are held only while the schedule keeps them.

    Args:
        links: For the place of each link, the index of that output of the call before.

    Attributes:
        last_dropped: The index of the last dropped tensor among those that the call saves, or -1.
        dear: The results that it has kept of the first run, if any.
    """

    def __init__(
        self,
        call: Call,
        profile: CallProfile,
        links: dict[int, int],
        options: CaptureOptions,
    ) -> None:
        device = options.device
        self.profile, self.links, self.last_dropped = profile, links, -1
        self.dear: DearResults | None = None
        tensors = call.tensors
        others = [None if place in tensors else leaf for place, leaf in enumerate(call.leaves)]
        self.state = StageState(call.module, (call.forward, others), options)
        self.digest = Digest(device, profile.is_exact)
        self._hooks = HookMonitor(device)
        self._device, self._structure = device, call.structure
        # One for each tensor that the call has saved, or None if that tensor was kept.
        self._placeholders: list[weakref.ref[Placeholder] | None] = []
        self._needs_grad = {place: tensor.requires_grad for place, tensor in tensors.items()}
        self._held: dict[int, tuple[torch.Tensor, int]] = {}  # with their versions
        self.hold({place: tensors[place] for place in tensors.keys() - links}, is_in_use=True)

    def hold(self, tensors: dict[int, torch.Tensor], *, is_in_use: bool) -> None:
        """Keeps inputs, by place. With `is_in_use`, it copies those that will be overwritten."""
        risky = self.profile.overwritten if is_in_use else ()
        to_copy = {id(tensor): tensor for place, tensor in tensors.items() if place in risky}
        copies = {key: copy_with_strides(tensor) for key, tensor in to_copy.items()}
        for place, tensor in tensors.items():
            own = copies[id(tensor)] if id(tensor) in copies else tensor.detach()
            self._held[place] = own, version_of(own)

    def pack(self, tensor: torch.Tensor, fill: Callable[[Placeholder], Saved]) -> Unpack:
        """Gives the graph a placeholder for a tensor that the first run saves.

        A weight or a buffer is kept instead. That costs nothing, and the backward pass then sees a
        later write through `.data`, as it does in a plain model.
        """
        if self.state.outlives_call(tensor):
            self._placeholders.append(None)
            return Saved(tensor)
        self._add_saved(self.digest, tensor, len(self._placeholders))
        self._placeholders.append(weakref.ref(placeholder := Placeholder(tensor, fill)))
        return placeholder

    @property
    def has_hooks(self) -> bool:
        """Whether a forward hook has run inside the call."""
        return self._hooks.has_run

    def monitoring_hooks(self) -> AbstractContextManager[None]:
        """Gives the context for the first run."""
        return self._hooks.monitoring_hooks(self.state.inner[1:], self._placeholders)

    def finish(self, result: Any) -> None:
        """Completes the record with the first run's result."""
        self.state.note_writes()
        if self.dear is not None:
            self.dear.finish(result)
        for tensor in tensors_in(result):
            self.digest.add(tensor, is_summed=True)
        self.digest.close()
        self.last_dropped = max(
            (place for place, placeholder in enumerate(self._placeholders) if placeholder),
            default=-1,
        )

    def check(self) -> None:
        """Raises `Unrepeatable` if a weight, a buffer or an input has been changed in place."""
        if (name := self.state.find_changed_tensor()) is not None:
            raise Unrepeatable(
                f"cannot be recomputed, as its {name!r} was changed in place during or after its "
                "forward pass; make that change out of place, or after the backward pass"
            )
        if any(version_of(tensor) != version for tensor, version in self._held.values()):
            raise Unrepeatable(
                "cannot be recomputed, as an input was changed in place after the stage had run; "
                "make that change out of place"
            )

    def run(self, kind: str, *, needs_outputs: bool) -> Rerun:
        """Recomputes the call, and gives its outputs and their digest.

        `kind` is the schedule's operation. "Fe" fills the placeholders, and "CF" keeps the links.
        """
        self.check()
        with intercept_signals(delayed=ALL_SIGNALS):  # Their handlers must see the live state.
            found = self._run_without_hooks(kind, needs_outputs) if self._skips_hooks() else None
            found = found or self._run(kind, needs_outputs, has_hooks=True)
        if kind != "CF":
            self._held = {p: held for p, held in self._held.items() if p not in self.links}
        return found

    def _skips_hooks(self) -> bool:
        """Whether to try a run without hooks. If the pass writes to weights, a hook may do so."""
        is_safe = not self.profile.needs_hooks and not self.state.copies_weights
        return self._hooks.only_observe and is_safe

    def _run_without_hooks(self, kind: str, needs_outputs: bool) -> Rerun | None:
        """Gives None if the result differs, as when the stage reads what its hooks store."""
        try:
            found = self._run(kind, needs_outputs, has_hooks=False)
            if not found[1].differs(self.digest):
                return found
        except (MemoryError, torch.OutOfMemoryError, WriteConflict):
            raise
        except Exception:
            pass  # If the hooks are not the cause, the run with them raises it again.
        self.profile.needs_hooks = True
        return None

    def _run(self, kind: str, needs_outputs: bool, *, has_hooks: bool) -> Rerun:
        digest, places = Digest(self._device, self.profile.is_exact), enumerate(self._placeholders)
        last, outputs = self.last_dropped, []
        may_stop = self.profile.stops_early and not (
            needs_outputs or self.profile.has_unstable_saves
        )

        def save(tensor: torch.Tensor) -> None:
            if (entry := next(places, None)) is None:
                raise Unrepeatable(_OTHER_TENSORS)
            place, reference = entry
            if reference is None:
                return
            self._add_saved(digest, tensor, place)
            if kind == "Fe" and (placeholder := reference()) is not None:
                if placeholder.layout != layout_of(tensor):
                    raise Unrepeatable(_OTHER_TENSORS)
                placeholder.saved = Saved(tensor)
            if place == last and may_stop:
                raise _StopEarly

        old_state = self.state.swapped_in(has_hooks=has_hooks)
        with torch.enable_grad(), old_state as (forward, leaves), suppress(_StopEarly):
            args, kwargs = pytree.tree_unflatten(self._with_inputs(leaves), self._structure)
            with intercept_saves(save), self.dear or nullcontext():
                outputs = tensors_in(forward(*args, **kwargs))
            if next(places, None) is not None:
                raise Unrepeatable(_OTHER_TENSORS)
        for tensor in outputs:
            digest.add(tensor, is_summed=True)
        digest.close()
        return outputs, digest

    def _add_saved(self, digest: Digest, tensor: torch.Tensor, place: int) -> None:
        if not self.profile.has_unstable_saves:
            digest.add(tensor, is_summed=place == self.profile.last_dropped)

    def _with_inputs(self, others: list[Any]) -> list[Any]:
        leaves, made = list(others), {}
        for place, (tensor, _) in self._held.items():
            # Attention takes another path if its query, key and value are not one object.
            is_dense = tensor.layout == torch.strided
            memory = (tensor.data_ptr(), tensor.stride()) if is_dense else place
            key = memory, tensor.shape, tensor.dtype, self._needs_grad[place]
            if key not in made:
                own = copy_with_strides(tensor) if place in self.profile.overwritten else tensor
                made[key] = cut_history(own, self._needs_grad[place])
            leaves[place] = made[key]
        return leaves


_OTHER_TENSORS = (
    "saved other tensors when it was recomputed, so it depends on state that has changed since its "
    "forward pass and that fit_memory cannot put back"
)
