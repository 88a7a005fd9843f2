"""Ways to store a flat folder exactly. The peers take it a file at a time."""

import subprocess
import sys
from pathlib import Path
from typing import Protocol

from zipnn import ZipNN

import shoestring

_WORD = 4  # ZipNN takes whole float32 values
_LARGE = 1 << 20


class Archiver(Protocol):
    """`packed` and `out` are new paths."""

    name: str

    def pack(self, folder: Path, base: Path | None, packed: Path) -> None:
        """Writes a file or a folder."""

    def unpack(self, packed: Path, base: Path | None, out: Path) -> None:
        """Writes the folder."""


class Ours:
    """The library, in this process."""

    name = "`pack_path`, `unpack_path`"

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def pack(self, folder: Path, base: Path | None, packed: Path) -> None:
        """Writes a packet."""
        shoestring.pack_path(folder, packed, base, threads=self._threads)

    def unpack(self, packed: Path, base: Path | None, out: Path) -> None:
        """Writes the folder."""
        shoestring.unpack_path(packed, out, base, threads=self._threads)


class OurCommand:
    """The command line, with the start of Python."""

    name = "`shoestring`"

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def pack(self, folder: Path, base: Path | None, packed: Path) -> None:
        """Writes a packet."""
        self._run("pack", folder, base, packed)

    def unpack(self, packed: Path, base: Path | None, out: Path) -> None:
        """Writes the folder."""
        self._run("unpack", packed, base, out)

    def _run(self, command: str, path: Path, base: Path | None, output: Path) -> None:
        flags = [
            f"--threads={self._threads}",
            f"--output={output}",
            *([f"--base={base}"] * bool(base)),
        ]
        line = [sys.executable, "-m", "shoestring", command, str(path), *flags]
        subprocess.run(line, check=True, stdout=subprocess.DEVNULL)


class Zstd:
    """The command, with `--patch-from` if there is a base, and `--long` at level 19."""

    def __init__(self, level: int, threads: int) -> None:
        long = ["--long"] * (level == 19)
        self.name = f"`{' '.join(['zstd', f'-{level}', *long])}`"
        self._flags = [f"-{level}", f"-T{threads}", *long]

    def pack(self, folder: Path, base: Path | None, packed: Path) -> None:
        """Writes a folder of frames."""
        self._run(self._flags, folder, base, packed)

    def unpack(self, packed: Path, base: Path | None, out: Path) -> None:
        """Writes the folder."""
        self._run(["-d", "--long=31"], packed, base, out)

    def _run(self, flags: list[str], folder: Path, base: Path | None, output: Path) -> None:
        output.mkdir()
        for path in folder.iterdir():
            patch = [f"--patch-from={base / path.name}"] if base else []
            line = ["zstd", "-q", *flags, *patch, str(path), "-o", str(output / path.name)]
            subprocess.run(line, check=True, stderr=subprocess.DEVNULL)


class Zipnn:
    """The library, in this process, on each large file as float32. With a base it takes deltas."""

    name = "ZipNN"

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def pack(self, folder: Path, base: Path | None, packed: Path) -> None:
        """Writes a folder, in which a large file's odd bytes lie beside it."""
        packed.mkdir()
        for path in folder.iterdir():
            size = path.stat().st_size
            words = 0 if size < _LARGE else size - size % _WORD
            with path.open("rb") as file:
                if words:
                    values = bytearray(words)
                    file.readinto(values)
                    coded = self._codec(base).compress(values, **_delta(base, path.name))
                    Path(packed, f"{path.name}.znn").write_bytes(coded)
                Path(packed, path.name).write_bytes(file.read())

    def unpack(self, packed: Path, base: Path | None, out: Path) -> None:
        """Writes the folder."""
        out.mkdir()
        for path in packed.iterdir():
            if path.suffix != ".znn":
                with Path(out, path.name).open("wb") as file:
                    if (coded := packed / f"{path.name}.znn").exists():
                        file.write(
                            self._codec(base).decompress(
                                coded.read_bytes(), **_delta(base, path.name)
                            )
                        )
                    file.write(path.read_bytes())

    def _codec(self, base: Path | None) -> ZipNN:
        delta = "byte" if base else 0
        return ZipNN(bytearray_dtype="float32", threads=self._threads, delta_compressed_type=delta)


def _delta(base: Path | None, name: str) -> dict[str, bytes]:
    if base is None:
        return {}
    with Path(base, name).open("rb") as file:
        size = Path(base, name).stat().st_size
        return {"delta_second_data": file.read(size - size % _WORD)}
