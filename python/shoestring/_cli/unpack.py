"""`shoestring unpack`."""

from pathlib import Path

import click
import numpy as np

import shoestring
from shoestring import _core
from shoestring._arguments import unpack_options
from shoestring._arrays import base_to_core
from shoestring._cli import models
from shoestring._cli.models.manifest import read_manifest
from shoestring._cli.models.mapping import array_at, map_file
from shoestring._cli.models.model import Array, Layout, Model, Source
from shoestring._cli.optimizers import warn_if_lossy
from shoestring._cli.options import (
    PATH,
    about,
    base_option,
    limit_option,
    model_output_option,
    threads_option,
)
from shoestring._cli.terminal import Steps, note, say, steps

# No lossless packet of real weights unpacks to more than this many times its size.
_PLAUSIBLE_RATIO = 8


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
    """Write a packet's tensors to a model file, or to a folder if one was packed."""
    data, old = map_file(packet), models.read_base(base)
    options = unpack_options(max_decoded_bytes, threads)
    if max_decoded_bytes is None:
        options.max_decoded_bytes = max(options.max_decoded_bytes, _PLAUSIBLE_RATIO * len(data))

    with steps(2) as progress:
        progress.start(f"checking {packet}")
        with about(packet):
            reader = _core.CheckpointReader(
                data, base_to_core(old.tensors if old else None), options
            )
            source = _source_of(reader, packet, progress)
            storage, missing = None, list[str]()
            if manifest := reader.manifest():
                names = list(source.layouts)
                storage, missing = read_manifest(manifest, names, old.storage if old else None)
        keep = [packet, *models.files_of(base, old)]
        shape = storage or (old.storage if old else None)
        models.check_model_output(output, may_be_folder=bool(shape and shape.is_folder), keep=keep)
        if missing and models.is_folder_output(output):
            raise shoestring.WrongBase(
                f"wrong base: it lacks the file {missing[0]!r} as it was when {packet} was made; "
                "give that folder, or write the tensors alone to a .safetensors file"
            )
        left_out = _count_left_out(old, source)
        if left_out and base and output.exists() and output.samefile(base):
            raise shoestring.Error(
                f"cannot write {output}: it is the base, and the packet lacks {left_out} of its "
                "tensors; `aggregate` writes a whole model"
            )
        progress.start(f"writing {output}")
        if storage is None:
            models.write_like(output, old, base, source)
        else:
            lost = models.write_model(output, storage, source)
            note(f"{output} cannot hold", lost + [f"the file {name!r}" for name in missing])

    warn_if_lossy(packet, list(source.layouts))
    count = len(source.layouts)
    lack = f"; the packet lacks {left_out} of the base's" if left_out else ""
    say(f"{output}: {count:,} tensor{'s' * (count != 1)}{lack}")


def _count_left_out(base: Model | None, source: Source) -> int:
    return len(base.arrays.keys() - source.layouts.keys()) if base else 0


def _source_of(reader: _core.CheckpointReader, packet: Path, progress: Steps) -> Source:
    is_list, items = reader.layouts()
    layouts = {name: Layout(np.dtype(dtype), tuple(shape)) for name, dtype, shape in items}
    unread = {name: index for index, name in enumerate(layouts)}

    def read(name: str) -> Array:
        progress.reach(1 - len(unread) / len(layouts))
        with about(packet):
            ((*_, data, _),) = reader.read(unread.pop(name)).export()
        return array_at(data, 0, layouts[name])

    return Source(layouts, read, is_list)
