"""The mean of packets in files, written as a checkpoint."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from shoestring import _core
from shoestring._arguments import unpack_options
from shoestring._checkpoint.base.pairing import model_base, view_for_core
from shoestring._checkpoint.errors import errors_naming
from shoestring._checkpoint.files.inputs import Inputs
from shoestring._checkpoint.model.contents import Contents
from shoestring._checkpoint.packet.first_manifest import FirstManifest
from shoestring._checkpoint.packet.manifest import Manifest
from shoestring._checkpoint.packet.packet_file import PacketFile
from shoestring._checkpoint.unpacking import unpack_to
from shoestring._checkpoint.writing import templates
from shoestring._checkpoint.writing.sources import ArraySource


def aggregate_paths(
    packets: Sequence[tuple[Path, float]],
    output: Path,
    base: Path | None,
    *,
    divisor: Literal["all", "tensor", "element"],
    max_decoded_bytes: int | None,
    threads: int | None,
    starting: Callable[[Path], object],
) -> list[str]:
    """Takes packets with their weights, tells of each that it starts on, and returns notes.

    The mean is stored as the base is, or with no base as the first packet's files were.
    """
    options = unpack_options(max_decoded_bytes, threads)
    with Inputs() as inputs, ExitStack() as stack:
        old = None if base is None else Contents(base, inputs, is_base=True)
        first = PacketFile(packets[0][0], old, inputs, options.max_decoded_bytes, threads)
        template, tensors = old, None
        if old:
            old.require_model()
            is_list = first.model.is_list  # which also finds the files that are its base
            arrays = model_base(first.pairing, old, is_list=is_list)
            tensors = view_for_core(arrays, is_list=is_list)
        elif first.manifest:
            scratch = tempfile.TemporaryDirectory(prefix="shoestring-")
            template = _unpacked(first, Path(stack.enter_context(scratch)))
        templates.check_target(output, template, [path for path, _ in packets])

        total = _core.Aggregator(tensors, divisor, options)
        for path, weight in packets:
            starting(path)
            with errors_naming(path):
                total.add(inputs.map(path).tobytes(), weight)
            inputs.unmap(path)
        starting(output)
        mean = ArraySource(total.finish())
        template_name = "the base" if old else str(first.path)
        return templates.write_like(output, mean, template, template_name, inputs.verify)


def _unpacked(packet: PacketFile, folder: Path) -> Contents:
    match packet.manifest:
        case Manifest(files=[single], folder=None):
            name = single.path
        case FirstManifest(shards=[shard]) if not shard.file:
            name = "model.safetensors" if shard.tree is None else "model.pt"
        case _:
            name = ""
    unpack_to(packet, folder / name, lambda: None)
    return Contents(folder / name, Inputs(), is_base=True)
