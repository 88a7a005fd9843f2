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
    """One block of a parameter, and the rank that owns it.

    Attributes:
        parameter: The parameter's position among the shapes that `place` was given.
        offsets: Where the block starts along each axis of the parameter's merged shape.
        shape: The block's length along each of those axes.
        owner: The rank that holds the block's state and computes its update.

    Examples:
        >>> from shoestring import placement
        >>> placement.place([(8, 4)], ranks=2, limit=4, method="greedy").blocks[1]
        Block(parameter=0, offsets=(4, 0), shape=(4, 4), owner=1)
    """

    parameter: int
    offsets: _Shape
    shape: _Shape
    owner: int


class Load(NamedTuple):
    """What the blocks of one rank cost.

    Attributes:
        nbytes: The bytes of their updates, with each block's rounded up to a multiple of 64.
        work: The cost of refreshing their preconditioners: the sum of the cubes of their sides.
        state: The bytes of their state.

    Examples:
        >>> from shoestring import placement
        >>> placement.place([(8, 4)], ranks=2, limit=4).loads[0]
        Load(nbytes=64, work=128, state=384)
    """

    nbytes: int
    work: int
    state: int


@dataclass(frozen=True)
class Placement:
    """How parameters are cut into blocks, and which rank owns each block.

    Attributes:
        limit: The longest axis that a block may have. A budget may have lowered it.
        merged: Each parameter's shape after `merge_axes`. The blocks are cut from these shapes.
        blocks: All the blocks.
        loads: Each rank's load.
        bound: A lower bound on `largest`, for any placement of these blocks.
        sides: For each block, its axes that have a factor.
        width: If it is not None, no parameter has a factor for its longest axis, and the other
            axes are cut at this length.
        is_compact: Whether the arrays of a block's own shape are in bfloat16.

    Examples:
        >>> from shoestring import placement
        >>> found = placement.place([(8, 4)], ranks=2, limit=4)
        >>> found.largest.state, found.excess
        (384, (1.0, 1.0, 1.0))
    """

    limit: int
    merged: list[_Shape]
    blocks: list[Block]
    loads: list[Load]
    bound: Load
    sides: list[tuple[int, ...]]
    width: int | None
    is_compact: bool

    @property
    def largest(self) -> Load:
        """For each of the three costs, its value on the rank that has the most of it."""
        return Load(*map(max, zip(*self.loads, strict=True)))

    @property
    def excess(self) -> tuple[float, ...]:
        """For each of the three costs, `largest` divided by `bound`. 1.0 is the best possible."""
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
    all_sides: bool = True,
    width: int | None = None,
    is_compact: bool = False,
) -> Placement:
    """Cuts parameters into blocks, and gives each block an owner.

    The result is the same on every machine, so each rank can compute it for itself.

    Args:
        shapes: The shape of each parameter.
        ranks: The number of ranks.
        budget: The most state that one rank may hold, in bytes or like "2GB". With `all_sides`,
            the block limit is then the largest that fits, down to 16. Without, it falls to a
            quarter at most, and then a `width` and `is_compact` are chosen.
        method: "balanced" evens out all three costs of a `Load`. "greedy" is Meta's method, which
            goes by bytes alone. "exact" tries all placements, of at most 20 blocks.
        limit: The longest axis that a block may have.
        min_axes: As for `merge_axes`. `Shampoo` uses 2.
        from_first: As for `merge_axes`.
        even: As for `cut`. `Shampoo` uses True.
        copies: A block's state is two square matrices for each side, plus this many arrays of its
            own shape. Give one number, or one for each parameter.
        dtype: The dtype of the state and the updates.
        all_sides: Whether every axis of a block has a factor. If not, one that is over twice
            the product of the others has none. `Shampoo` uses False.
        width: As in `Placement`. If you give this or the next, a budget changes nothing.
        is_compact: As in `Placement`.

    Returns:
        The blocks, their owners, and each rank's load.

    Raises:
        BudgetTooSmall: No block limit fits. Its `minimum` is the least budget that works.

    Examples:
        >>> from shoestring import placement
        >>> found = placement.place([(2048, 1024), (1024, 1024)], ranks=3, budget="30MB")
        >>> sorted(block.owner for block in found.blocks)
        [0, 1, 2]
    """
    lengths = [_counts("a shape", shape) for shape in _listed("shapes", shapes)]
    each = _counts("copies", copies if isinstance(copies, Iterable) else [copies] * len(lengths))
    if len(each) != len(lengths):
        raise Error(f"there are {len(lengths)} shapes, but copies has {len(each)} values")
    chosen, merged, blocks, loads, bound, *state = _core.place(
        list(zip(lengths, each, strict=True)),
        count("ranks", ranks),
        _blocking(limit, min_axes, from_first, even),
        text_of(method),
        dtype_name(dtype),
        None if budget is None else size("budget", budget),
        bool(all_sides),
        None if width is None else count("width", width),
        bool(is_compact),
    )
    blocks = [Block(i, tuple(start), tuple(shape), owner) for i, start, shape, owner in blocks]
    loads = [*map(Load._make, loads)]
    return Placement(chosen, [*map(tuple, merged)], blocks, loads, Load(*bound), *state)


