"""An optimizer's `state`, which has views of the batches' stacks by parameter and block."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import torch

from shoestring.torch._shampoo.batch import Batch
from shoestring.torch._shampoo.direction import State

Views: TypeAlias = dict[torch.Tensor, dict[str, State]]


def views_of(batches: Iterable[Batch]) -> Views:
    """Takes batches that this rank owns."""
    views: Views = defaultdict(dict)
    for batch in batches:
        for place, tile in enumerate(batch.tiles):
            views[tile.parameter][tile.key] = {name: t[place] for name, t in batch.state.items()}
    return views


def show(state: Views, batches: Iterable[Batch]) -> None:
    """Makes new dicts, since a state dict that was given out shares the old ones."""
    for parameter, blocks in views_of(batches).items():
        state[parameter] = state.get(parameter, {}) | blocks


def take_back(state: Views, batches: Sequence[Batch]) -> bool:
    """Copies in the tensors that were put in place of views, and gives whether none is missing."""
    pairs = [
        (view, state.get(parameter, {}).get(key, {}).get(name))
        for parameter, blocks in views_of(batches).items()
        for key, block in blocks.items()
        for name, view in block.items()
    ]
    replaced = []
    for view, found in pairs:
        if not isinstance(found, torch.Tensor) or found.shape != view.shape:
            return False
        if found.data_ptr() != view.data_ptr():
            replaced.append((view, found))
    for view, found in replaced:
        view.copy_(found.detach())
    if replaced:
        show(state, batches)
    return True
