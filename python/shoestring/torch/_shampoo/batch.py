"""Blocks that have one owner, one parameter group and like state, and so are stepped together."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from shoestring.placement import Block, _slices_of
from shoestring.torch._shampoo.direction import State, fresh_state, update_for
from shoestring.torch._shampoo.rounding import round_into
from shoestring.torch._shampoo.settings import Settings


class Tile(NamedTuple):
    """A block of a parameter."""

    parameter: torch.Tensor
    merged: tuple[int, ...]
    block: Block
    sides: tuple[int, ...]

    @property
    def key(self) -> str:
        """Tells it from the parameter's other blocks, under any blocking."""
        return f"{list(self.block.shape)} at {list(self.block.offsets)} of {list(self.merged)}"

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Gives its part of a contiguous tensor of the parameter's shape, as a view."""
        return tensor.view(self.merged)[_slices_of(self.block.offsets, self.block.shape)]


class Batch:
    """Every rank knows every batch, but only its owner allocates its state."""

    def __init__(
        self, group: int, tiles: Sequence[Tile], dtype: torch.dtype, *, is_compact: bool
    ) -> None:
        self.array_dtype = torch.bfloat16 if is_compact else dtype  # of those of the blocks' shape
        self.group, self.tiles, self.dtype = group, tiles, dtype
        self.owner, self.shape = tiles[0].block.owner, tiles[0].block.shape
        self.state: State = {}
        self._step = 0  # the latest, which seeds the rounding

    def allocate(self, arrays: Iterable[str]) -> bool:
        """Adds what the state lacks, and gives whether it did."""
        missing = [name for name in arrays if name not in self.state]
        is_new = not self.state
        if missing or is_new:
            stack = self.new_stack(len(self.tiles))
            added = {name: torch.zeros_like(stack, dtype=self.array_dtype) for name in missing}
            self.state = added | (fresh_state(stack, self.tiles[0].sides) if is_new else self.state)
        return bool(missing) or is_new

    def new_stack(self, count: int) -> torch.Tensor:
        """Gives room for this many blocks."""
        return self.tiles[0].parameter.new_empty(count, *self.shape, dtype=self.dtype)

    def active(self) -> list[int]:
        """Gives the places of the blocks that have a gradient."""
        return [place for place, tile in enumerate(self.tiles) if tile.parameter.grad is not None]

    def active_values(self) -> int:
        """Gives the number of values in those blocks."""
        return len(self.active()) * math.prod(self.shape)

    def gather(self, source: Callable[[Any], torch.Tensor], places: Iterable[int]) -> torch.Tensor:
        """Copies these blocks of what `source` gives for each parameter."""
        tiles = [self.tiles[place] for place in places]
        stack = self.new_stack(len(tiles))
        for row, tile in zip(stack, tiles, strict=True):
            row.copy_(tile.of(source(tile.parameter)))
        return stack

    def store(self, name: str, place: int, values: torch.Tensor) -> None:
        """Overwrites one block's part of an array. If that is compact, it rounds at random."""
        if (own := self.state[name][place]).dtype == values.dtype:
            own.copy_(values)
        else:
            round_into(own, values, self._step, name, self.tiles[place].key)

    def step(
        self,
        gradient: torch.Tensor,
        weights: Callable[[Any], torch.Tensor],
        settings: Settings,
        steps: Mapping[torch.Tensor, int],
    ) -> torch.Tensor:
        """Gives the active blocks' updates, each at its parameter's step. It uses up `gradient`."""
        active, rows_at = self.active(), defaultdict(list)
        for row, place in enumerate(active):
            rows_at[steps[self.tiles[place].parameter]].append(row)
        for step, rows in rows_at.items():
            self._step = step
            places = [active[row] for row in rows]
            their_weights = partial(self.gather, weights, places)
            chosen = slice(None) if len(places) == len(self.tiles) else places
            names = self.state.keys() - {"residual"}
            state = {name: self.state[name][chosen].to(self.dtype) for name in names}
            if chosen is not places:
                gradient = update_for(gradient, their_weights, state, settings, step)
            else:
                gradient[rows] = update_for(gradient[rows], their_weights, state, settings, step)
            for name, part in state.items():
                if part.dtype != self.state[name].dtype:
                    for place, values in zip(places, part, strict=True):
                        self.store(name, place, values)
                elif chosen is places:
                    self.state[name][places] = part
        return gradient
