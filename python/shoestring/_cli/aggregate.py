"""`shoestring aggregate`."""

from pathlib import Path
from typing import Literal

import click

import shoestring
from shoestring import _core
from shoestring._arguments import unpack_options
from shoestring._cli import models
from shoestring._cli.models.manifest import read_manifest
from shoestring._cli.models.mapping import map_file
from shoestring._cli.models.model import Source, Storage
from shoestring._cli.options import (
    PATH,
    about,
    base_option,
    limit_option,
    model_output_option,
    threads_option,
)
from shoestring._cli.terminal import note, say, steps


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
    output: Path,
) -> None:
    """Write the weighted mean of packets to a model file.

    It is stored as the base is, or with no base as the first packet's model was.
    """
    weights = [weight for listed in weight_lists or [[1.0] * len(packets)] for weight in listed]
    if len(weights) != len(packets):
        raise click.UsageError(
            f"give one weight for each packet: {len(packets)}, not {len(weights)}"
        )
    old = models.read_base(base)
    like = old.storage if old else _storage_in(packets[0], max_decoded_bytes)
    models.check_model_output(
        output,
        may_be_folder=like is not None and like.is_folder,
        keep=[*packets, *models.files_of(base, old)],
    )

    with steps(len(packets) + 2) as progress:
        progress.start("reading the base")
        total = shoestring.Aggregator(
            old.tensors if old else None,
            divisor=divisor,
            framework="numpy",
            max_decoded_bytes=max_decoded_bytes,
            threads=threads,
        )
        for packet, weight in zip(packets, weights, strict=True):
            progress.start(f"adding {packet}")
            with about(packet):
                total.add(packet.read_bytes(), weight)
        progress.start(f"writing {output}")
        mean = Source.of(total.finish())
        if old:
            models.write_like(output, old, base, mean)
        else:
            note(f"{output} lacks", models.write_borrowing(output, like, str(packets[0]), mean))
    say(f"{output}: the mean of {len(packets):,} packet{'s' * (len(packets) != 1)}")


def _storage_in(packet: Path, max_decoded_bytes: int | None) -> Storage | None:
    data = map_file(packet)
    with about(packet):
        reader = _core.CheckpointReader(data, None, unpack_options(max_decoded_bytes, 1))
        if not (manifest := reader.manifest()):
            return None
        return read_manifest(manifest, [name for name, *_ in reader.layouts()[1]], None)[0]
