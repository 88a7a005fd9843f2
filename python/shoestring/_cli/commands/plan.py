"""`shoestring plan`."""

from pathlib import Path
from typing import Any

import click

from shoestring import recompute
from shoestring._checkpoint.errors import errors_naming
from shoestring._cli.options import PATH
from shoestring._cli.plan.profiles import read_profile
from shoestring._cli.plots import can_plot, check_plot_output, plot_option, save_plot
from shoestring._cli.quantities import format_size
from shoestring._cli.terminal import say
from shoestring._quantities import parse_size


@click.command()
@click.argument("profile", type=PATH)
@click.option("--budget", type=parse_size, required=True, metavar="SIZE", help="Such as 2GB.")
@click.option(
    "--mode",
    type=click.Choice(["auto", "exact", "fast"]),
    default="auto",
    help="The planner. By default it is exact up to 500 stages.",
)
@click.option(
    "--slots", type=click.IntRange(1), default=500, help="How finely the budget is cut: 500."
)
@plot_option("plan.png")
def plan(profile: Path, budget: int, mode: Any, slots: int, output: Path) -> None:
    """Plan which activations to recompute, so that a training step fits a budget.

    PROFILE is JSON with the lists ftime, btime, x, xbar, ftmp and btmp. Or it is CSV with those
    columns, a row for each stage, and a last row for the loss.
    """
    check_plot_output(output, keep=[profile])
    with errors_naming(profile):
        chain = read_profile(profile)
    found = recompute.plan(chain, budget, mode=mode, slots=slots)
    curve = recompute.tradeoff(chain, mode=mode, slots=slots)
    least, roomy = curve[0][0], recompute.plan(chain, 2**63).peak

    say(f"schedule: {found.schedule}")
    say(f"peak: {found.peak:,} of {budget:,} bytes")
    say(f"time: {found.time:.4g}, with {found.overhead:.1%} overhead")
    say(f"planner: {found.mode}, on {len(chain.ftime):,} stages")
    say(f"budgets: {least:,} bytes at least, and {format_size(roomy)} with no recomputation")
    if can_plot():
        from shoestring._cli.plan.plot import draw

        save_plot(output, "memory and time", draw(found, budget, curve))
