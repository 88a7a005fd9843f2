"""`shoestring unpack`."""

import math
from pathlib import Path
from typing import Any

import click

import shoestring
from shoestring._arguments import unpack_options
from shoestring._cli.models import Model, check_model_output, read_base, write_model
from shoestring._cli.options import (
    PATH,
    about,
    base_option,
    limit_option,
    model_output_option,
    threads_option,
)
from shoestring._cli.terminal import say, steps


@click.command()
@click.argument("packet", type=PATH)
@base_option
@limit_option
@threads_option
@model_output_option
def unpack(
    packet: Path,
    base: Path | None,
    max_decoded_bytes: int | None,
    threads: int | None,
    output: Path,
) -> None:
    """Write a packet's tensors to a model file."""
    check_model_output(output, keep=(packet,))
    with steps(3) as progress:
        progress.start(f"reading {packet}")
        data, old = packet.read_bytes(), read_base(base)
        progress.start("unpacking")
        with about(packet):
            tensors = shoestring.unpack(
                data,
                old.tensors if old else None,
                framework="numpy",
                max_decoded_bytes=max_decoded_bytes,
                threads=threads,
            )
        if isinstance(tensors, dict):
            tensors = {name: _dense(array, max_decoded_bytes) for name, array in tensors.items()}
        else:
            tensors = [_dense(array, max_decoded_bytes) for array in tensors]
        left_out = len(old.tensors) - len(tensors) if old else 0
        if left_out > 0 and base and output.exists() and output.samefile(base):
            raise shoestring.Error(
                f"cannot write {output}: it is the base, and the packet lacks {left_out} of its "
                "tensors; `aggregate` writes a whole model"
            )
        progress.start(f"writing {output}")
        write_model(output, Model(tensors, old.metadata if old else {}))
    note = f"; the packet lacks {left_out} of the base's" if left_out > 0 else ""
    say(f"{output}: {len(tensors):,} tensor{'s' * (len(tensors) != 1)}{note}")


def _dense(array: Any, limit: int | None) -> Any:
    if not isinstance(array, shoestring.Sparse):
        return array
    if math.prod(array.shape) * array.values.itemsize > unpack_options(limit, 1).max_decoded_bytes:
        raise shoestring.Error(
            f"a sparse tensor of shape {array.shape} is too large to write densely; "
            "raise --max-decoded-bytes, or unpack it in Python"
        )
    return array.to_dense()
