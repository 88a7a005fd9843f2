"""Fuzzes the Python readers of checkpoints, with atheris: `files.py PARSER [libFuzzer's flags]`.

`containers` takes any bytes for a file. They must be scanned with no error, and come back from a
packet. `manifests` takes them for a manifest's JSON, which gives files or a shoestring.Error.
"""

import os
import shutil
import sys
import tempfile
import warnings
import zlib
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["shoestring", "zipfile", "pickletools"]):
    import shoestring
    from shoestring import _core, _extra_state
    from shoestring._arguments import pack_options
    from shoestring._arrays import to_core
    from shoestring._checkpoint.containers import distributed, scan_guarded, torch_files, zips
    from shoestring._checkpoint.containers.container import open_container

WORK = Path(tempfile.mkdtemp())
STORAGE_BYTES = 64


def containers(data):
    octets = np.frombuffer(data, np.uint8)
    found = open_container("in", octets).found
    distributed.read_pieces(octets)
    # A bare pickle, as if it were in an archive, spares the fuzzer the zip around it.
    padded = np.frombuffer(data + bytes(STORAGE_BYTES), np.uint8)
    members = [
        zips.Member("a/data.pkl", 0, len(data), 0, (0, 0)),
        *(zips.Member(f"a/data/{key}", len(data), len(padded), 0, (0, 0)) for key in "012"),
    ]
    scan_guarded(lambda each: torch_files.scan_archive(each, members), padded)
    with suppress(shoestring.Error):
        _extra_state.decode(octets)

    sizes = [region.nbytes for region in (found.tensors | found.inner).values()]
    if not sizes or sum(sizes) > 1 << 20 or zlib.crc32(data) % 8:
        return
    Path(WORK, "in").write_bytes(data)
    shoestring.pack_path(WORK / "in", WORK / "p", threads=1)
    shoestring.unpack_path(WORK / "p", WORK / "out", threads=1)
    assert Path(WORK, "out").read_bytes() == data
    shoestring.pack_path(WORK / "in", WORK / "p", snr=10, threads=1)
    shoestring.unpack_path(WORK / "p", WORK / "out", threads=1)


def manifests(data):
    unset = dict.fromkeys(("max_bytes", "ratio", "bits", "snr", "roles"))
    options = pack_options(effort="best", policy=_core.Policy("auto"), threads=1, **unset)
    with Path(WORK, "p").open("wb") as file:
        writer = _core.CheckpointWriter(file.fileno(), options)
        for blob in (b"abcd", b""):
            writer.add_blob([np.frombuffer(blob, np.uint8)], np.empty(0, np.uint8))
        tensors = (
            to_core({"w": np.ones((2, 3), "f4")}),
            None,
            to_core({"m": np.ones(2, "i2")}),
            None,
        )
        writer.finish(zlib.compress(data, wbits=-15), *tensors, {}, None)
    with suppress(shoestring.Error):
        shoestring.unpack_path(WORK / "p", WORK / "out", threads=1)
    assert set(os.listdir(WORK)) <= {"p", "out"}  # noqa: PTH208
    shutil.rmtree(WORK / "out", ignore_errors=True)
    Path(WORK, "out").unlink(missing_ok=True)


if __name__ == "__main__":
    warnings.simplefilter("error")
    try:
        atheris.Setup([sys.argv[0], *sys.argv[2:]], globals()[sys.argv[1]])
        atheris.Fuzz()
    finally:
        shutil.rmtree(WORK)
