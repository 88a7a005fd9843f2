"""From a packet to one file: the very file that was packed, or its model in another format."""

from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from shoestring._checkpoint.containers.scan_result import ScanResult
from shoestring._checkpoint.model.weights import INDEX_SUFFIX
from shoestring._checkpoint.packet.manifest import Manifest
from shoestring._checkpoint.packet.packet_file import PacketFile
from shoestring._checkpoint.packet.restoring import packed_files
from shoestring._checkpoint.report import Progress, byte_counter
from shoestring._checkpoint.writing import formats
from shoestring._checkpoint.writing.sources import JoinedSource
from shoestring._errors import Error
from shoestring._output import replacing


def write_one_file(
    packet: PacketFile,
    manifest: Manifest,
    output: Path,
    verify: Callable[[], None],
    progress: Progress | None,
) -> list[str]:
    """Writes the output, converted if it names another format. Returns what it could not hold."""
    kind, scratch = formats.kind_named_by(output), output.resolve().parent
    is_single_file = manifest.folder is None
    own = {file.path: file for file in manifest.files if is_single_file or file.places[0]}
    others = [file.path for file in manifest.files if file.path not in own] + [*manifest.links]
    lost = [f"the file {name!r}" for name in others if not name.endswith(INDEX_SUFFIX)]
    suffixes = {Path(path).suffix.lower() for path in (*own, output.name)}
    is_same = is_single_file and (kind is None or len(suffixes) == 1)
    if not is_same and not packet.model.layouts:
        raise Error(
            f"cannot write {output}: the packet holds no model to convert; give another name"
        )

    files = packed_files(packet, manifest, lambda file: file.path in own)
    found = {} if is_same else {file.record.path: file.scan(scratch) for file in files}
    # One file of that format may hold the whole model. A sharded checkpoint's only looks like one.
    holds_it = len(found) == 1 and all(
        each.kind == kind and set(each.tensors) == set(packet.model.layouts)
        for each in found.values()
    )
    with replacing(output, files[0].record.mode if is_single_file else 0o666) as out:
        if is_same or holds_it:
            files[0].write(out, scratch, byte_counter(progress, files[0].record.size))
        else:
            packet.model.written = byte_counter(progress, packet.model.nbytes)
            lost += _convert(JoinedSource(packet.model), found, out, output)
        verify()
    return lost


def _convert(
    model: JoinedSource, found: dict[str, ScanResult], out: BinaryIO, output: Path
) -> list[str]:
    """Where the files' metadata disagree, the first counts."""
    metadata = dict(item for each in reversed(found.values()) for item in each.metadata.items())
    lost = formats.write_tensors(out, output, model, list(model.layouts), metadata)
    for path, each in found.items():
        where = f" of {path}" if len(found) > 1 else ""
        differing = (key for key, value in each.metadata.items() if value != metadata[key])
        lost += [f"the metadata {key!r}{where}" for key in differing]
        lost += [item + where for item in each.others]
    return lost
