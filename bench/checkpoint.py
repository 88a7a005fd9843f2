"""The command line's memory on large checkpoints. Linux only, with 45 GB of free disk."""

import filecmp
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
import torch

from corpus import trainer_run
from tables import print_table

_TIMES = 10
_FLAGS = ("--base old", "", "--base old --ratio 20", "--ratio 20")


def report(folder: Path) -> None:
    """Prints each command's time and its peak of memory that is not file cache."""
    pair = trainer_run.checkpoints(folder / "corpus" / "trainer")
    for times in (1, _TIMES):
        with tempfile.TemporaryDirectory(dir=folder) as name:
            work = Path(name)
            for checkpoint, age in zip(pair, ("new", "old"), strict=True):
                _enlarge(checkpoint, work / age, times)
            size = sum(path.stat().st_size for path in (work / "new").iterdir())
            print_table([f"{size / 1e9:.1f} GB", "Packet MB", "Seconds", "Peak MB"], _rows(work))


def _enlarge(checkpoint: Path, folder: Path, times: int) -> None:
    """Gives each tensor that many copies. They are scaled, or they would travel as one."""
    shutil.copytree(checkpoint, folder)
    weights = safetensors.torch.load_file(checkpoint / "model.safetensors")
    scales = {f"copy{i}.": 1 + i / 61 for i in range(times)}
    copies = {
        copy + name: x * scale for copy, scale in scales.items() for name, x in weights.items()
    }
    safetensors.torch.save_file(copies, folder / "model.safetensors")
    del copies
    optimizer = torch.load(checkpoint / "optimizer.pt")
    states = [
        {kind: x * scale for kind, x in state.items()}
        for scale in scales.values()
        for state in optimizer["state"].values()
    ]
    torch.save(optimizer | {"state": dict(enumerate(states))}, folder / "optimizer.pt")


def _rows(work: Path) -> Iterator[list[str]]:
    for flags in _FLAGS:
        for command in (
            f"pack new {flags} -o p",
            f"unpack p {flags.partition('--ratio')[0]} -o out",
        ):
            seconds, peak = _run(command, work)
            size = (work / "p").stat().st_size
            name = f"`{' '.join(command.split()[:-2])}`"
            yield [name, f"{size / 1e6:,.0f}", f"{seconds:.1f}", f"{peak / 1e6:.0f}"]
        files = [path.name for path in (work / "new").iterdir()]
        same = filecmp.cmpfiles(work / "new", work / "out", files, shallow=False)[0]
        if "--ratio" not in flags and same != files:
            raise RuntimeError("the checkpoint did not come back as it was")
        filecmp.clear_cache()
        shutil.rmtree(work / "out")
        (work / "p").unlink()


def _run(command: str, work: Path) -> tuple[float, int]:
    start, peak = time.perf_counter(), 0
    arguments = [sys.executable, "-m", "shoestring", *command.split()]
    with subprocess.Popen(arguments, cwd=work, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            kibibytes = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)
            peak = max(peak, 1024 * sum(map(int, kibibytes)))
            time.sleep(0.002)
    if process.returncode:
        raise RuntimeError(f"shoestring {command} failed")
    return time.perf_counter() - start, peak
