"""Running a call without keeping what it saves, and running it again."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch.utils import _pytree as pytree

from shoestring.torch._memory.digest import Digest
from shoestring.torch._memory.hooks import HookWatch
from shoestring.torch._memory.saving import Saved, Unpack, saving
from shoestring.torch._memory.setting import Keeping, Setting
from shoestring.torch._memory.signals import ALL_SIGNALS, intercept_signals
from shoestring.torch._memory.stages import Call
from shoestring.torch._memory.tensors import copy_of, detached, layout_of, tensors_in, version_of
from shoestring.torch._memory.visit import Visit
from shoestring.torch._memory.writers import WriteConflict

Rerun = tuple[list[torch.Tensor], Digest]  # a call's outputs, and the digest of the run


class Gap:
    """Stands in the graph for a saved tensor. The graph owns it, and so frees it as usual."""

    __slots__ = "__weakref__", "_fill", "layout", "saved"

    def __init__(self, like: torch.Tensor, fill: Callable[["Gap"], Saved]) -> None:
        self.layout, self._fill = layout_of(like), fill
        self.saved: Saved | None = None

    def __call__(self) -> torch.Tensor:
        """Gives the tensor."""
        return (self.saved or self._fill(self))()


class Unrepeatable(Exception):
    """A call cannot be run again as it ran. The text goes on from the stage's name."""


class _HasAll(Exception):
    """Ends a recomputation whose output nothing needs."""


