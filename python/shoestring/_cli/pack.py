"""`shoestring pack`."""

import json
import math
from pathlib import Path
from typing import Any

import click

import shoestring
from shoestring import _core
from shoestring import _quantities as quantities
from shoestring._arguments import Effort, Roles, pack_options, to_extras
from shoestring._arrays import base_to_core, to_core
from shoestring._cli.models import check_packet_output, files_of, read_base, read_model
from shoestring._cli.models.manifest import write_manifest
from shoestring._cli.models.model import Model, Source
from shoestring._cli.optimizers import optimizer_state, warn_if_lossy
from shoestring._cli.options import PATH, base_option, threads_option
from shoestring._cli.policies import read_policy
from shoestring._cli.terminal import note, say, steps
from shoestring._output import replacing
from shoestring._policy import policy_to_core
from shoestring._quantities import Ratio, format_ratio, format_size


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


def _gather_roles(texts: tuple[str, ...], model: Model) -> Roles:
    if len(texts) == 1 and "=" not in texts[0]:
        return texts[0]
    if not all("=" in text for text in texts):
        raise click.UsageError("give --roles one role for all tensors, or NAME=ROLE each time")
    given = {name: role for name, _, role in (text.rpartition("=") for text in texts)}
    return dict.fromkeys(optimizer_state(model.arrays), "optimizer") | given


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
    threads: int | None,
    output: Path,
) -> None:
    """Pack a model, or its difference from a base.

    MODEL is a file or a Hugging Face folder. Give at most one budget. With none and no policy, the
    packet is bit-exact.
    """
    if sum(budget is not None for budget in (max_bytes, ratio, bits, snr)) > 1:
        raise click.UsageError("give at most one of --max-bytes, --ratio, --bits and --snr")
    if len(dict(extras)) < len(extras):
        raise click.UsageError("give each name in --extras once")
    if isinstance(max_bytes, Ratio):
        ratio, max_bytes = max_bytes.times, None
    check_packet_output(output, keep=(model, base, Path(policy) if policy else None))
    rule = None if policy is None else read_policy(policy)

    new, old = read_model(model), read_base(base)
    check_packet_output(output, keep=files_of(model, new) + files_of(base, old))
    if old and new.arrays and not new.arrays.keys() & old.arrays.keys():
        raise shoestring.WrongBase(
            f"wrong base: {base} has no tensor name in common with {model}, "
            f"such as {next(iter(new.arrays))!r}"
        )
    options = pack_options(
        max_bytes=max_bytes,
        ratio=ratio,
        bits=bits,
        snr=snr,
        effort=effort,
        roles=_gather_roles(roles, new),
        policy=policy_to_core(rule),
        threads=threads,
    )
    with steps(1) as progress, replacing(output) as file:
        progress.start(f"packing {format_size(new.nbytes)}")

        def write(piece: bytes, done: int) -> None:
            file.write(piece)
            progress.reach(done / max(len(new.arrays), 1))

        _core.pack_checkpoint(
            write,
            write_manifest(new.storage, old.storage if old else None),
            to_core(new.tensors),
            base_to_core(old.tensors if old else None),
            options,
            to_extras(dict(extras)),
        )
        size = file.tell()

    note("not packed", new.lost)
    if old:
        _note_changes(new, old)
    warn_if_lossy(output, list(new.arrays))
    say(f"{output}: {format_size(new.nbytes)} in {size:,} bytes ({format_ratio(new.nbytes, size)})")


def _note_changes(new: Model, old: Model) -> None:
    layouts, known = (Source.of(model.arrays).layouts for model in (new, old))
    added = [repr(name) for name in layouts if name not in known]
    changed = [repr(name) for name, own in layouts.items() if known.get(name, own) != own]
    note("new since the base, and packed whole", added, most=5)
    note("of another shape or dtype than in the base, and packed whole", changed, most=5)
    note("only in the base", [repr(name) for name in known if name not in layouts], most=5)