def assign(costs: Iterable[int], ranks: int, *, method: _Method = "balanced") -> list[int]:
    """Shares items among ranks, so that the largest total cost on a rank is small.

    Args:
        costs: Each item's cost.
        ranks: The number of ranks.
        method: As for `place`.

    Returns:
        Each item's rank.

    Examples:
        >>> from shoestring import placement
        >>> placement.assign([5, 3, 2], ranks=2, method="greedy")
        [0, 1, 1]
    """
    return _core.assign(_counts("costs", costs), count("ranks", ranks), text_of(method))


def merge_axes(
    shape: Sequence[int], limit: int, *, min_axes: int = 1, from_first: bool = False
) -> _Shape:
    """Drops axes of length 1, and merges neighbouring axes while their product is within a limit.

    Args:
        shape: A parameter's shape.
        limit: The longest axis that merging may make.
        min_axes: Merging stops once only this many axes are left. With 2, a small matrix does not
            become a vector.
        from_first: Whether to start from the first axis. By default merging starts from the last.

    Returns:
        A shape with the same number of elements.

    Examples:
        >>> from shoestring import placement
        >>> placement.merge_axes((256, 256, 3, 3), 1024)
        (256, 256, 9)
    """
    blocking = _blocking(limit, min_axes, from_first)
    return tuple(_core.merge_axes(_counts("a shape", shape), blocking))


def cut(shape: Sequence[int], limit: int, *, even: bool = False) -> list[tuple[_Shape, _Shape]]:
    """Cuts a shape into blocks whose axes are no longer than a limit.

    Args:
        shape: The shape to cut. Its axes are not merged first.
        limit: The longest axis that a block may have.
        even: Whether to cut an axis into nearly equal pieces. By default it is cut at multiples of
            the limit, which may leave a sliver.

    Returns:
        Each block's offsets and shape.

    Examples:
        >>> from shoestring import placement
        >>> placement.cut((1025,), 1024)
        [((0,), (1024,)), ((1024,), (1,))]
        >>> placement.cut((1025,), 1024, even=True)
        [((0,), (513,)), ((513,), (512,))]
    """
    tiles = _core.cut(_counts("a shape", shape), _blocking(limit, even=even))
    return [(tuple(offsets), tuple(lengths)) for offsets, lengths in tiles]


def split(array: Any, limit: int, *, even: bool = False) -> list[Any]:
    """Cuts an array into the blocks that `cut` gives for its shape.

    Args:
        array: A NumPy array or a torch tensor.
        limit: As for `cut`.
        even: As for `cut`.

    Returns:
        A view of each block.

    Examples:
        >>> import numpy as np
        >>> from shoestring import placement
        >>> placement.split(np.arange(5), 3)
        [array([0, 1, 2]), array([3, 4])]
    """
    return [array[_slices_of(*tile)] for tile in cut(array.shape, limit, even=even)]


def aligned_slots(sizes: Iterable[int]) -> list[tuple[int, int]]:
    """Lays out slots one after another in a buffer, each rounded up to a multiple of 64 bytes.

    Args:
        sizes: The bytes that each slot must hold.

    Returns:
        Each slot's first byte, and the byte after its last.

    Examples:
        >>> from shoestring import placement
        >>> placement.aligned_slots([100, 8])
        [(0, 128), (128, 192)]
    """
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
