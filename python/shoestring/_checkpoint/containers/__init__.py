"""Finding the tensors in files of other projects' formats.

Nothing is executed or imported, and a parser never has the last word on a file: whatever it passes
over or misreads still travels, byte for byte.
"""

import zipfile
from collections.abc import Callable

from shoestring._checkpoint.containers import numpy_files, safetensors_files, torch_files, zips
from shoestring._checkpoint.containers.found import Found, Malformed
from shoestring._checkpoint.inputs import Octets

# What the standard library's parsers raise for bytes that make no sense, beside our own.
_DAMAGE = (Malformed, zipfile.BadZipFile, NotImplementedError, ValueError, RecursionError)


def scan(data: Octets) -> Found:
    """Goes by the content, and not by the name. A zip's compressed members are passed over."""
    return guarded(_scan, data)


def guarded(parse: Callable[[Octets], Found], data: Octets) -> Found:
    """Takes a damaged file for one of an unknown kind."""
    try:
        return parse(data)
    except _DAMAGE as error:
        return Found(problem=str(error).partition("\n")[0][:200] or "it is nested too deeply")


def _scan(data: Octets) -> Found:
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
    return safetensors_files.scan(data) if start[8:9] == b"{" else Found()
