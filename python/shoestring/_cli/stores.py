"""What `inspect` shows of a store."""

import json
from typing import Any

import click

from shoestring._cli.display import console, plain_table
from shoestring._cli.quantities import format_size
from shoestring._cli.terminal import say
from shoestring._errors import Error
from shoestring._store.files import open_files
from shoestring._store.layout import Hop, choose_route, list_hops, read_newest


def show_store(location: str, *, as_json: bool) -> None:
    """Reads the newest record and the names of the packets, and none of those."""
    store = open_files(location, None)
    newest = read_newest(store)
    if newest is None:
        raise Error(f"{store} is neither a packet nor a store with a version in it")
    hops = [hop for hop in list_hops(store) if hop.version <= newest.version]
    route = choose_route(hops, None, newest.fingerprint)
    joining = None if route is None else sum(hop.nbytes for hop in route)
    nbytes, versions = sum(hop.nbytes for hop in hops), _versions(hops)
    if as_json:
        fields = {"version": newest.version, "step": newest.step}
        totals = {"nbytes": nbytes, "bytes_to_join": joining, "versions": versions}
        fingerprint = {"fingerprint": f"{newest.fingerprint:016x}"}
        click.echo(json.dumps(fields | fingerprint | totals, indent=2))
        return

    say(f"{store}: step {newest.step}, as version {newest.version}, in {format_size(nbytes)}")
    say(f"fingerprint: {newest.fingerprint:016x}")
    say(f"a new worker fetches {format_size(joining)}" if joining else "a file is missing")
    table = plain_table()
    for heading in ("version", "fingerprint", "patch", "merged patches", "full copy"):
        table.add_column(heading, justify="right", no_wrap=True)
    for row in versions:
        patch, *merged = [*map(format_size, row["patches"])] or [""]
        full_copy = format_size(row["full_copy"]) if row["full_copy"] else ""
        table.add_row(str(row["version"]), row["fingerprint"], patch, ", ".join(merged), full_copy)
    console().print(table)


def _versions(hops: list[Hop]) -> list[dict[str, Any]]:
    """Gives the sizes of the packets that lead to each, with the smallest patch first."""
    rows: dict[tuple[int, int], dict[str, Any]] = {}
    for hop in sorted(hops, key=lambda hop: (hop.version, hop.nbytes)):
        start: dict[str, Any] = {"version": hop.version, "fingerprint": f"{hop.result:016x}"}
        row = rows.setdefault((hop.version, hop.result), start | {"patches": [], "full_copy": None})
        if hop.base is None:
            row["full_copy"] = hop.nbytes
        else:
            row["patches"].append(hop.nbytes)
    return [*rows.values()]
