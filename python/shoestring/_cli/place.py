"""`shoestring place`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import click
from rich.table import Table

from shoestring import Error, _core, placement
from shoestring._checkpoint.inputs import about
from shoestring._checkpoint.models import read_model
from shoestring._checkpoint.report import listed
from shoestring._cli.display import console, plain_table
from shoestring._cli.options import PATH
from shoestring._cli.plots import check_plot_output, plot_option, save_plot
from shoestring._cli.terminal import say, say_notes
from shoestring._quantities import format_size, parse_size
from shoestring.placement import Placement

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COSTS = ("bytes", "work", "state")


@click.command()
@click.argument("model", type=PATH)
@click.option("--ranks", type=click.IntRange(1), required=True, metavar="N", help="How many.")
@click.option("--budget", type=parse_size, metavar="SIZE", help="On each rank's state.")
@click.option(
    "--block-limit",
    type=click.IntRange(1),
    default=1024,
    metavar="N",
    help="On a block's axes: 1024, or less to fit the budget.",
)
@click.option(
    "--copies",
    type=click.IntRange(0),
    default=2,
    metavar="N",
    help="The arrays of its own shape in a block's state: 2 for Shampoo, 3 for SOAP.",
)
@plot_option("place.png")
def place(
    model: Path, ranks: int, budget: int | None, block_limit: int, copies: int, output: Path
) -> None:
    """Show how Shampoo's blocks would be shared among ranks, beside Meta's greedy.

    Every tensor of floats counts as a parameter, but for an optimizer's state in a training
    checkpoint. The blocks are those of shoestring.torch.Shampoo.
    """
    found = read_model(model)
    check_plot_output(output, keep=[model])
    floats = {name: a.shape for name, a in found.items() if "float" in a.dtype.name}
    state = set(filter(_core.is_optimizer_state, floats))
    shapes = [shape for name, shape in floats.items() if name not in state]
    with about(model):
        if not shapes:
            raise Error("it has no tensor of floats that could be a parameter")
    ours = placement.place(
        shapes, ranks, budget=budget, limit=block_limit, min_axes=2, even=True, copies=copies
    )
    greedy = placement.place(
        shapes, ranks, method="greedy", limit=ours.limit, min_axes=2, even=True, copies=copies
    )
    say_notes(listed("left out as an optimizer's state", sorted(state), most=3))
    say(f"{len(shapes):,} tensors in {len(ours.blocks):,} blocks, at a limit of {ours.limit:,}")
    console().print(_table(ours, greedy))
    save_plot(output, "each rank's load", lambda: _draw(ours, greedy, budget))


def _table(ours: Placement, greedy: Placement) -> Table:
    def cells(load: placement.Load) -> list[str]:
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


def _draw(ours: Placement, greedy: Placement, budget: int | None) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    titles = "bytes of updates", "work of a refresh", "bytes of state"
    for cost, axes in enumerate(figure.subplots(1, 3)):
        for shift, label, shown in [(-0.2, "balanced", ours), (0.2, "greedy", greedy)]:
            places = [rank + shift for rank in range(len(shown.loads))]
            axes.bar(places, [float(load[cost]) for load in shown.loads], 0.4, label=label)
        axes.axhline(ours.bound[cost], linestyle=":", color="black", label="lower bound")
        axes.set(title=titles[cost], xlabel="rank")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(EngFormatter(unit="" if cost == 1 else "B"))
    if budget is not None:
        axes.axhline(budget, color="red", label="budget")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    return figure
