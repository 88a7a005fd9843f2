"""From a packet's manifest to the very files that were packed."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from shoestring._checkpoint import compressed, containers
from shoestring._checkpoint.assembly import Blueprint, Placed
from shoestring._checkpoint.containers import safetensors_files
from shoestring._checkpoint.containers.found import Found
from shoestring._checkpoint.inputs import NOTHING, Octets, about, spool
from shoestring._checkpoint.manifest import File, Manifest, Placer, malformed
from shoestring._checkpoint.packets import PacketFile
from shoestring._checkpoint.references import read_reference
from shoestring._checkpoint.regions import plain_ranges
from shoestring._checkpoint.sources import PacketSource
from shoestring._errors import Unsupported


class PackedFile:
    """One file of a packet, ready to be written."""

    def __init__(self, packet: PacketFile, record: File, blob: int, tensors: list[Placed]) -> None:
        self.record = record
        self._packet, self._blob, self._tensors = packet, blob, tensors

    def write(self, file: BinaryIO, scratch: Path, count: Callable[[int], object] | None) -> None:
        """Keeps temporary files in `scratch`, and tells `count` of the bytes that are done."""
        record = self.record
        for placed in self._tensors:
            placed.source.written = count
        blueprint = Blueprint(record.size, self._read_plain, self._tensors, record.archives)
        with about(self._packet.path):
            if record.wrapped_size is not None:
                wrapping = spool(
                    lambda out: self._read_blob(self._blob + 1, NOTHING, out.write), scratch
                )
                compressed.wrap(spool(blueprint.write, scratch), wrapping, file)
            elif record.methods:
                compressed.compress(spool(blueprint.write, scratch), record.methods, file)
            else:
                blueprint.write(file)
        if count and not self._tensors:
            count(record.size)

    def _read_plain(self, take: Callable[[bytes | Octets], None]) -> None:
        reference = NOTHING
        if self.record.is_primed:
            own = self._tensors[: len(self.record.places[0])]
            reference = safetensors_files.primer({name: region.layout for _, name, region in own})
        elif self.record.reference:
            reference = read_reference(self.record.reference, self._packet.base)
        self._read_blob(self._blob, reference, take)

    def _read_blob(self, index: int, reference: Octets, take: Callable[[bytes], object]) -> None:
        self._packet.checkpoint.read_blob(index, reference, take, self._packet.options.threads)

    def scan(self, scratch: Path) -> Found:
        """Tells what it holds, from its plain bytes alone."""
        blueprint = Blueprint(self.record.size, self._read_plain, self._tensors)
        with about(self._packet.path):
            return containers.scan(spool(blueprint.write_plain, scratch))


def packed_files(
    packet: PacketFile, manifest: Manifest, wanted: Callable[[File], bool] = lambda _: True
) -> list[PackedFile]:
    """Checks those files against the packet, its base and its limit, before anything is written."""
    sizes = packet.checkpoint.blob_sizes()
    files = [file for file in manifest.files if wanted(file)]
    needs_companions = any(file.places[1] for file in files)
    sources = [packet.model, packet.companions] if needs_companions else [packet.model]
    packed, unbounded, blob = [], 0, 0
    with about(packet.path):
        for record, tensors in zip(manifest.files, _place_tensors(manifest, sources), strict=True):
            own = sizes[blob : blob + 1 + (record.wrapped_size is not None)]
            if len(own) != 1 + (record.wrapped_size is not None):
                raise malformed()
            if wanted(record):
                ranges = plain_ranges(record.size, (each.region for each in tensors))
                if own[0] != sum(end - start for start, end in ranges):
                    raise malformed()
                known = (
                    read_reference(record.reference, packet.base) if record.reference else NOTHING
                )
                unbounded += max(sum(own) - len(known), 0)
                packed.append(PackedFile(packet, record, blob, tensors))
            blob += len(own)
        if blob != len(sizes):
            raise malformed()
        if unbounded > (limit := packet.options.max_decoded_bytes):
            raise Unsupported(
                f"the files would take {unbounded} bytes beside their tensors, over the limit of "
                f"{limit}; raise max_decoded_bytes if you trust the packet"
            )
    return packed


def _place_tensors(manifest: Manifest, sources: list[PacketSource]) -> Iterator[list[Placed]]:
    parts = [(each, list(each.layouts), list(each.layouts.values()), Placer()) for each in sources]
    for record in manifest.files:
        yield [
            Placed(source, names[index], region)
            for (source, names, layouts, placer), places in zip(parts, record.places, strict=False)
            for index, region in placer.regions(places, layouts, record.size).items()
        ]
