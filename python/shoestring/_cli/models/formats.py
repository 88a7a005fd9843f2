"""One file of tensors, in the format that its extension names."""

from pathlib import Path
from types import ModuleType
from typing import BinaryIO

from shoestring import Error
from shoestring._cli.models import npz_files, safetensors_files, torch_files, trees
from shoestring._cli.models.model import Model, Shard, Source
from shoestring._cli.options import about

_FORMATS = {
    ".safetensors": safetensors_files,
    ".npz": npz_files,
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt"), torch_files),
}


def is_named_as_model(path: Path) -> bool:
    """Goes by the extension alone."""
    return path.suffix.lower() in _FORMATS


def format_of(path: Path) -> ModuleType:
    """Gives the module with that format's `read` and `write`."""
    if not is_named_as_model(path):
        raise Error(f"a model's file name must end in one of {', '.join(_FORMATS)}")
    return _FORMATS[path.suffix.lower()]


def read_shard(path: Path) -> Model:
    """No reader runs code from the file."""
    path.open("rb").close()  # for the system's own word on a missing or unreadable file
    with about(path):
        try:
            model: Model = format_of(path).read(path)
        except (Error, MemoryError):
            raise
        except OSError as error:
            raise Error(f"could not be read ({error.strerror or _gist(error)})") from None
        except Exception as error:  # Each library has its own exceptions for a damaged file.
            raise Error(f"not a whole, valid {path.suffix} file ({_gist(error)})") from None
    return model


def write_shard(file: BinaryIO, path: Path, shard: Shard, source: Source, scratch: Path) -> None:
    """`file` is to become `path`, and `scratch` is a folder for temporary files."""
    with about(path):
        try:
            format_of(path).write(file, shard, source, scratch)
        except RuntimeError as error:  # torch's, which may hide the system's
            cause = getattr(error.__context__, "strerror", None) or _gist(error)
            raise Error(f"could not be written ({cause})") from None


def lost_in(path: Path, shard: Shard) -> list[str]:
    """Names what a file of this name could not hold."""
    kind = format_of(path)
    keys = [] if kind is safetensors_files else shard.metadata
    parts = [] if kind is torch_files else trees.beside_tensors(shard.tree)
    return [*(f"the metadata {key!r}" for key in keys), *parts]


def _gist(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
