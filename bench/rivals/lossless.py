"""The usual ways to send weights exactly."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import xxhash
import zstandard

from shoestring._demo.network import Floats, Weights


class Patch(NamedTuple):
    """Each tensor's XOR with its base through zstd, and XXH3 hashes of the base and the result."""

    frames: dict[str, bytes]
    before: int
    after: int

    @property
    def nbytes(self) -> int:
        """That of the frames alone."""
        return sum(map(len, self.frames.values()))


def make_patch(new: Weights, old: Weights, level: int) -> Patch:
    """Works on one thread."""
    compress = zstandard.ZstdCompressor(level).compress
    frames = {name: compress((_bytes(new[name]) ^ _bytes(old[name])).data) for name in new}
    return Patch(frames, _hash(old), _hash(new))


def apply_patch(patch: Patch, weights: Weights) -> None:
    """Works in place. Unlike `shoestring.apply`, it writes a bad result before finding it."""
    if _hash(weights) != patch.before:
        raise ValueError("wrong base")
    decompress = zstandard.ZstdDecompressor().decompress
    for name, frame in patch.frames.items():
        target = _bytes(weights[name])
        target ^= np.frombuffer(decompress(frame), np.uint8)
    if _hash(weights) != patch.after:
        raise ValueError("wrong result")


class Zipped:
    """A bfloat16 model through ZipNN, as one buffer."""

    def __init__(self, model: Weights) -> None:
        from zipnn import ZipNN  # The other peers here do without it.

        self._codec = ZipNN(input_format="byte", bytearray_dtype="bfloat16", threads=1)
        self._values = b"".join(_bytes(array).data for array in model.values())
        self._buffer = bytearray(self._values)
        self._data = bytes(self.compress())
        self.nbytes = len(self._data)

    def refill(self) -> None:
        """ZipNN reorders the bits of its input in place."""
        self._buffer[:] = self._values

    def compress(self) -> bytes:
        """Call `refill` first."""
        data: bytes = self._codec.compress(self._buffer)
        return data

    def decompress(self) -> object:
        """Gives the bytes of all tensors."""
        return self._codec.decompress(self._data)


def _bytes(array: Floats) -> npt.NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)


def _hash(weights: Weights) -> int:
    state = xxhash.xxh3_64()
    for array in weights.values():
        state.update(_bytes(array).data)
    digest: int = state.intdigest()
    return digest
