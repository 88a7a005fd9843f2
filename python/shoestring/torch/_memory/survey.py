"""A forward pass that keeps nothing, to learn how the stages hang together."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from shoestring import Unsupported
from shoestring.torch._memory.meter import Mark
from shoestring.torch._memory.stages import Call
from shoestring.torch._memory.tensors import Outputs, Place, places_in, storages_of, tensors_in

_SMALL_BUFFER = 1 << 14  # values. Such a one is taken to change, even if it has not on the sample.


@dataclass
class Visit:
    """What is known of one call of a stage."""

    module: nn.Module
    is_linked: bool  # It takes an output of the call before.
    joins: bool = False  # It and the call before are one stage of the chain.
    # The leaves that it or later calls write to, with their bytes.
    overwritten: dict[int, int] = field(default_factory=dict)
    steady_buffers: set[int] = field(default_factory=set)  # by position

    def changing_buffers(self) -> list[Place]:
        """Gives those that a forward pass may change."""
        places = enumerate(places_in(self.module, "_buffers"))
        return [place for position, place in places if position not in self.steady_buffers]


class Survey:
    """A `Handler`, which fills `visits`."""

    def __init__(self, mark: Mark) -> None:
        self.visits: list[Visit] = []
        self._mark = mark
        self._last = Outputs()
        self._last_saved: set[Any] = set()
        # For each block of memory that did not come down the chain, the leaves that showed it.
        self._side_inputs: dict[Any, list[tuple[Visit, int]]] = {}

    def __call__(self, call: Call, run: Callable[[], Any]) -> Any:
        """Runs the stage."""
        _check_arguments(call)
        links = self._last.links(call.leaves)
        visit = Visit(call.module, is_linked=bool(links))
        inputs = {p: leaf for p, leaf in enumerate(call.leaves) if isinstance(leaf, torch.Tensor)}
        versions = {place: tensor._version for place, tensor in inputs.items()}
        for place in inputs.keys() - links.keys():
            for storage in storages_of([inputs[place]]):
                self._side_inputs.setdefault(storage, []).append((visit, place))
        buffers = [owner[name] for owner, name in places_in(call.module, "_buffers")]
        large = {
            i: b.to("cpu", copy=True) for i, b in enumerate(buffers) if b.numel() > _SMALL_BUFFER
        }

        saved: set[Any] = set()
        self._mark(("start", len(self.visits)))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.update(storages_of([t])), id):
            result = run()
        self._mark(("end", len(self.visits)))

        written = storages_of(t for place, t in inputs.items() if t._version != versions[place])
        for storage, nbytes in written.items():
            for earlier, place in self._side_inputs.get(storage, ()):
                earlier.overwritten[place] = nbytes
        after = [owner[name] for owner, name in places_in(call.module, "_buffers")]
        visit.steady_buffers = {i for i, old in large.items() if torch.equal(old, after[i].cpu())}

        # The chain takes it that an input is kept, stays as it is, and is not also the output.
        taken = storages_of(inputs[place] for place in links).keys()
        reused = written.keys() | storages_of(tensors_in(result)).keys()
        visit.joins = bool(links) and bool(taken & reused or not taken & (saved | self._last_saved))
        _check_result(call, result)
        self._last_saved = saved | self._last_saved if taken & reused else saved
        self._last = Outputs(result)
        self.visits.append(visit)
        return result


def _check_arguments(call: Call) -> None:
    for leaf in call.leaves:
        if type(leaf).__name__.endswith("Cache"):
            raise Unsupported(
                f"{type(call.module).__name__} would write to its {type(leaf).__name__} twice if "
                "it were recomputed; train with use_cache=False"
            )


def _check_result(call: Call, result: Any) -> None:
    for leaf in pytree.tree_leaves(result):
        if not isinstance(leaf, torch.Tensor | int | float | str | None):
            raise Unsupported(
                f"the stage {type(call.module).__name__} gives a {type(leaf).__name__}; a stage "
                "must give tensors, alone or in tuples, lists and dicts"
            )
