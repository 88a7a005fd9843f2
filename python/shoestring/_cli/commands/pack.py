"""`shoestring pack`."""

import json
import math
from pathlib import Path
from typing import Any

import click

import shoestring
from shoestring._arguments import Effort, Roles
from shoestring._cli import quantities
from shoestring._cli.options import PATH, base_option, threads_option
from shoestring._cli.policies import read_policy
from shoestring._cli.progress import progress_bar
from shoestring._cli.quantities import Ratio, format_ratio, format_size
from shoestring._cli.terminal import say, say_files, say_notes
from shoestring._output import check_output


def _finite_float(text: str) -> float:
    """Refuses what only looks like a number, such as the hash 1234e567."""
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _parse_extra(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"{text!r} is not NAME=VALUE")
    try:
        return name, json.loads(value, parse_float=_finite_float)
    except ValueError:
        return name, value


def _gather_roles(texts: tuple[str, ...]) -> Roles:
    if len(texts) == 1 and "=" not in texts[0]:
        return texts[0]
    if not all("=" in text for text in texts):
        raise click.UsageError("give --roles one role for all tensors, or NAME=ROLE each time")
    return {name: role for name, _, role in (text.rpartition("=") for text in texts)}


@click.command()
@click.argument("model", type=PATH)
@base_option
@click.option(
    "--max-bytes",
    type=quantities.parse_cap,
    metavar="SIZE",
    help="A cap on the packet, such as 50kB or 1.5MiB.",
)
@click.option(
    "--ratio",
    type=quantities.parse_ratio,
    metavar="RATIO",
    help="A cap this many times below the tensors' size, such as 100x.",
)
@click.option(
    "--bits", type=quantities.parse_bits, metavar="BITS", help="A cap in bits for each value."
)
@click.option(
    "--snr",
    type=quantities.parse_decibels,
    metavar="DB",
    help="A floor on each tensor's signal-to-noise ratio, such as 20dB.",
)
@click.option(
    "--effort",
    type=click.Choice(["best", "fast"]),
    default="best",
    help="best looks for low-rank structure; fast is several times quicker.",
)
@click.option(
    "--policy",
    metavar="POLICY",
    help="A recipe such as 'topk(0.01)+signsplit8', or a .toml file of nested policies.",
)
@click.option(
    "--roles",
    multiple=True,
    metavar="[NAME=]ROLE",
    help="The role of all tensors, or of one; repeat for more.",
)
@click.option(
    "--extras",
    multiple=True,
    type=_parse_extra,
    metavar="NAME=VALUE",
    help="A value to carry, as JSON or else as text; repeat for more.",
)
@click.option(
    "--exclude",
    multiple=True,
    metavar="PATTERN",
    help="What to leave out of a folder, such as '*.log' or data/raw; repeat for more.",
)
@threads_option
@click.option(
    "-o", "--output", type=PATH, metavar="PACKET", required=True, help="The packet to write."
)
def pack(
    model: Path,
    base: Path | None,
    max_bytes: int | Ratio | None,
    ratio: float | None,
    bits: float | None,
    snr: float | None,
    effort: Effort,
    policy: str | None,
    roles: tuple[str, ...],
    extras: tuple[tuple[str, Any], ...],
    exclude: tuple[str, ...],
    threads: int | None,
    output: Path,
) -> None:
    """Pack a checkpoint, or its difference from a base.

    MODEL is any file or folder. With no budget and no policy, every byte of it comes back. Give at
    most one budget. It changes the values of tensors and nothing else.
    """
    if sum(budget is not None for budget in (max_bytes, ratio, bits, snr)) > 1:
        raise click.UsageError("give at most one of --max-bytes, --ratio, --bits and --snr")
    if len(dict(extras)) < len(extras):
        raise click.UsageError("give each name in --extras once")
    if isinstance(max_bytes, Ratio):
        ratio, max_bytes = max_bytes.times, None
    check_output(output, keep=[Path(policy)] if policy else [])

    with progress_bar(f"packing {model}") as progress:
        report = shoestring.pack_path(
            model,
            output,
            base,
            max_bytes=max_bytes,
            ratio=ratio,
            bits=bits,
            snr=snr,
            effort=effort,
            policy=None if policy is None else read_policy(policy),
            roles=_gather_roles(roles),
            extras=dict(extras),
            threads=threads,
            exclude=exclude,
            progress=progress,
        )
    say_files(report.files, report.links)
    say_notes(report.notes)
    whole, size = report.nbytes, report.packet_nbytes
    say(f"{output}: {format_size(whole)} in {size:,} bytes ({format_ratio(whole, size)})")
