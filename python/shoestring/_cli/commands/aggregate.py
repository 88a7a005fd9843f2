"""`shoestring aggregate`."""

from pathlib import Path
from typing import Literal

import click

from shoestring._checkpoint.averaging import aggregate_paths
from shoestring._cli.display import steps
from shoestring._cli.options import (
    PATH,
    base_option,
    limit_option,
    model_output_option,
    threads_option,
)
from shoestring._cli.terminal import say, say_notes


def _parse_weights(text: str) -> list[float]:
    try:
        return [float(weight) for weight in text.replace(",", " ").split()]
    except ValueError:
        raise ValueError(f"{text!r} is not a list of numbers; write it like 600,250") from None


@click.command()
@click.argument("packets", type=PATH, nargs=-1, required=True)
@base_option
@click.option(
    "--weights",
    "--weight",
    "weight_lists",
    multiple=True,
    type=_parse_weights,
    metavar="W,W,...",
    help="One for each packet, in order; equal by default.",
)
@click.option(
    "--divisor",
    type=click.Choice(["all", "tensor", "element"]),
    default="all",
    help="Whose weights a sum is divided by: all senders (the default), or those of a tensor or "
    "of an element.",
)
@limit_option
@threads_option
@model_output_option
def aggregate(
    packets: tuple[Path, ...],
    base: Path | None,
    weight_lists: tuple[list[float], ...],
    divisor: Literal["all", "tensor", "element"],
    max_decoded_bytes: int | None,
    threads: int | None,
    output: str,
) -> None:
    """Write the weighted mean of packets to a model file.

    It is stored as the base is, or with no base as the first packet's model was.
    """
    weights = [weight for listed in weight_lists or [[1.0] * len(packets)] for weight in listed]
    if len(weights) != len(packets):
        raise click.UsageError(
            f"give one weight for each packet: {len(packets)}, not {len(weights)}"
        )
    target = Path(output)
    with steps(len(packets) + 1) as progress:
        notes = aggregate_paths(
            list(zip(packets, weights, strict=True)),
            target,
            base,
            divisor=divisor,
            max_decoded_bytes=max_decoded_bytes,
            threads=threads,
            starting=lambda path: progress.start(
                f"{'writing' if path is target else 'adding'} {path}"
            ),
        )
    say_notes(notes)
    say(f"{output}: the mean of {len(packets):,} packet{'s' * (len(packets) != 1)}")
