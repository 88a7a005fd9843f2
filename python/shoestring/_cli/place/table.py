"""Each rank's load, as a table."""

from collections import Counter

from rich.table import Table

from shoestring._cli.display import plain_table
from shoestring._cli.quantities import format_size
from shoestring.placement import Load, Placement

_COSTS = ("bytes", "work", "state")


def load_table(ours: Placement, greedy: Placement) -> Table:
    """Lists both placements by rank, and then how far each is from the lower bound."""

    def cells(load: Load) -> list[str]:
        return [format_size(load.nbytes), f"{load.work:.2e}", format_size(load.state)]

    table = plain_table()
    for heading in ("rank", "blocks", *_COSTS, *(f"greedy {cost}" for cost in _COSTS)):
        table.add_column(heading, justify="right")
    blocks = Counter(block.owner for block in ours.blocks)
    for rank, (own, other) in enumerate(zip(ours.loads, greedy.loads, strict=True)):
        table.add_row(str(rank), f"{blocks[rank]:,}", *cells(own), *cells(other))
    table.add_section()
    table.add_row("largest", "", *cells(ours.largest), *cells(greedy.largest))
    table.add_row("over bound", "", *(f"{ratio:.2f}x" for ratio in ours.excess + greedy.excess))
    return table
