"""From a packet to a file or a folder."""

import os
from collections.abc import Callable
from pathlib import Path

from shoestring._arguments import to_path
from shoestring._checkpoint import formats, templates
from shoestring._checkpoint.containers.found import Found, Kind
from shoestring._checkpoint.contents import Contents
from shoestring._checkpoint.first_manifest import FirstManifest
from shoestring._checkpoint.inputs import Inputs
from shoestring._checkpoint.listing import list_folder
from shoestring._checkpoint.manifest import Manifest
from shoestring._checkpoint.packets import PacketFile
from shoestring._checkpoint.report import PathReport, Progress, check_progress, listed
from shoestring._checkpoint.restoring import packed_files
from shoestring._checkpoint.shards import JoinedSource
from shoestring._checkpoint.weights import INDEX_SUFFIX
from shoestring._errors import Error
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
    """Writes the file or folder that a packet holds, whole or not at all.

    Args:
        packet: A file from `pack_path`, or one that holds the bytes of any other packet. It need
            not be trusted: nothing is written outside `output`.
        output: A folder must be new or empty, and a final slash asks for one. If the
            extension names another format than was packed (.safetensors, .npz, or .pt and its
            like), the model's tensors are converted.
        base: The checkpoint that the packet was made against, if it had one.
        max_decoded_bytes: The most that the packet may unpack to beyond what the base has. By
            default 8 GiB, or a thousand times the packet if that is more.
        threads: As for `shoestring.pack`. The result does not depend on it.
        progress: Is told the share of the work that is done, from 0 to 1, on any thread.

    Raises:
        CorruptPacket: The bytes are cut, damaged or foreign.
        WrongBase: The base is missing, or is not the packet's own.
        Unsupported: The packet is over the limit, or from a newer shoestring.
        Error: An input changed meanwhile, or the output cannot be written.
        OSError: An input cannot be read.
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
        return _write_bare(packet, output, verify, progress)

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
        lost = _write_first_kind(packet, manifest, output, verify, is_folder=is_folder)
    elif is_folder:
        lost = _write_folder(packet, manifest, output, verify, progress)
    else:
        lost = _write_file(packet, manifest, output, verify, progress)
        name = Path(manifest.files[0].path)
        if not is_named and output.suffix not in ("", name.suffix):
            return [f"{output} is a copy of {name}, and is not converted to its own extension"]
    return listed(f"{output} cannot hold", lost, most=20)


def _write_bare(
    packet: PacketFile, output: Path, verify: Callable[[], None], progress: Progress | None
) -> list[str]:
    """A packet from Python says nothing of files, and is stored as its base is."""
    source, base = packet.model, packet.base
    source.written = _counter(progress, source.nbytes)
    notes = templates.write_like(output, source, base, "the base", verify)
    if base and (left_out := len(base.model_tensors()) - len(source.layouts)) > 0:
        notes.append(f"the packet lacks {left_out:,} of the base's tensors")
    return notes


def _write_first_kind(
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
    count = _counter(progress, sum(file.record.size for file in files))
    with creating_folder(output) as folder:
        folder.folders, folder.links = manifest.folders, manifest.links
        for file in files:
            file.write(folder.create(file.record.path, file.record.mode), folder.scratch, count)
        verify()
    return []


def _write_file(
    packet: PacketFile,
    manifest: Manifest,
    output: Path,
    verify: Callable[[], None],
    progress: Progress | None,
) -> list[str]:
    """Writes the very file if the output names its format or none, and else converts the model."""
    kind, scratch = formats.kind_named_by(output), output.resolve().parent
    is_lone = manifest.folder is None
    own = [file for file in manifest.files if is_lone or file.places[0]]
    paths = {file.path for file in own}
    others = [file.path for file in manifest.files if file.path not in paths] + [*manifest.links]
    lost = [f"the file {name!r}" for name in others if not name.endswith(INDEX_SUFFIX)]
    is_same = is_lone and (
        kind is None or Path(own[0].path).suffix.lower() == output.suffix.lower()
    )
    if not is_same and not packet.model.layouts:
        raise Error(
            f"cannot write {output}: the packet holds no model to convert; give another name"
        )

    files = packed_files(packet, manifest, lambda file: file.path in paths)
    found = [] if is_same else [file.scan(scratch) for file in files]
    with replacing(output, own[0].mode if is_lone else 0o666) as out:
        if is_same or _is_whole_model(found, kind, packet):
            files[0].write(out, scratch, _counter(progress, own[0].size))
        else:
            source = packet.model
            source.written = _counter(progress, source.nbytes)
            metadata = dict(item for each in found[::-1] for item in each.metadata.items())
            whole = JoinedSource(source)
            lost += formats.write_tensors(out, output, whole, list(whole.layouts), metadata)
            for record, each in zip(own, found, strict=True):
                where = f" of {record.path}" if len(own) > 1 else ""
                differing = (key for key, value in each.metadata.items() if value != metadata[key])
                lost += [f"the metadata {key!r}{where}" for key in differing]
                lost += [item + where for item in each.others]
        verify()
    return lost


def _is_whole_model(found: list[Found], kind: Kind | None, packet: PacketFile) -> bool:
    """Says whether one file of this kind holds it. A sharded checkpoint's may look like torch's."""
    return [(each.kind, each.tensors.keys()) for each in found] == [
        (kind, packet.model.layouts.keys())
    ]


def _counter(progress: Progress | None, total: int) -> Callable[[int], object] | None:
    """Gives a function that takes the bytes that are done since its last call."""
    done = 0

    def count(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        if progress:
            progress(min(done / max(total, 1), 1))

    return count if progress else None
