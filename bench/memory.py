"""Peak memory beyond inputs and outputs, each job in a process of its own. Linux only."""

import ctypes
import multiprocessing
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

import shoestring
from corpus.update import Update
from shoestring._arguments import Effort
from tables import print_table

# A job takes the update and a packet of it at 300x, and gives the size of its output.
MemoryJob = Callable[[Update, bytes], int]
_Output = TypeVar("_Output")


def report(update: Update) -> None:
    """Prints each job's peak."""
    model = update.nbytes
    jobs: list[tuple[str, MemoryJob]] = [
        ("`pack`, lossless", partial(_pack, None, "fast")),
        ("`pack`, fast at 2×", partial(_pack, 2, "fast")),
        ("`pack`, fast at 300×", partial(_pack, 300, "fast")),
        ("`pack`, best at 2×", partial(_pack, 2, "best")),
        ("`pack`, best at 100×", partial(_pack, 100, "best")),
        ("`Sender` at 2×", partial(_send, 2)),
        ("`Sender` at 300×", partial(_send, 300)),
        ("`Aggregator`, 10 senders", partial(_aggregate, 10, "all")),
        ("`Aggregator`, 10,000 senders", partial(_aggregate, 10_000, "all")),
        ("`Aggregator` by element, 10 senders", partial(_aggregate, 10, "element")),
    ]
    packet = shoestring.pack(update.new, update.old, ratio=300)

    def row(name: str, job: MemoryJob) -> list[str]:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            extra = pool.apply(_measure, (job, Update(update.name, update.new, update.old), packet))
        return [name, f"{extra / 1e6:.0f}", f"{extra / model:.2f}"]

    print_table(["Job", "Extra MB", "In models"], (row(*job) for job in jobs))


def peak_of(job: Callable[[], _Output]) -> tuple[_Output, int]:
    """Gives the job's output, and by how many bytes resident memory rose at most."""
    ctypes.CDLL(None).malloc_trim(0)  # or the job would reuse what has been freed, unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status("VmRSS")
    output = job()
    return output, _status("VmHWM") - before


def _measure(job: MemoryJob, update: Update, packet: bytes) -> int:
    output, peak = peak_of(lambda: job(update, packet))
    return peak - output


def _status(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def _pack(ratio: float | None, effort: Effort, update: Update, _packet: bytes) -> int:
    return len(shoestring.pack(update.new, update.old, ratio=ratio, effort=effort, threads=2))


def _send(ratio: float, update: Update, _packet: bytes) -> int:
    sender = shoestring.Sender(ratio=ratio, threads=2)
    return max(len(sender.pack(update.new, update.old)) for _ in range(3))


def _aggregate(
    senders: int, divisor: Literal["all", "element"], update: Update, packet: bytes
) -> int:
    total = shoestring.Aggregator(update.old, divisor=divisor, threads=2)
    for _ in range(senders):
        total.add(packet)
    return sum(array.nbytes for array in total.finish().values())
