"""Two consecutive checkpoints of Hugging Face's Trainer, beside zstd and ZipNN."""

import filecmp
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import shoestring
from corpus import trainer_run
from rivals.archivers import Archiver, OurCommand, Ours, Zipnn, Zstd
from tables import print_table

_RATIOS = (20, 100, 200, 300)
_RATIOS_WITH_NO_BASE = (10, 20)
_WARMED_BYTES = 4 << 30


def report(build: Path, repeats: int) -> None:
    """Prints the sizes and speeds of exact packets."""
    new, old = trainer_run.checkpoints(build / "corpus" / "trainer")
    cpus = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory(dir=build) as name:
        work = Path(name)
        for base in (None, old):
            for threads in (cpus, 1):
                archivers: list[Archiver] = [
                    Ours(threads),
                    OurCommand(threads),
                    Zstd(3, threads),
                    Zipnn(threads),
                ]
                rows = _timed(archivers, new, base, work, repeats)
                title = f"{'With a' if base else 'No'} base, {threads} thread{'s' * (threads > 1)}"
                print_table([title, "MB", "Pack, s", "Unpack, s"], rows)


def report_sizes(build: Path) -> None:
    """Prints what zstd's slowest setting gives, which takes it many minutes."""
    new, old = trainer_run.checkpoints(build / "corpus" / "trainer")
    strongest = Zstd(19, len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory(dir=build) as name:
        rows = (
            [title, f"{_size(packed) / 1e6:.1f}", f"{seconds:.0f}"]
            for title, base in (("No base", None), ("With a base", old))
            for packed in [Path(name, title)]
            for seconds in [_seconds(partial(strongest.pack, new, base, packed), packed)]
        )
        print_table([strongest.name, "MB", "Pack, s"], rows)


def report_resuming(build: Path) -> None:
    """Prints the loss 100 steps after resuming from each packet."""
    new, old = trainer_run.checkpoints(build / "corpus" / "trainer")
    exact = trainer_run.loss_after_resuming(new)

    def rows(work: Path) -> Iterator[list[str]]:
        yield ["exact", "", "", f"{exact:.4f}", ""]
        for base, ratios in ((old, _RATIOS), (None, _RATIOS_WITH_NO_BASE)):
            for ratio in ratios:
                packed = shoestring.pack_path(new, work / "p", base, ratio=ratio)
                shoestring.unpack_path(work / "p", work / "out", base)
                loss = trainer_run.loss_after_resuming(work / "out")
                _remove(work / "out")
                size = f"{packed.packet_nbytes / 1e6:.1f}"
                change = f"{loss / exact - 1:+.2%}"
                yield [f"{ratio}×", "yes" if base else "no", size, f"{loss:.4f}", change]

    with tempfile.TemporaryDirectory(dir=build) as name:
        print_table(["Ratio", "Base", "MB", "Held-out loss", "Against exact"], rows(Path(name)))


def _timed(
    archivers: list[Archiver], new: Path, base: Path | None, work: Path, repeats: int
) -> Iterator[list[str]]:
    """They take turns, so that noise falls on all alike. The first round is not counted."""
    packed, out = work / "packed", work / "out"
    sizes: dict[str, int] = {}
    times: dict[str, list[tuple[float, float]]] = {each.name: [] for each in archivers}
    for turn in range(1 + repeats):
        for each in archivers:
            packing = _seconds(partial(each.pack, new, base, packed), packed)
            unpacking = _seconds(partial(each.unpack, packed, base, out), out)
            times[each.name] += [(packing, unpacking)] * (turn > 0)
            sizes[each.name] = _size(packed)
            names = [path.name for path in new.iterdir()]
            if turn == 0 and filecmp.cmpfiles(new, out, names, shallow=False)[0] != names:
                raise RuntimeError(f"{each.name} did not give the checkpoint back")
            filecmp.clear_cache()
            _remove(packed)
            _remove(out)
    for name, pairs in times.items():
        medians = (statistics.median(column) for column in zip(*pairs, strict=True))
        yield [name, f"{sizes[name] / 1e6:.1f}", *(f"{seconds:.2f}" for seconds in medians)]


def _seconds(write: Callable[[], object], output: Path) -> float:
    """Until the output is on the disk, which shoestring waits for and its peers do not."""
    os.sync()
    # A virtual machine hands idle memory back to its host, and the first write to such a page then
    # takes longer than any of the codecs. Pages that have just been freed are at hand.
    np.ones(_WARMED_BYTES, np.uint8)
    start = time.perf_counter()
    write()
    for path in _files(output):
        with path.open("rb") as file:
            os.fsync(file.fileno())
    return time.perf_counter() - start


def _files(path: Path) -> list[Path]:
    return list(path.iterdir()) if path.is_dir() else [path]


def _size(path: Path) -> int:
    return sum(each.stat().st_size for each in _files(path))


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()
