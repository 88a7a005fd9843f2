"""Finding and reading Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, MIT licence)."""

import gzip
import hashlib
import http.client
import math
import os
import urllib.request
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt

from shoestring import Error
from shoestring._output import replacing

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
SOURCE = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
# Of the files once decompressed, since not every copy is compressed alike.
SHA256 = {
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
}
_LARGEST_FILE = 50_000_000


@dataclass(frozen=True)
class Examples:
    """Standardised images, one to a row, and their classes from 0 to 9."""

    images: npt.NDArray[np.float32]
    labels: npt.NDArray[np.uint8]


def find(announce: Callable[[str], None]) -> Path:
    """Gives Debian's copy if there is one, else the user's cache, which it fills as needed."""
    if all((DEBIAN_FOLDER / f"{name}.gz").exists() for name in SHA256):
        return DEBIAN_FOLDER
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "shoestring" / "fashion-mnist"
    for name in SHA256:
        if not (folder / name).exists():
            announce(f"Downloading {name} to {folder}")
            content = _download(name)
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(folder / name) as file:
                file.write(content)
    return folder


def load(folder: Path) -> tuple[Examples, Examples]:
    """Gives the training and test sets, both standardised by the training set's statistics."""
    train_pixels, train_labels = _read_pair(folder, "train")
    test_pixels, test_labels = _read_pair(folder, "t10k")
    mean = train_pixels.mean(dtype=np.float64)
    deviation = math.sqrt(np.square(train_pixels, dtype=np.uint16).mean() - mean**2) or 1
    shades = ((np.arange(256) - mean) / deviation).astype(np.float32)
    return Examples(shades[train_pixels], train_labels), Examples(shades[test_pixels], test_labels)


def _download(name: str) -> bytes:
    advice = "install Debian's dataset-fashion-mnist, or give a copy with --data DIR"
    try:
        with urllib.request.urlopen(f"{SOURCE}/{name}.gz", timeout=30) as response:
            content = gzip.GzipFile(fileobj=response).read(_LARGEST_FILE)
    except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
        raise Error(f"could not download {name} ({error}); {advice}") from None
    if hashlib.sha256(content).hexdigest() != SHA256[name]:
        raise Error(f"the download of {name} has the wrong checksum; {advice}")
    return content


def _read_pair(folder: Path, part: str) -> tuple[npt.NDArray[np.uint8], npt.NDArray[np.uint8]]:
    images = _read_idx(folder / f"{part}-images-idx3-ubyte", axes=3)
    labels = _read_idx(folder / f"{part}-labels-idx1-ubyte", axes=1)
    if images.shape != (len(labels), 28, 28) or len(labels) == 0 or labels.max() > 9:
        raise Error(f"{folder}: the {part} files are not 28x28 images with labels from 0 to 9")
    return images.reshape(len(labels), -1), labels


def _read_idx(path: Path, axes: int) -> npt.NDArray[np.uint8]:
    if not path.exists():
        path = path.with_name(f"{path.name}.gz")
    content = path.read_bytes()
    try:
        if path.suffix == ".gz":
            content = gzip.decompress(content)
        magic, *shape = np.frombuffer(content, ">u4", count=1 + axes).tolist()
        if magic != 0x800 + axes:
            raise ValueError
        return np.frombuffer(content, np.uint8, offset=4 * (1 + axes)).reshape(shape)
    except (OSError, EOFError, zlib.error, ValueError):
        raise Error(f"{path}: not a whole, valid IDX file") from None
