"""`shoestring inspect`."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import click
import numpy as np
from rich.table import Table

import shoestring
from shoestring._cli.models import read_base
from shoestring._cli.models.mapping import map_file
from shoestring._cli.options import PATH, about, base_option, threads_option
from shoestring._cli.terminal import console, plain_table, printable, say
from shoestring._packet import describe
from shoestring._quantities import format_ratio, format_shape, format_size


@click.command()
@click.argument("packet", type=PATH)
@base_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
@threads_option
def inspect(packet: Path, base: Path | None, as_json: bool, threads: int | None) -> None:
    """List a packet's tensors and extras.

    A packet that has a base leaves names, dtypes and shapes to it: give --base to see them.
    """
    data, old = map_file(packet), read_base(base)
    with about(packet):
        info = describe(data, old.tensors if old else None, threads)
    if as_json:
        extras = {name: _for_json(value) for name, value in info.extras.items()}
        click.echo(json.dumps(dataclasses.asdict(info) | {"extras": extras}, indent=2))
        return

    is_described = all(entry.shape is not None for entry in info.entries)
    summary = f"{packet}: {info.nbytes:,} bytes"
    if is_described:
        whole = sum(_decoded_size(entry) for entry in info.entries)
        summary += f" for {format_size(whole)} ({format_ratio(whole, info.nbytes)})"
    say(summary)
    if info.base_fingerprint:
        hint = "" if is_described else " (give --base to see names, dtypes and shapes)"
        say(f"base: {info.base_fingerprint}{hint}")
    for name, value in info.extras.items():
        say(f"extra: {name} = {value!r}")
    console().print(_table(info.entries, is_described))


def _for_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become text."""
    if isinstance(value, list):
        return [_for_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _decoded_size(entry: shoestring.EntryInfo) -> int:
    return math.prod(entry.shape or ()) * np.dtype(entry.dtype).itemsize


def _table(entries: list[shoestring.EntryInfo], is_described: bool) -> Table:
    table = plain_table()
    table.add_column("tensor", overflow="fold")
    for heading in ("dtype", "shape", "role", "codec") if is_described else ("role", "codec"):
        table.add_column(heading, no_wrap=True)
    for heading in ("bytes", "ratio") if is_described else ("bytes",):
        table.add_column(heading, justify="right", no_wrap=True)

    for position, entry in enumerate(entries):
        cells = [entry.role, entry.codec, f"{entry.nbytes:,}"]
        if is_described:
            shape = format_shape(entry.shape or ())
            ratio = format_ratio(_decoded_size(entry), entry.nbytes)
            table.add_row(printable(entry.name or ""), entry.dtype, shape, *cells, ratio)
        else:
            table.add_row(printable(entry.name or f"#{position}"), *cells)
    return table
