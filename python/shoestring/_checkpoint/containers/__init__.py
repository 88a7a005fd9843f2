"""Finding the tensors in files of other projects' formats.

Nothing is executed or imported, and a parser never has the last word on a file: whatever it passes
over or misreads still travels, byte for byte.
"""

import zipfile
from collections.abc import Callable

from shoestring._checkpoint.containers import numpy_files, safetensors_files, torch_files, zips
from shoestring._checkpoint.containers.scan_result import Malformed, ScanResult
from shoestring._checkpoint.files.inputs import ByteArray

# What the standard library's parsers raise for bytes that make no sense, beside our own.
_DAMAGE = (Malformed, zipfile.BadZipFile, NotImplementedError, ValueError, RecursionError)


def scan(data: ByteArray) -> ScanResult:
    """Finds a file's tensors, telling its format by content. It skips compressed zip members."""
    return scan_guarded(_scan, data)


def scan_guarded(parse: Callable[[ByteArray], ScanResult], data: ByteArray) -> ScanResult:
    """Runs the parser, and reports a damaged file as one of an unknown kind."""
    try:
        return parse(data)
    except _DAMAGE as error:
        return ScanResult(problem=str(error).partition("\n")[0][:200] or "it is nested too deeply")


def _scan(data: ByteArray) -> ScanResult:
    start = data[:32].tobytes()
    if start.startswith(zips.MAGIC):
        members = zips.read_members(data)
        is_torch = torch_files.is_archive(members)
        found = (torch_files.scan_archive if is_torch else numpy_files.scan_archive)(data, members)
        found.archives = [(0, len(data))]
        return found
    if start.startswith(numpy_files.MAGIC):
        return numpy_files.scan_array(data)
    if torch_files.is_legacy(start):
        return torch_files.scan_legacy(data)
    return safetensors_files.scan(data) if start[8:9] == b"{" else ScanResult()
