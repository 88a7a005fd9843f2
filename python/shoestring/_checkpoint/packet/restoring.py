"""From a packet's manifest to the very files that were packed."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from shoestring._checkpoint import containers
from shoestring._checkpoint.base.references import read_reference
from shoestring._checkpoint.containers import compressed, safetensors_files
from shoestring._checkpoint.containers.scan_result import ScanResult
from shoestring._checkpoint.errors import errors_naming, malformed_error
from shoestring._checkpoint.files.inputs import NO_BYTES, ByteArray, spool
from shoestring._checkpoint.files.regions import plain_ranges
from shoestring._checkpoint.packet.manifest import File, Manifest, PlaceCoder
from shoestring._checkpoint.packet.packet_file import PacketFile
from shoestring._checkpoint.writing.assembly import FileParts, PlacedTensor
from shoestring._checkpoint.writing.sources import PacketSource
from shoestring._errors import Unsupported


class PackedFile:
    """One file of a packet, ready to be written."""

    def __init__(
        self, packet: PacketFile, record: File, blob: int, tensors: list[PlacedTensor]
    ) -> None:
        self.record = record
        self._packet, self._blob, self._tensors = packet, blob, tensors

    def write(self, file: BinaryIO, scratch: Path, count: Callable[[int], object] | None) -> None:
        """Keeps temporary files in `scratch`, and tells `count` of the bytes that are done."""
        record = self.record
        for placed in self._tensors:
            placed.source.written = count
        parts = FileParts(record.size, self._read_plain, self._tensors, record.archives)
        with errors_naming(self._packet.path):
            if record.wrapped_size is not None:
                wrapping = spool(
                    lambda out: self._read_blob(self._blob + 1, NO_BYTES, out.write), scratch
                )
                compressed.wrap(spool(parts.write, scratch), wrapping, file)
            elif record.methods:
                compressed.compress(spool(parts.write, scratch), record.methods, file)
            else:
                parts.write(file)
        if count and not self._tensors:
            count(record.size)

    def _read_plain(self, take: Callable[[bytes | ByteArray], None]) -> None:
        reference = NO_BYTES
        if self.record.uses_likely_header:
            own = self._tensors[: len(self.record.places[0])]
            reference = safetensors_files.likely_header(
                {name: region.layout for _, name, region in own}
            )
        elif self.record.reference:
            reference = read_reference(self.record.reference, self._packet.base)
        self._read_blob(self._blob, reference, take)

    def _read_blob(self, index: int, reference: ByteArray, take: Callable[[bytes], object]) -> None:
        self._packet.checkpoint.read_blob(index, reference, take, self._packet.options.threads)

    def scan(self, scratch: Path) -> ScanResult:
        """Tells what it holds, from its plain bytes alone."""
        parts = FileParts(self.record.size, self._read_plain, self._tensors)
        with errors_naming(self._packet.path):
            return containers.scan(spool(parts.write_plain, scratch))


def packed_files(
    packet: PacketFile, manifest: Manifest, wanted: Callable[[File], bool] = lambda _: True
) -> list[PackedFile]:
    """Checks those files against the packet, its base and its limit, before anything is written."""
    sizes = packet.checkpoint.blob_sizes()
    files = [file for file in manifest.files if wanted(file)]
    needs_companions = any(file.places[1] for file in files)
    sources = [packet.model, packet.companions] if needs_companions else [packet.model]
    packed, unbounded, blob = [], 0, 0
    with errors_naming(packet.path):
        for record, tensors in zip(manifest.files, _place_tensors(manifest, sources), strict=True):
            own = sizes[blob : blob + 1 + (record.wrapped_size is not None)]
            if len(own) != 1 + (record.wrapped_size is not None):
                raise malformed_error()
            if wanted(record):
                ranges = plain_ranges(record.size, (each.region for each in tensors))
                if own[0] != sum(end - start for start, end in ranges):
                    raise malformed_error()
                known = (
                    read_reference(record.reference, packet.base) if record.reference else NO_BYTES
                )
                unbounded += max(sum(own) - len(known), 0)
                packed.append(PackedFile(packet, record, blob, tensors))
            blob += len(own)
        if blob != len(sizes):
            raise malformed_error()
        if unbounded > (limit := packet.options.max_decoded_bytes):
            raise Unsupported(
                f"the files would take {unbounded} bytes beside their tensors, over the limit of "
                f"{limit}; raise max_decoded_bytes if you trust the packet"
            )
    return packed


def _place_tensors(manifest: Manifest, sources: list[PacketSource]) -> Iterator[list[PlacedTensor]]:
    parts = [
        (each, list(each.layouts), list(each.layouts.values()), PlaceCoder()) for each in sources
    ]
    for record in manifest.files:
        yield [
            PlacedTensor(source, names[index], region)
            for (source, names, layouts, place_coder), places in zip(
                parts, record.places, strict=False
            )
            for index, region in place_coder.regions(places, layouts, record.size).items()
        ]
