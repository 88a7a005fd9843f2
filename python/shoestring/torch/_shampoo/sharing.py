"""Which rank holds each block, as parameters are added."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from shoestring import BudgetTooSmall, placement
from shoestring.torch._shampoo.batch import Batch, Tile

Needs = Mapping[torch.Tensor, tuple[int, list[str]]]  # each parameter's group, and its arrays


class Sharing:
    """Cuts parameters into batches, and allocates this rank's.

    Args:
        cut: Arguments of `placement.place`. The first placement settles those that a budget sets.

    Attributes:
        arrays: Each placed parameter's arrays that the budget has room for.
    """

    def __init__(self, cut: Mapping[str, Any], budget: int | None, rank: int, ranks: int) -> None:
        self.cut, self.budget, self._rank, self._ranks = dict(cut), budget, rank, ranks
        self.batches: list[Batch] = []
        self.arrays: dict[torch.Tensor, list[str]] = {}
        self.placements: list[placement.Placement] = []
        self._needs: list[Needs] = []

    @property
    def own(self) -> list[Batch]:
        """This rank's batches."""
        return [batch for batch in self.batches if batch.owner == self._rank]

    def propose(self, needs: Needs, *, may_search: bool = True) -> placement.Placement:
        """Gives the placement of these parameters, within what is left of the budget."""
        found = placement.place(
            [parameter.shape for parameter in needs],
            self._ranks,
            budget=self.budget if may_search and not self.placements else None,
            copies=[len(arrays) for _, arrays in needs.values()],
            **self.cut,
        )
        held = sum(each.largest.state for each in (*self.placements, found))
        if self.budget is not None and held > self.budget:
            subject = "the new parameters" if may_search else "the saved run's blocks"
            message = f"with {subject}, the least budget that works is {held} bytes a rank"
            hint = ". Parameters that are all trained from the start may need less" * may_search
            raise BudgetTooSmall(message + hint, held)
        return found

    def add(self, needs: Needs, found: placement.Placement) -> list[Batch]:
        """Follows a placement, and gives this rank's new batches. If it raises, nothing changes."""
        parameters, tiles = list(needs), defaultdict(list)
        for block, sides in zip(found.blocks, found.sides, strict=True):
            tile = Tile(parameters[block.parameter], found.merged[block.parameter], block, sides)
            group, arrays = needs[tile.parameter]
            tiles[group, block.owner, block.shape, sides, len(arrays)].append(tile)
        batches = [
            Batch(key[0], alike, self.cut["dtype"], is_compact=found.is_compact)
            for key, alike in tiles.items()
        ]
        own = [batch for batch in batches if batch.owner == self._rank]
        for batch in own:
            batch.allocate(needs[batch.tiles[0].parameter][1])
        self.batches += batches
        self.arrays |= {parameter: arrays for parameter, (_, arrays) in needs.items()}
        self.placements.append(found)
        self._needs.append(needs)
        self.cut |= {"limit": found.limit, "width": found.width, "is_compact": found.is_compact}
        return own

    def recut(self, **cut: Any) -> "Sharing":
        """Gives the same parameters cut in another way, with fresh state."""
        other = Sharing(self.cut | cut, self.budget, self._rank, self._ranks)
        for needs in self._needs:
            # With the budget, so that the owners are those that a search would have given.
            try:
                found = other.propose(needs)
            except BudgetTooSmall:
                found = None
            if (
                found is None
                or found.limit != other.cut["limit"]
                or found.width != other.cut["width"]
            ):
                found = other.propose(needs, may_search=False)
            other.add(needs, found)
        return other
