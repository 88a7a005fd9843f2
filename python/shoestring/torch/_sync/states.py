"""The state dicts of Sync, the hook and DiLoCo, which load on any number of ranks and shards.

torch.distributed.checkpoint keeps one value for each key, whichever ranks have it. So all that is a
rank's own stands under a key with its number, and the values of shards are DTensors.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from shoestring import Error
from shoestring._shards import region_of
from shoestring._views import is_sharded, local
from shoestring.torch._saved import check_label, check_tensors, labelled
from shoestring.torch._sync.sites import sharded_like

Fields: TypeAlias = dict[str, dict[str, torch.Tensor]]  # each has a tensor for each parameter
Saved: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]

_VERSION = 2


class State(NamedTuple):
    """One rank's, with the values of its own shards.

    Attributes:
        common: The same on all ranks.
        own: Each rank's part of a mean over the ranks, such as its residuals.
        notes: All else, in plain Python values.
        has_moved: Whether the ranks or the shards have changed since it was saved. The notes are
            then those of some other rank.
    """

    common: Fields
    own: Fields
    notes: Mapping[str, Any]
    has_moved: bool = False


class States:
    """Turns the states of one rank into state dicts, and back."""

    def __init__(
        self, kind: str, parameters: Mapping[str, torch.Tensor], rank: int, ranks: int
    ) -> None:
        self._kind, self._parameters, self._rank, self._ranks = kind, parameters, rank, ranks
        meshes = [own.device_mesh for own in parameters.values() if is_sharded(own)]
        mesh = max(meshes, key=lambda mesh: mesh.size(), default=None)
        self._shard = f"{[*mesh.get_coordinate()]} of {[*mesh.shape]}" if mesh else "whole"

    def save(self, state: State) -> dict[str, Any]:
        """The notes become a tuple, which torch.distributed.checkpoint stores in one piece."""
        own = {**self._sharded(state.own), "notes": {self._shard: tuple(state.notes.items())}}
        fields = {**self._sharded(state.common), "own": {key_of(self._rank): own}}
        return labelled(self._kind, version=_VERSION, ranks=self._ranks, **fields)

    def load(self, saved: Saved, common: Sequence[str], own: Sequence[str]) -> State:
        """Takes one state dict or those of several ranks, and checks the fields of these names."""
        states: Sequence[Any] = saved if isinstance(saved, list | tuple) and saved else [saved]
        for each in states:
            check_label(self._kind, each, newest=_VERSION)
        states = [_upgraded(each, own) for each in states]
        ranks, owns = states[0].get("ranks"), _owns_in(states)
        if type(ranks) is not int or not 0 < ranks < 1 << 20:
            raise Error(f"this state dict of a {self._kind} is not whole")
        factors = sources_of(self._rank, self._ranks, ranks)
        if any(key_of(rank) not in owns for rank in factors):
            raise Error(
                f"this state is of {', '.join(owns) or 'no rank'} among {ranks}, not of rank "
                f"{self._rank} among {self._ranks}; each rank saves and loads its own. For another "
                "number of ranks, give a list of all their states, or give "
                "torch.distributed.checkpoint planner=shoestring.torch.load_planner()"
            )
        sums = {}
        for field in own:
            terms = [(self._local(field, owns[key_of(rank)]), f) for rank, f in factors.items()]
            sums[field] = {name: _sum_of(name, terms) for name in self._parameters}
        shard, notes = self._notes_in(owns[key_of(min(factors))])
        has_moved = (ranks, shard) != (self._ranks, self._shard)
        return State({f: self._local(f, states[0]) for f in common}, sums, notes, has_moved)

    def _sharded(self, fields: Fields) -> Fields:
        return {
            field: {name: sharded_like(self._parameters[name], t) for name, t in tensors.items()}
            for field, tensors in fields.items()
        }

    def _local(self, field: str, state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        shards = {}
        for name, tensor in check_tensors(field, state, self._parameters).items():
            parameter, whole = self._parameters[name], tuple(slice(0, n) for n in tensor.shape)
            wanted = region_of(parameter) if is_sharded(parameter) else whole
            if is_sharded(tensor) and region_of(tensor) != wanted:
                raise Error(
                    f"{name!r} of the saved {field} is another shard than this rank's; only "
                    "torch.distributed.checkpoint can cut it anew"
                )
            shards[name] = (local(tensor) if is_sharded(tensor) else tensor[wanted]).detach().cpu()
        return shards

    def _notes_in(self, own: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        try:
            shard = self._shard if self._shard in own["notes"] else min(own["notes"])
            return shard, dict(own["notes"][shard])
        except (KeyError, TypeError, ValueError):
            raise Error(f"this state dict of a {self._kind} is not whole") from None


def key_of(rank: int) -> str:
    """Gives the key of what is a rank's own."""
    return f"rank {rank}"


def sources_of(rank: int, ranks: int, saved_ranks: int) -> dict[int, float]:
    """Gives the saved ranks that this one takes over, with factors that keep the ranks' mean."""
    pairs = [(i % saved_ranks, i % ranks) for i in range(max(ranks, saved_ranks))]
    heirs = Counter(old for old, _ in pairs)
    return {old: ranks / saved_ranks / heirs[old] for old, new in pairs if new == rank}


def _sum_of(name: str, terms: list[tuple[dict[str, torch.Tensor], float]]) -> torch.Tensor:
    (first, factor), *others = terms
    if factor == 1 and not others:
        return first[name]
    total = first[name].to(torch.promote_types(first[name].dtype, torch.float32)) * factor
    for tensors, factor in others:
        total.add_(tensors[name], alpha=factor)
    return total


def _owns_in(states: Sequence[Mapping[str, Any]]) -> dict[str, Mapping[str, Any]]:
    if any(each.get("ranks") != states[0].get("ranks") for each in states):
        raise Error("these states are not all from one run")
    owns = [each["own"] for each in states if isinstance(each.get("own"), Mapping)]
    return {str(k): own for each in owns for k, own in each.items() if isinstance(own, Mapping)}


def _upgraded(state: Mapping[str, Any], own: Sequence[str]) -> Mapping[str, Any]:
    """Version 1 had all keys side by side, and its only own field was the residuals."""
    if state["version"] != 1:
        return state
    residuals = state.get("residuals")
    fields: dict[str, Any] = {"residuals": residuals}
    if isinstance(residuals, Mapping) and all(map(torch.is_tensor, residuals.values())):
        zeros = {name: torch.zeros_like(tensor) for name, tensor in residuals.items()}
        fields = dict.fromkeys(own, zeros) | {"residuals": residuals}
    notes = {"whole": (*state.items(), ("lacks_moves", True))}
    return {**state, "own": {key_of(state.get("rank", -1)): fields | {"notes": notes}}}
