"""The command line on a sharded checkpoint of 4 GB. Linux only, with 16 GB of free disk."""

import filecmp
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tables import print_table

_SHARDS, _TENSORS, _SHAPE = 8, 15, (4096, 4096)
_LIMIT = 3 * 2 * _SHAPE[0] * _SHAPE[1] + 256e6


def report(folder: Path) -> None:
    """Prints each command's time and its peak of memory that is not file cache."""
    with tempfile.TemporaryDirectory(dir=folder) as name:
        work = Path(name)
        _write_pair(work)
        print_table(["4 GB", "Packet MB", "Seconds", "Peak MB", "Limit in MB"], _rows(work))


def _write_pair(work: Path) -> None:
    """Gaussian weights in bfloat16, before and after a step that changes most of them."""
    random = np.random.default_rng(0)
    values = 0.02 * random.standard_normal(_SHAPE[0] * _SHAPE[1], np.float32)
    stepped = values + 3e-4 * random.standard_normal(len(values), np.float32)
    for age, flat in (("old", values), ("new", stepped)):
        (work / age).mkdir()
        narrow = flat.astype(ml_dtypes.bfloat16)
        for shard in range(_SHARDS):
            numbers = range(shard * _TENSORS, (shard + 1) * _TENSORS)
            tensors = {f"layer.{i}": np.roll(narrow, i).reshape(_SHAPE) for i in numbers}
            save_file(tensors, work / age / f"model-{shard}.safetensors")


def _rows(work: Path) -> Iterator[list[str]]:
    for flags in ("--base old", "", "--base old --ratio 100"):
        for command in (f"pack new {flags} -o p", f"unpack p {flags[:10]} -o out"):
            seconds, peak = _run(command, work)
            size = (work / "p").stat().st_size
            name = f"`{' '.join(command.split()[:-2])}`"
            yield [
                name,
                f"{size / 1e6:,.0f}",
                f"{seconds:.0f}",
                f"{peak / 1e6:.0f}",
                f"{_LIMIT / 1e6:.0f}",
            ]
        files = [path.name for path in (work / "new").iterdir()]
        same = filecmp.cmpfiles(work / "new", work / "out", files, shallow=False)[0]
        if "--ratio" not in flags and same != files:
            raise RuntimeError("the checkpoint did not come back as it was")
        shutil.rmtree(work / "out")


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
