"""`shoestring place`."""

from functools import partial
from pathlib import Path

import click

from shoestring import Error, _core, placement
from shoestring._checkpoint.errors import errors_naming
from shoestring._checkpoint.model.reading import read_model
from shoestring._checkpoint.report import list_in_note
from shoestring._cli.display import console
from shoestring._cli.options import PATH
from shoestring._cli.place.table import load_table
from shoestring._cli.plots import can_plot, check_plot_output, plot_option, save_plot
from shoestring._cli.terminal import say, say_notes
from shoestring._quantities import parse_size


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
@click.option("--all-sides", is_flag=True, help="Give every axis a factor, however long.")
@plot_option("place.png")
def place(
    model: Path,
    ranks: int,
    budget: int | None,
    block_limit: int,
    copies: int,
    all_sides: bool,
    output: Path,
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
    with errors_naming(model):
        if not shapes:
            raise Error("it has no tensor of floats that could be a parameter")
    share = partial(
        placement.place, shapes, ranks, min_axes=2, even=True, copies=copies, all_sides=all_sides
    )
    ours = share(budget=budget, limit=block_limit)
    greedy = share(method="greedy", limit=ours.limit, width=ours.width, is_compact=ours.is_compact)
    say_notes(list_in_note("left out as an optimizer's state", sorted(state), most=3))
    say(f"{len(shapes):,} tensors in {len(ours.blocks):,} blocks, at a limit of {ours.limit:,}")
    if ours.width is not None:
        precision = ", with its arrays in bfloat16" * ours.is_compact
        say(f"no factor for the longest axis, and a width of {ours.width:,}{precision}")
    console().print(load_table(ours, greedy))
    if can_plot():
        from shoestring._cli.place.plot import draw

        save_plot(output, "each rank's load", draw(ours, greedy, budget))
