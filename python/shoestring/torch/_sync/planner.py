"""Having torch.distributed.checkpoint read the states of other ranks than those that saved."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner

from shoestring.torch._sync.states import key_of, sources_of


class LoadPlanner(DefaultLoadPlanner):
    """Before it plans, it has each state ask for the saved ranks that this one takes over."""

    def set_up_planner(self, state_dict: Any, metadata: Any = None, *args: Any, **kw: Any) -> None:
        """As torch's."""
        for path, state in _states_in(state_dict, ""):
            _ask_for_saved_ranks(state, _shards_by_rank(path, metadata.state_dict_metadata))
        super().set_up_planner(state_dict, metadata, *args, **kw)


def _states_in(tree: object, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Mapping) and "shoestring" in tree and "own" in tree:
        yield path, tree
    elif isinstance(tree, Mapping | list):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _states_in(value, f"{path}{key}.")


def _shards_by_rank(path: str, keys: Mapping[str, object]) -> dict[int, list[str]]:
    pattern = re.compile(rf"{re.escape(path)}own\.rank (\d+)\.notes\.(.*)")
    shards: dict[int, list[str]] = {}
    for found in filter(None, map(pattern.fullmatch, keys)):
        shards.setdefault(int(found[1]), []).append(found[2])
    return shards


def _ask_for_saved_ranks(state: dict[str, Any], shards: Mapping[int, list[str]]) -> None:
    if not shards:  # torch then names the key that is missing.
        return
    ((key, own),) = state["own"].items()
    (shard,) = own.pop("notes")
    state["own"] = {}
    for rank in sources_of(int(key.split()[1]), state["ranks"], max(shards) + 1):
        saved = shards.get(rank, [shard])
        state["own"][key_of(rank)] = own | {"notes": {shard if shard in saved else min(saved): ()}}
        own = {
            f: {n: torch.empty_like(t) for n, t in tensors.items()} for f, tensors in own.items()
        }
