"""Products of stacks whose bits do not depend on the stack, and so on the number of ranks.

On a CPU, thin and float64 products round by how each matrix is aligned in memory.
"""

import torch

_THIN, _ALIGNMENT = 16, 64


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """As `torch.bmm`."""
    if _is_steady(left):
        return torch.bmm(left, right)
    return torch.stack([_aligned(a) @ _aligned(b) for a, b in zip(left, right, strict=True)])


def add_gram(sums: torch.Tensor, rows: torch.Tensor, decay: float, weight: float) -> None:
    """Scales `sums` by `decay`, and adds the weighted products of all pairs of rows."""
    if _is_steady(rows):
        sums.baddbmm_(rows, rows.mT, beta=decay, alpha=weight)
    elif rows.shape[2] == 1:
        sums.mul_(decay).addcmul_(rows * weight, rows.mT)
    else:
        sums.mul_(decay).add_(product(rows, rows.mT), alpha=weight)


def _is_steady(stack: torch.Tensor) -> bool:
    return not stack.is_cpu or (stack.dtype == torch.float32 and min(stack.shape[1:]) >= _THIN)


def _aligned(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.clone() if matrix.data_ptr() % _ALIGNMENT else matrix
