"""A model's tensors, and how they are stored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from shoestring._arrays import Arrays

Array: TypeAlias = npt.NDArray[Any]


@dataclass(frozen=True)
class Shard:
    """One file of tensors."""

    names: list[str]
    metadata: dict[str, str] = field(default_factory=dict)  # of a safetensors file
    tree: Any = None  # of a torch file that is more than a flat dict or list; see `trees`
    file: str = ""  # its name, if it is in a folder


@dataclass(frozen=True)
class Storage:
    """All of a model but its tensors."""

    shards: list[Shard]
    files: dict[str, bytes] = field(default_factory=dict)  # the others in a folder

    @property
    def is_folder(self) -> bool:
        """Whether the shards have names."""
        return bool(self.shards[0].file)

    @property
    def names(self) -> list[str]:
        """Those of all tensors, in order."""
        return [name for shard in self.shards for name in shard.names]

    @property
    def metadata(self) -> dict[str, str]:
        """That of all shards. Where they disagree, the first counts."""
        return dict(item for shard in reversed(self.shards) for item in shard.metadata.items())


@dataclass(frozen=True)
class Model:
    """Tensors that are mostly mapped from their files, and so take no memory of their own."""

    arrays: dict[str, Array]  # in a list, by position
    storage: Storage
    is_list: bool = False
    lost: list[str] = field(default_factory=list)  # what the files hold that this does not

    @property
    def tensors(self) -> Arrays:
        """The arrays as `pack` takes them."""
        return list(self.arrays.values()) if self.is_list else self.arrays

    @property
    def nbytes(self) -> int:
        """The size of all tensors."""
        return sum(array.nbytes for array in self.arrays.values())


class Layout(NamedTuple):
    """What is known of a tensor before it is decoded."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Source(NamedTuple):
    """Tensors to be written, each of which is made when its turn comes."""

    layouts: dict[str, Layout]
    read: Callable[[str], Array]
    is_list: bool

    @classmethod
    def of(cls, tensors: Arrays) -> "Source":
        """Takes NumPy arrays that exist already."""
        items = tensors.items() if isinstance(tensors, Mapping) else enumerate(tensors)
        arrays = {str(name): array for name, array in items}
        layouts = {name: Layout(array.dtype, array.shape) for name, array in arrays.items()}
        return cls(layouts, arrays.__getitem__, not isinstance(tensors, Mapping))
