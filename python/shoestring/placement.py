"""Cutting parameters into Shampoo's blocks, and sharing the blocks among ranks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from shoestring import _core
from shoestring._arguments import count, dtype_name, size, text_of
from shoestring._errors import Error

__all__ = [
    "Block",
    "Load",
    "Placement",
    "aligned_slots",
    "assign",
    "cut",
    "merge_axes",
    "place",
    "split",
]

_Shape: TypeAlias = tuple[int, ...]
_Method: TypeAlias = Literal["balanced", "greedy", "exact"]


class Block(NamedTuple):
    """A tile of a parameter's merged shape, and the rank that owns it."""

    parameter: int
    offsets: _Shape
    shape: _Shape
    owner: int


class Load(NamedTuple):
    """The bytes of updates, the sum of the cubes of the blocks' axes, and the bytes of state."""

    nbytes: int
    work: int
    state: int


@dataclass(frozen=True)
class Placement:
    """What `place` gives.

    Attributes:
        limit: On a block's axes.
        merged: Each parameter's shape, after merging.
        loads: By rank.
        bound: No placement of these blocks has a largest load below this.
    """

    limit: int
    merged: list[_Shape]
    blocks: list[Block]
    loads: list[Load]
    bound: Load

    @property
    def largest(self) -> Load:
        """Each cost on the rank that has the most of it."""
        return Load(*map(max, zip(*self.loads, strict=True)))

    @property
    def excess(self) -> tuple[float, ...]:
        """`largest` over `bound`, for each cost."""
        pairs = zip(self.largest, self.bound, strict=True)
        return tuple(largest / bound if bound else 1.0 for largest, bound in pairs)


def place(
    shapes: Iterable[Sequence[int]],
    ranks: int,
    *,
    budget: int | str | None = None,
    method: _Method = "balanced",
    limit: int = 1024,
    min_axes: int = 1,
    from_first: bool = False,
    even: bool = False,
    copies: int | Sequence[int] = 2,
    dtype: Any = "float32",
) -> Placement:
    """Merges and cuts each shape, and gives each block an owner. It is deterministic.

    Args:
        shapes: Of the parameters.
        ranks: How many.
        budget: On each rank's state, in bytes or like "2GB". The limit is then the largest that
            fits, from `limit` down to 16.
        method: "balanced" evens out all three costs. "greedy" is Meta's, by bytes alone. "exact"
            searches all placements of at most 20 blocks.
        limit: As in `merge_axes` and `cut`.
        min_axes: Likewise. `Shampoo` gives 2.
        from_first: Likewise.
        even: Likewise. `Shampoo` gives True.
        copies: A block's state is two square matrices for each axis, and this many arrays of its
            own shape. It may be given for each parameter.
        dtype: Of the state and the updates.

    Raises:
        BudgetTooSmall: Its `minimum` is the least that works.
    """
    lengths = [_counts("a shape", shape) for shape in _listed("shapes", shapes)]
    each = _counts("copies", copies if isinstance(copies, Iterable) else [copies] * len(lengths))
    if len(each) != len(lengths):
        raise Error(f"there are {len(lengths)} shapes, but copies has {len(each)} values")
    chosen, merged, blocks, loads, bound = _core.place(
        list(zip(lengths, each, strict=True)),
        count("ranks", ranks),
        _blocking(limit, min_axes, from_first, even),
        text_of(method),
        dtype_name(dtype),
        None if budget is None else size("budget", budget),
    )
    blocks = [Block(i, tuple(start), tuple(shape), owner) for i, start, shape, owner in blocks]
    return Placement(chosen, [*map(tuple, merged)], blocks, [*map(Load._make, loads)], Load(*bound))


def assign(costs: Iterable[int], ranks: int, *, method: _Method = "balanced") -> list[int]:
    """Gives each item's rank, by one cost alone."""
    return _core.assign(_counts("costs", costs), count("ranks", ranks), text_of(method))


def merge_axes(
    shape: Sequence[int], limit: int, *, min_axes: int = 1, from_first: bool = False
) -> _Shape:
    """Drops axes of length 1, and multiplies neighbours while that stays within the limit.

    It scans from the last axis or the first, and stops once only `min_axes` are left.
    """
    blocking = _blocking(limit, min_axes, from_first)
    return tuple(_core.merge_axes(_counts("a shape", shape), blocking))


def cut(shape: Sequence[int], limit: int, *, even: bool = False) -> list[tuple[_Shape, _Shape]]:
    """Gives each tile's offsets and shape. With `even`, an axis has nearly equal pieces."""
    tiles = _core.cut(_counts("a shape", shape), _blocking(limit, even=even))
    return [(tuple(offsets), tuple(lengths)) for offsets, lengths in tiles]


def split(array: Any, limit: int, *, even: bool = False) -> list[Any]:
    """Gives those tiles as views of a NumPy array or a torch tensor."""
    return [array[_slices_of(*tile)] for tile in cut(array.shape, limit, even=even)]


def aligned_slots(sizes: Iterable[int]) -> list[tuple[int, int]]:
    """Gives the half-open ranges of a buffer's slots, each rounded up to a multiple of 64 bytes."""
    return _core.aligned_slots(_counts("sizes", sizes))


def _slices_of(offsets: _Shape, shape: _Shape) -> tuple[Any, ...]:
    return (*(slice(start, start + n) for start, n in zip(offsets, shape, strict=True)), ...)


def _blocking(
    limit: int, min_axes: int = 1, from_first: bool = False, even: bool = False
) -> _core.Blocking:
    numbers = count("limit", limit), count("min_axes", min_axes)
    return _core.Blocking(*numbers, bool(from_first), bool(even))


def _listed(what: str, items: Any) -> list[Any]:
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise Error(f"{what} must be a list, not {items!r:.60}")
    return list(items)


def _counts(what: str, numbers: Any) -> list[int]:
    return [count(f"each number in {what}", number) for number in _listed(what, numbers)]
