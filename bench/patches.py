"""Bit-exact patches beside XOR with zstd, and whole models beside ZipNN."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import ml_dtypes
import numpy as np

import shoestring
from corpus.update import Update, size_of
from shoestring._demo.network import Weights
from tables import print_table
from timing import Prepared, Timed, speeds

_TIMED_BYTES = 256_000_000


def report(steps: Sequence[Update], repeats: int) -> None:
    """Takes float32 models around single steps. The first should change about 1% in bfloat16."""
    try:
        from rivals import lossless
    except ImportError as error:
        print(f"The peers of patches are missing: {error}\n")
        return

    def sizes() -> Iterator[list[str]]:
        for step in steps:
            for dtype in (ml_dtypes.bfloat16, np.float32):
                new, old = _cast(step.new, dtype), _cast(step.old, dtype)
                our, their = (
                    len(shoestring.pack(new, old)),
                    lossless.make_patch(new, old, 19).nbytes,
                )
                cells = [
                    f"{our:,}",
                    f"{size_of(new) / our:.1f}×",
                    f"{their:,}",
                    f"{their / our:.2f}×",
                ]
                yield [step.name, np.dtype(dtype).name, _share_changed(new, old), *cells]

    def race(name: str, jobs: list[Timed], nbytes: int) -> list[str]:
        our, their = speeds(jobs, nbytes, repeats)
        return [name, f"{our:,.0f}", f"{their:,.0f}", f"{our / their:.2f}×"]

    def patching(kind: str, new: Weights, old: Weights) -> Iterator[list[str]]:
        our = partial(shoestring.pack, new, old, threads=1)
        their = partial(lossless.make_patch, new, old, 1)
        live = _cast(old, ml_dtypes.bfloat16)

        def rewind() -> None:
            for name, array in old.items():
                live[name][...] = array

        appliers: list[Callable[[], object]] = [
            partial(shoestring.apply, our(), live, threads=1),
            partial(lossless.apply_patch, their(), live),
        ]
        what = f"{kind}, {_share_changed(new, old)} changed"
        yield race(f"make: {what}", [our, their], size_of(new))
        yield race(f"apply: {what}", [Prepared(rewind, run) for run in appliers], size_of(new))

    headings = ["Step", "Dtype", "Changed", "Bytes", "Ratio", "XOR, zstd 19", "Over ours"]
    print_table(headings, sizes())
    new, old = (_enlarged(_cast(x, ml_dtypes.bfloat16)) for x in (steps[0].new, steps[0].old))
    rows = [*patching("a real step", new, old), *patching("at random", _nudged(old), old)]
    print_table(["256 MB of bfloat16", "MB/s", "XOR, zstd 1", "Ratio"], rows)

    model = _cast(steps[0].new, ml_dtypes.bfloat16)
    data, peer = shoestring.pack(model), lossless.Zipped(model)
    packing: list[Timed] = [
        partial(shoestring.pack, model, threads=1),
        Prepared(peer.refill, peer.compress),
    ]
    unpacking: list[Timed] = [partial(shoestring.unpack, data, threads=1), peer.decompress]
    rows = [
        ["bytes", f"{len(data):,}", f"{peer.nbytes:,}", f"{len(data) / peer.nbytes:.4f}×"],
        race("pack, MB/s", packing, size_of(model)),
        race("unpack, MB/s", unpacking, size_of(model)),
    ]
    print_table(["bfloat16 with no base", "shoestring", "ZipNN", "Ratio"], rows)


def _cast(weights: Weights, dtype: type) -> Weights:
    return {name: array.astype(dtype) for name, array in weights.items()}


def _share_changed(new: Weights, old: Weights) -> str:
    changed = sum(np.count_nonzero(new[name] != old[name]) for name in new)
    return f"{changed / sum(array.size for array in new.values()):.1%}"


def _enlarged(model: Weights) -> Weights:
    """Adds rotated copies of the tensors, which no coder here can match to the originals."""
    larger: Weights = {}
    for turn in range(1 + _TIMED_BYTES // size_of(model)):
        for name, array in model.items():
            if size_of(larger) < _TIMED_BYTES:
                larger[f"{turn}.{name}"] = np.roll(array, turn)
    return larger


def _nudged(model: Weights) -> Weights:
    """Moves 1% of the values by one unit in the last place, whatever their size."""
    random = np.random.default_rng(0)
    nudged = {name: array.copy() for name, array in model.items()}
    for array in nudged.values():
        places = random.integers(array.size, size=array.size // 100)
        array.reshape(-1).view(np.int16)[places] += random.choice(
            np.array([-1, 1], np.int16), len(places)
        )
    return nudged
