"""`shoestring inspect`."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import click
from rich.table import Table

import shoestring
from shoestring._checkpoint.files.inputs import Inputs
from shoestring._checkpoint.model.contents import Contents
from shoestring._checkpoint.packet.packet_file import PacketFile
from shoestring._cli.display import console, plain_table
from shoestring._cli.options import base_option, threads_option
from shoestring._cli.quantities import format_ratio, format_shape, format_size
from shoestring._cli.stores import show_store
from shoestring._cli.terminal import printable, say, say_files
from shoestring._store.files import is_url
from shoestring._views import storage_dtype


@click.command()
@click.argument("source", metavar="PACKET|STORE")
@base_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
@click.option("--top", type=click.IntRange(1), metavar="N", help="List only the N largest tensors.")
@threads_option
def inspect(
    source: str, base: Path | None, as_json: bool, top: int | None, threads: int | None
) -> None:
    """List a packet's files, tensors and extras, or a store's versions.

    The table has the tensors with the most bytes first. A packet that has a base leaves the
    tensors' names, dtypes and shapes to it: give --base to see them.
    """
    if as_json and top is not None:
        raise click.UsageError("--json lists all tensors, so it takes no --top")
    packet = Path(source)
    if is_url(source) or packet.is_dir():
        if base is not None or top is not None:
            raise click.UsageError("a store takes no --base and no --top")
        show_store(source, as_json=as_json)
        return
    with Inputs() as inputs:
        old = None if base is None else Contents(base, inputs, is_base=True)
        opened = PacketFile(packet, old, inputs, threads=threads)
        info, companions = opened.inspect()
        inputs.verify()
    files, links = opened.list_files()
    if as_json:
        fields = dataclasses.asdict(info) | {
            "extras": {name: _for_json(value) for name, value in info.extras.items()},
            "companions": [dataclasses.asdict(entry) for entry in companions.entries],
            "files": files,
            "links": links,
        }
        click.echo(json.dumps(fields, indent=2))
        return

    entries = info.entries + companions.entries
    is_described = all(entry.shape is not None for entry in entries)
    sizes = [size for size in files.values() if size is not None]
    has_sizes = bool(files) and len(sizes) == len(files)
    summary = f"{packet}: {info.nbytes:,} bytes"
    if is_described or has_sizes:
        whole = sum(sizes if has_sizes else map(_decoded_size, entries))
        summary += f" for {format_size(whole)} ({format_ratio(whole, info.nbytes)})"
    say(summary)
    if info.base_fingerprint:
        hint = "" if is_described else " (give --base to see names, dtypes and shapes)"
        say(f"base: {info.base_fingerprint}{hint}")
    if info.result_fingerprint:
        say(f"result: {info.result_fingerprint}")
    for name, value in info.extras.items():
        say(f"extra: {name} = {value!r}")
    say_files(files, links)
    if entries:
        largest = sorted(enumerate(entries), key=lambda pair: -pair[1].nbytes)
        console().print(_table(largest[:top], any(entry.shape is not None for entry in entries)))
        if top is not None and (rest := largest[top:]):
            say(f"and {len(rest):,} more, with {sum(entry.nbytes for _, entry in rest):,} bytes")


def _for_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become text."""
    if isinstance(value, list):
        return [_for_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _decoded_size(entry: shoestring.EntryInfo) -> int:
    return math.prod(entry.shape or ()) * storage_dtype(entry.dtype or "uint8").itemsize


def _table(entries: list[tuple[int, shoestring.EntryInfo]], is_described: bool) -> Table:
    table = plain_table()
    table.add_column("tensor", overflow="fold")
    for heading in ("dtype", "shape", "role", "codec") if is_described else ("role", "codec"):
        table.add_column(heading, no_wrap=True)
    for heading in ("bytes", "ratio") if is_described else ("bytes",):
        table.add_column(heading, justify="right", no_wrap=True)

    for position, entry in entries:
        cells = [entry.role, entry.codec, f"{entry.nbytes:,}"]
        if entry.shape is not None:
            shape = format_shape(entry.shape)
            ratio = format_ratio(_decoded_size(entry), entry.nbytes)
            table.add_row(printable(entry.name or ""), entry.dtype, shape, *cells, ratio)
        else:
            table.add_row(f"#{position}", *["", ""] * is_described, *cells)
    return table
