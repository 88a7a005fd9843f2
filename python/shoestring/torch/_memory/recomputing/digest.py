"""Samples the tensors that a call saves and returns, to tell whether two runs of it agree."""

import math
from functools import lru_cache

import torch

from shoestring.torch._memory.tensors import is_dense, layout_of

_WIDTH = 31  # values from each tensor. A prime, so that they fall in other rows and columns.
_FLOAT32 = 3e-5  # the tolerance, as a share of a tensor's values
_NOISY_FLOAT32 = 1e-3  # A GPU may multiply in TF32.
_OUTLIERS = _WIDTH // 8  # in a tensor, where kernels do not repeat. Rounding can flip a choice.

# Kernels save workspaces as bytes, and unused seeds as integer scalars, all unfilled.
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_COMPLEX = {torch.complex32, torch.complex64, torch.complex128}
_WHOLE = {torch.bool, torch.int32, torch.int64}
_PLAIN = torch.Tensor, torch.nn.Parameter


class Digest:
    """A table with one row of sampled values for each tensor. Making it never waits for a GPU.

    Args:
        is_exact: The stage's kernels give the same bits each time.
    """

    def __init__(self, device: torch.device, is_exact: bool) -> None:
        self._device, self._is_exact = device, is_exact
        self._rows: list[torch.Tensor] = []
        self._layouts: list[int] = []
        self._floats: set[torch.dtype] = set()
        self._table: torch.Tensor

    @property
    def nbytes(self) -> int:
        """The most memory that the digest holds. A GPU's allocator rounds each row up."""
        return int(self._table.nbytes if self._table.is_cpu else 512 * len(self._table))

    def add(self, tensor: torch.Tensor, *, is_summed: bool = False) -> None:
        """Adds a row for the tensor: a sample, or with `is_summed` sums over nearly all values."""
        if not is_digested(tensor) or tensor.device != self._device:
            return
        count = tensor.numel()
        values = tensor.detach() if torch.is_grad_enabled() else tensor
        if (dtype := values.dtype) in _FLOATS:
            self._floats.add(dtype)
        elif dtype in _COMPLEX:
            values = values.resolve_conj().real
        self._layouts.append(layout_of(tensor))
        if count < 2 * _WIDTH or not is_dense(values):
            row = values.take(_positions(count, self._device))
        elif is_summed and self._is_exact and dtype not in _WHOLE:
            row = values.as_strided((count // _WIDTH, _WIDTH), (_WIDTH, 1)).sum(0)
        else:
            row = torch.as_strided_copy(values, (_WIDTH,), (_stride(count),))
        self._rows.append(row)

    def close(self) -> None:
        """Stacks the rows into the table. Call it after the last `add`, and before comparing."""
        # The first row makes them floats of 32 bits at least.
        zeros = torch.zeros(_WIDTH, dtype=torch.float32, device=self._device)
        with torch.autocast(self._device.type, enabled=False):
            self._table = torch.stack([zeros, *self._rows])
        self._rows.clear()

    def equals(self, first: "Digest") -> bool:
        """Whether each row is the same as in the first run's digest, bit for bit."""
        if (pair := self._pair_tables(first)) is None:
            return False
        return bool(pair[0].isclose(pair[1], 0, 0, equal_nan=True).all())

    def differs(self, first: "Digest") -> torch.Tensor | bool:
        """Whether a row is further from the first run's than rounding explains.

        A recomputation that has stopped early has fewer rows, and only those are compared. The
        answer may be a tensor, so that the caller can choose when to wait for the device.
        """
        if (pair := self._pair_tables(first)) is None:
            return True
        now, then = pair
        if now.is_cpu and torch.equal(now, then):
            return False
        coarsest = max((torch.finfo(dtype).eps for dtype in self._floats), default=0)
        tolerance = max(coarsest, _FLOAT32) if self._is_exact else max(4 * coarsest, _NOISY_FLOAT32)
        sizes = then.nan_to_num(0, 0, 0).abs_()
        bounds = sizes.add_(sizes.mean(1, keepdim=True)).mul_(tolerance)
        agree = ((now - then).abs_() <= bounds) | (now == then) | (now.isnan() & then.isnan())
        return (agree.logical_not_().sum(1) > (0 if self._is_exact else _OUTLIERS)).any()

    def _pair_tables(self, first: "Digest") -> tuple[torch.Tensor, torch.Tensor] | None:
        count = len(self._layouts)
        if self._layouts != first._layouts[:count]:
            return None
        return self._table, first._table[: 1 + count].to(self._table.dtype)


def is_digested(tensor: torch.Tensor) -> bool:
    """Whether a digest takes values from such a tensor."""
    if type(tensor) not in _PLAIN or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    dtype = tensor.dtype
    is_known = dtype in _FLOATS or dtype in _COMPLEX or (dtype in _WHOLE and tensor.ndim > 0)
    return is_known and tensor.numel() > 0


@lru_cache(1024)
def _stride(count: int) -> int:
    stride = (count - 1) // (_WIDTH - 1)
    while math.gcd(stride, count) > 1:
        stride -= 1
    return stride


def _positions(count: int, device: torch.device) -> torch.Tensor:
    if count < 2 * _WIDTH:
        return torch.arange(0, _WIDTH * count, count, device=device).floor_divide_(_WIDTH)
    return torch.arange(0, _WIDTH * _stride(count), _stride(count), device=device)
