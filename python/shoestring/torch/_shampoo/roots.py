"""Refreshing a stack of factors: their inverse roots for Shampoo, or their eigenbases for SOAP."""

import warnings
from contextlib import suppress

import torch

from shoestring.torch._shampoo.settings import Settings


def refresh(factors: torch.Tensor, bases: torch.Tensor, axes: int, settings: Settings) -> None:
    """Overwrites `bases`. A matrix that fails is tried in float64, and else keeps its old one."""
    # A CPU gains nothing from a stack, and its solvers round by where a matrix lies in one.
    if not factors.is_cpu and (found := _attempt(factors, bases, axes, settings)) is not None:
        bases.copy_(found)
        return
    for factor, basis in zip(factors.split(1), bases.split(1), strict=True):
        for dtype in dict.fromkeys((factors.dtype, torch.float64)):
            if (found := _attempt(factor.to(dtype), basis, axes, settings)) is not None:
                basis.copy_(found)
                break
        else:
            warnings.warn(
                "an eigensolve has failed; its block keeps its preconditioner", stacklevel=1
            )


def _attempt(
    factors: torch.Tensor, bases: torch.Tensor, axes: int, settings: Settings
) -> torch.Tensor | None:
    with suppress(torch.linalg.LinAlgError):
        found = _solve(factors.clone(), bases.to(factors, copy=True), axes, settings)
        found = found.to(bases.dtype)
        if found.isfinite().all():
            return found
    return None


def _solve(
    factors: torch.Tensor, bases: torch.Tensor, axes: int, settings: Settings
) -> torch.Tensor:
    if settings.method == "soap_qr":
        vectors = torch.linalg.qr(factors @ bases).Q
        order = (vectors * (factors @ vectors)).sum(1).argsort(stable=True)
        return vectors.take_along_dim(order[:, None], 2)
    values, vectors = torch.linalg.eigh(factors)
    if settings.method == "soap_eigh":
        return vectors
    values = values - values[:, :1].clamp(max=settings.eps) + settings.eps
    values = values.maximum(settings.relative_eps * values[:, -1:])
    roots = values.pow(-1 / (2 * axes))
    return (vectors * roots[:, None]) @ vectors.mT
