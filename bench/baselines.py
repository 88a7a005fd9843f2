"""What speed is measured against, and what stands in for a peer that is missing."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from corpus.update import size_of
from shoestring._demo.network import Floats, Weights


class Job(NamedTuple):
    """Something to time, or else its speed in MB/s, and what to call it."""

    name: str
    run: Callable[[], object] | float


def deepcabac(update: Weights, ratio: float) -> tuple[Job, Job]:
    """Encodes and decodes with NNCodec's defaults, at the finest step within the ratio."""
    try:
        from rivals.deepcabac import nearest
    except ImportError:
        name = "DeepCABAC on an AMD EPYC core, as stated (nncodec is missing)"
        return Job(name, 15), Job(name, 64)
    encode = nearest(update, int(size_of(update) / ratio))
    return Job("DeepCABAC", encode), Job("DeepCABAC", encode().decode)


def uniform_8bit(update: Weights) -> tuple[Job, Job]:
    """Encodes and decodes with hivemind's UNIFORM_8BIT, or with the same steps in NumPy."""
    try:
        from rivals import hivemind_codecs
    except ImportError:
        return _numpy_8bit(update)
    encode = partial(hivemind_codecs.encode, update, "UNIFORM_8BIT")
    name = "hivemind UNIFORM_8BIT"
    return Job(name, encode), Job(name, encode().decode)


def top_k(update: Weights) -> Job:
    """Finds each tensor's largest 1% and codes nothing. Magnitudes are taken beforehand."""
    magnitudes = [np.abs(array).ravel() for array in update.values()]
    try:
        import torch
    except ImportError:
        return Job(
            "numpy.argpartition of 1% (torch is missing)",
            lambda: [np.argpartition(x, -(len(x) // 100)) for x in magnitudes],
        )
    tensors = [torch.from_numpy(array) for array in magnitudes]
    return Job(
        "torch.topk of 1%", lambda: [torch.topk(x, len(x) // 100, sorted=False) for x in tensors]
    )


def fresh_copy(update: Weights) -> Job:
    """Copies all values into one new buffer."""
    flat = np.concatenate([array.ravel() for array in update.values()])
    return Job("a copy into a fresh buffer", flat.copy)


def dense_sum(update: Weights) -> Job:
    """Adds a dense update to a running sum."""
    totals = {name: array.copy() for name, array in update.items()}

    def add() -> None:
        for name, dense in update.items():
            totals[name] += 3.0 * dense

    return Job("NumPy's `total += w * dense`", add)


def _numpy_8bit(update: Weights) -> tuple[Job, Job]:
    def quantize(array: Floats) -> tuple[npt.NDArray[np.uint8], Floats]:
        steps = (array - array.mean()) * (256 / 6 / (array.std() or 1))
        codes = (steps.round() + 128).clip(0, 255).astype(np.uint8).ravel()
        sums = np.bincount(codes, array.ravel(), 256)
        return codes, (sums / np.bincount(codes, minlength=256).clip(1)).astype(np.float32)

    coded = [quantize(array) for array in update.values()]
    name = "8-bit buckets in NumPy (hivemind is missing)"
    return (
        Job(name, lambda: [quantize(array) for array in update.values()]),
        Job(name, lambda: [codebook[codes] for codes, codebook in coded]),
    )
