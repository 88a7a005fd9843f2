"""From a packet to a file or a folder."""

import os
from collections.abc import Callable
from pathlib import Path

from shoestring._arguments import to_path
from shoestring._checkpoint.files.inputs import Inputs
from shoestring._checkpoint.files.listing import list_folder
from shoestring._checkpoint.model.contents import Contents
from shoestring._checkpoint.packet.converting import write_one_file
from shoestring._checkpoint.packet.first_manifest import FirstManifest
from shoestring._checkpoint.packet.manifest import Manifest
from shoestring._checkpoint.packet.packet_file import PacketFile
from shoestring._checkpoint.packet.restoring import packed_files
from shoestring._checkpoint.report import (
    PathReport,
    Progress,
    byte_counter,
    check_progress,
    list_in_note,
)
from shoestring._checkpoint.writing import formats, templates
from shoestring._output import check_folder_output, check_output, creating_folder, replacing


def unpack_path(
    packet: str | os.PathLike[str],
    output: str | os.PathLike[str],
    base: str | os.PathLike[str] | None = None,
    *,
    max_decoded_bytes: int | str | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> PathReport:
    """Writes the file or folder that a packet holds, whole or not at all. It prints nothing.

    Args:
        packet: A file from `pack_path`, or a file that holds any other packet. It need not be
            trusted: nothing is written outside `output`.
        output: Where to write. A folder must be new or empty, and a final slash asks for a folder.
            If the extension names another format than was packed (.safetensors, .npz, .pt, .pth,
            .bin or .ckpt), the model's tensors are converted to that format.
        base: The checkpoint that the packet was made against, if it had one.
        max_decoded_bytes: The most that the packet may unpack to, beyond what the base has. The
            default is 8 GiB, or a thousand times the packet's size if that is more.
        threads: As for `pack`.
        progress: As for `pack_path`.

    Returns:
        The files that were written, the packet's size, and any notes.

    Raises:
        CorruptPacket: The bytes are cut short or damaged, or are not a packet.
        WrongBase: The base is missing, or is not the one that the packet was made against.
        Unsupported: The packet is over the limit, or is from a newer shoestring.
        Error: An input changed during the call, or the output cannot be written.
        OSError: An input cannot be read.

    Examples:
        >>> import numpy as np, shoestring
        >>> np.savez("model.npz", w=np.arange(3.0))
        >>> _ = shoestring.pack_path("model.npz", "model.shoe")
        >>> list(shoestring.unpack_path("model.shoe", "model.safetensors").files)
        ['model.safetensors']
    """
    target = to_path("output", output)
    check_progress(progress)
    with Inputs() as inputs:
        old = None if base is None else Contents(to_path("base", base), inputs, is_base=True)
        opened = PacketFile(to_path("packet", packet), old, inputs, max_decoded_bytes, threads)
        is_folder = os.fspath(output).endswith("/")
        notes = unpack_to(opened, target, inputs.verify, progress, is_folder=is_folder)
    if progress:
        progress(1)
    if not target.is_dir():
        return PathReport({target.name: target.stat().st_size}, {}, opened.nbytes, notes)
    listing = list_folder(target, is_strict=False, follows=False)
    sizes = {name: listing.size_of(name) for name in listing.files}
    return PathReport(sizes, listing.links, opened.nbytes, notes)


def unpack_to(
    packet: PacketFile,
    output: Path,
    verify: Callable[[], None],
    progress: Progress | None = None,
    *,
    is_folder: bool = False,
) -> list[str]:
    """Calls `verify` before the output counts, and returns notes. It may be told to be a folder."""
    manifest = packet.manifest
    if manifest is None:
        templates.check_target(output, packet.base, [packet.path])
        return _write_without_manifest(packet, output, verify, progress)

    is_named = formats.kind_named_by(output) is not None
    if isinstance(manifest, Manifest):
        is_folder |= manifest.folder is not None and (
            not is_named or manifest.folder == output.suffix
        )
    else:
        is_folder |= manifest.is_folder and not is_named
    if is_folder := is_folder or output.is_dir():
        check_folder_output(output)
    else:
        check_output(output, keep=[packet.path])
        templates.check_outside(output, packet.base)

    if isinstance(manifest, FirstManifest):
        lost = _write_from_first_manifest(packet, manifest, output, verify, is_folder=is_folder)
    elif is_folder:
        lost = _write_folder(packet, manifest, output, verify, progress)
    else:
        lost = write_one_file(packet, manifest, output, verify, progress)
        name = Path(manifest.files[0].path)
        if not is_named and output.suffix not in ("", name.suffix):
            return [f"{output} is a copy of {name}, and is not converted to its own extension"]
    return list_in_note(f"{output} cannot hold", lost, most=20)


def _write_without_manifest(
    packet: PacketFile, output: Path, verify: Callable[[], None], progress: Progress | None
) -> list[str]:
    """A packet from Python says nothing of files, and is stored as its base is."""
    source, base = packet.model, packet.base
    source.written = byte_counter(progress, source.nbytes)
    notes = templates.write_like(output, source, base, "the base", verify)
    if base and (left_out := len(base.model_tensors()) - len(source.layouts)) > 0:
        notes.append(f"the packet lacks {left_out:,} of the base's tensors")
    return notes


def _write_from_first_manifest(
    packet: PacketFile,
    manifest: FirstManifest,
    output: Path,
    verify: Callable[[], None],
    *,
    is_folder: bool,
) -> list[str]:
    source = packet.model
    if is_folder:
        with creating_folder(output) as folder:
            lost = manifest.write_folder(folder.create, output, source, packet.base)
            verify()
    else:
        with replacing(output) as file:
            lost = manifest.write_file(file, output, source)
            verify()
    return lost


def _write_folder(
    packet: PacketFile,
    manifest: Manifest,
    output: Path,
    verify: Callable[[], None],
    progress: Progress | None,
) -> list[str]:
    files = packed_files(packet, manifest)
    count = byte_counter(progress, sum(file.record.size for file in files))
    with creating_folder(output) as folder:
        folder.folders, folder.links = manifest.folders, manifest.links
        for file in files:
            file.write(folder.create(file.record.path, file.record.mode), folder.scratch, count)
        verify()
    return []
