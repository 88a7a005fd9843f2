"""A forward pass that keeps nothing, to learn how the stages hang together."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from shoestring import Unsupported
from shoestring.torch._memory.meter import Mark
from shoestring.torch._memory.setting import Setting
from shoestring.torch._memory.stages import Call
from shoestring.torch._memory.tensors import (
    SMALL,
    Outputs,
    Storages,
    places_in,
    state_in,
    storages_of,
    tensors_in,
    version_of,
)


@dataclass
class Visit:
    """What is known of one call of a stage."""

    module: nn.Module
    is_linked: bool  # It takes an output of the call before.
    input_values: int
    joins: bool = False  # It and the call before are one stage of the chain.
    # The leaves that it or later calls write to, with their bytes.
    overwritten: dict[int, int] = field(default_factory=dict)
    # The weights and the large state that it has changed on the sample, by owner's id and name.
    changing: set[tuple[int, str]] = field(default_factory=set)

    def setting(self, device: torch.device) -> Setting:
        """Gives the present one, with copies of the tensors that a forward pass may change."""
        weights, state = places_in(self.module, "_parameters"), state_in(self.module)
        small = {(id(owner), name) for owner, name in state if owner[name].numel() <= SMALL}
        at_risk = small | self.changing
        copied = [(owner, name) for owner, name in weights + state if (id(owner), name) in at_risk]
        steady = [(o, name) for o, name in weights + state if (id(o), name) not in at_risk]
        return Setting(device, self.module, copied, steady)


class Survey:
    """A `Handler`, which fills `visits`."""

    def __init__(self, mark: Mark) -> None:
        self.visits: list[Visit] = []
        self._mark = mark
        self._last = Outputs()
        self._stage_saves: Storages = {}  # what the latest stage has made and saved
        self._takers: dict[Any, list[tuple[Visit, int]]] = {}  # of each storage, by leaf

    def __call__(self, call: Call, run: Callable[[], Any]) -> Any:
        """Runs the call."""
        _check_arguments(call)
        links = self._last.links(call.leaves)
        visit = Visit(call.module, bool(links), call.input_values)
        inputs = {p: leaf for p, leaf in enumerate(call.leaves) if isinstance(leaf, torch.Tensor)}
        versions = {place: tensor._version for place, tensor in inputs.items()}
        changes = _watch(call.module)

        saved: Storages = {}
        self._mark(("start", len(self.visits)))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.update(storages_of([t])), id):
            result = run()
        self._mark(("end", len(self.visits)))
        _check_result(call, result)

        visit.changing = changes()
        written = storages_of(t for place, t in inputs.items() if t._version != versions[place])
        taken = storages_of(inputs[place] for place in links)
        given = storages_of([*inputs.values(), *call.module.parameters(), *call.module.buffers()])
        made = {storage: nbytes for storage, nbytes in saved.items() if storage not in given}
        reused = written | storages_of(tensors_in(result))
        visit.joins = self._should_join(taken, saved, made, reused)
        self._stage_saves = self._stage_saves | made if visit.joins else made

        for place in inputs.keys() - (links if visit.joins else ()):
            for storage in storages_of([inputs[place]]):
                self._takers.setdefault(storage, []).append((visit, place))
        for storage, nbytes in written.items():
            for taker, place in self._takers.get(storage, ()):
                taker.overwritten[place] = nbytes
        self._last = Outputs(result)
        self.visits.append(visit)
        return result

    def _should_join(
        self, taken: Storages, saved: Storages, made: Storages, reused: Storages
    ) -> bool:
        """A chain counts each stage's input as kept, and apart from its output.

        Where that is untrue, joining spares the planner the excess. But it also takes away a place
        to cut, so it is done only beside a stage or a call that saves little.
        """
        is_counted_truly = taken.keys() & (saved | self._stage_saves) and not taken.keys() & reused
        if not taken or is_counted_truly:
            return False
        nbytes = sum(taken.values())
        return sum(self._stage_saves.values()) < 2 * nbytes or sum(made.values()) < nbytes / 8


def _watch(module: nn.Module) -> Callable[[], set[tuple[int, str]]]:
    """Gives a way to ask which of its weights and large state have changed since."""
    weights = {(id(owner), name): owner[name] for owner, name in places_in(module, "_parameters")}
    state = {(id(owner), name): owner[name] for owner, name in state_in(module)}
    large = {key: tensor for key, tensor in state.items() if tensor.numel() > SMALL}
    versions = {key: version_of(tensor) for key, tensor in (weights | large).items()}
    # A write through `.data` shows only in the values.
    values = {k: t.to("cpu", copy=True) for k, t in large.items() if t.layout == torch.strided}

    def changes() -> set[tuple[int, str]]:
        counted = {
            k for k, tensor in (weights | large).items() if version_of(tensor) != versions[k]
        }
        return counted | {k for k, old in values.items() if not torch.equal(old, large[k].cpu())}

    return changes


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