class Record:
    """What it takes to run a call again. Inputs from the call before come and go.

    Args:
        links: For each leaf that is an output of the call before, which one.

    Attributes:
        last_gap: The place of the last gap among the saved tensors, or -1.
    """

    def __init__(
        self,
        call: Call,
        visit: Visit,
        links: dict[int, int],
        keeping: Keeping,
    ) -> None:
        device = keeping.device
        self.visit, self.links, self.last_gap = visit, links, -1
        tensors = call.tensors
        others = [None if place in tensors else leaf for place, leaf in enumerate(call.leaves)]
        self.setting = Setting(call.module, (call.forward, others), keeping)
        self.digest = Digest(device, visit.is_exact)
        self._hooks = HookWatch(device)
        self._device, self._structure = device, call.structure
        self._gaps: list[weakref.ref[Gap] | None] = []  # with None for a tensor that was kept
        self._needs_grad = {place: tensor.requires_grad for place, tensor in tensors.items()}
        self._held: dict[int, tuple[torch.Tensor, int]] = {}  # with their versions
        self.hold({place: tensors[place] for place in tensors.keys() - links}, is_in_use=True)

    def hold(self, tensors: dict[int, torch.Tensor], *, is_in_use: bool) -> None:
        """Keeps inputs, or copies of those that the model is about to overwrite."""
        risky = self.visit.overwritten if is_in_use else ()
        at_risk = {id(tensor): tensor for place, tensor in tensors.items() if place in risky}
        copies = {key: copy_of(tensor) for key, tensor in at_risk.items()}
        for place, tensor in tensors.items():
            own = copies[id(tensor)] if id(tensor) in copies else tensor.detach()
            self._held[place] = own, version_of(own)

    def pack(self, tensor: torch.Tensor, fill: Callable[[Gap], Saved]) -> Unpack:
        """Takes a tensor that the first run saves.

        A weight or a buffer is kept. That costs nothing, and the backward pass then sees a later
        write through `.data`, as it does in a plain model.
        """
        if self.setting.has(tensor):
            self._gaps.append(None)
            return Saved(tensor)
        self._add_saved(self.digest, tensor, len(self._gaps))
        self._gaps.append(weakref.ref(gap := Gap(tensor, fill)))
        return gap

    def watching(self) -> AbstractContextManager[None]:
        """Gives the context for the first run."""
        return self._hooks.watching(self.setting.inner[1:], self._gaps)

    def finish(self, result: Any) -> None:
        """Takes the first run's result."""
        self.setting.note_writes()
        for tensor in tensors_in(result):
            self.digest.add(tensor, is_summed=True)
        self.digest.close()
        self.last_gap = max((place for place, gap in enumerate(self._gaps) if gap), default=-1)

    def check(self) -> None:
        """Raises `Unrepeatable` if torch has counted a write to what the call has read."""
        if (name := self.setting.changed_name()) is not None:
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
        """Runs it as this operation of a schedule, and gives its outputs and their digest."""
        self.check()
        with intercept_signals(delayed=ALL_SIGNALS):  # Their handlers must see the live state.
            found = self._run_without_hooks(kind, needs_outputs) if self._skips_hooks() else None
            found = found or self._run(kind, needs_outputs, has_hooks=True)
        if kind != "CF":
            self._held = {p: held for p, held in self._held.items() if p not in self.links}
        return found

    def _skips_hooks(self) -> bool:
        """A hook's write through `.data` shows only in that weights are copied."""
        is_safe = not self.visit.needs_hooks and not self.setting.copies_weights
        return self._hooks.only_look and is_safe

    def _run_without_hooks(self, kind: str, needs_outputs: bool) -> Rerun | None:
        """Gives nothing if the stage turns out to read what its hooks store."""
        try:
            found = self._run(kind, needs_outputs, has_hooks=False)
            if not found[1].differs(self.digest):
                return found
        except (MemoryError, torch.OutOfMemoryError, WriteConflict):
            raise
        except Exception:
            pass  # If the hooks are not the cause, the run with them raises it again.
        self.visit.needs_hooks = True
        return None

    def _run(self, kind: str, needs_outputs: bool, *, has_hooks: bool) -> Rerun:
        digest, places = Digest(self._device, self.visit.is_exact), enumerate(self._gaps)
        last, outputs = self.last_gap, []
        may_stop = self.visit.stops_early and not (needs_outputs or self.visit.rewrites)

        def save(tensor: torch.Tensor) -> None:
            if (entry := next(places, None)) is None:
                raise Unrepeatable(_OTHER_TENSORS)
            place, reference = entry
            if reference is None:
                return
            self._add_saved(digest, tensor, place)
            if kind == "Fe" and (gap := reference()) is not None:
                if gap.layout != layout_of(tensor):
                    raise Unrepeatable(_OTHER_TENSORS)
                gap.saved = Saved(tensor)
            if place == last and may_stop:
                raise _HasAll

        setting = self.setting.again(has_hooks=has_hooks)
        with torch.enable_grad(), setting as (forward, leaves), suppress(_HasAll):
            args, kwargs = pytree.tree_unflatten(self._with_inputs(leaves), self._structure)
            with saving(save):
                outputs = tensors_in(forward(*args, **kwargs))
            if next(places, None) is not None:
                raise Unrepeatable(_OTHER_TENSORS)
        for tensor in outputs:
            digest.add(tensor, is_summed=True)
        digest.close()
        return outputs, digest

    def _add_saved(self, digest: Digest, tensor: torch.Tensor, place: int) -> None:
        if not self.visit.rewrites:
            digest.add(tensor, is_summed=place == self.visit.last_gap)

    def _with_inputs(self, others: list[Any]) -> list[Any]:
        leaves, made = list(others), {}
        for place, (tensor, _) in self._held.items():
            # Attention takes another path if its query, key and value are not one object.
            is_dense = tensor.layout == torch.strided
            memory = (tensor.data_ptr(), tensor.stride()) if is_dense else place
            key = memory, tensor.shape, tensor.dtype, self._needs_grad[place]
            if key not in made:
                own = copy_of(tensor) if place in self.visit.overwritten else tensor
                made[key] = detached(own, self._needs_grad[place])
            leaves[place] = made[key]
        return leaves


_OTHER_TENSORS = (
    "saved other tensors when it was recomputed, so it depends on state that has changed since its "
    "forward pass and that fit_memory cannot put back"
)
