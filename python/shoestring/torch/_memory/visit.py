"""What measuring learns about a forward pass."""

import weakref
from dataclasses import dataclass, field

import torch
from torch import nn

from shoestring.torch._memory.tensors import SMALL, Place, state_in, weights_in


@dataclass
class Visit:
    """What is known of one call of a stage."""

    module: nn.Module
    is_linked: bool  # It takes an output of the call before.
    input_bytes: int
    is_exact: bool  # Its kernels, and those of the other stages, give the same bits each time.
    stops_early: bool  # An exception passes through it unchanged, which TorchScript prevents.
    saved_bytes: int = 0
    last_gap: int = -1  # the place of the last activation among the tensors that it saves
    setting_bytes: int = 0  # what its record holds besides its inputs
    digest_bytes: int = 0  # of which its digest
    rewrites: bool = False  # It writes to a tensor after saving it, so only its outputs tell.
    needs_hooks: bool = False  # It reads what its hooks store, though they seem only to look on.
    is_repeatable: bool = True  # If not, it is never recomputed.
    joins: bool = False  # It and the call before are one stage of the chain.
    # The leaves that it or later calls write to, with their bytes.
    overwritten: dict[int, int] = field(default_factory=dict)


class TensorSet:
    """Some of a model's tensors, and whichever the model later puts in their places."""

    def __init__(self, model: nn.Module, tensors: list[torch.Tensor]) -> None:
        self._tensors, ids = [weakref.ref(tensor) for tensor in tensors], set(map(id, tensors))
        places = weights_in(model) + state_in(model)
        self._places: list[Place] = [(own, name) for own, name in places if id(own[name]) in ids]

    def now(self) -> dict[int, torch.Tensor]:
        """Gives them by id."""
        found = [tensor() for tensor in self._tensors]
        found += [own[name] for own, name in self._places if name in own]
        return {id(tensor): tensor for tensor in found if isinstance(tensor, torch.Tensor)}


@dataclass(frozen=True)
class Effects:
    """What a forward pass on the sample has done, besides giving its result."""

    written: TensorSet  # but for the sample
    accessed: TensorSet | None  # by `.data` or NumPy, or None if no code of the model's does so
    writes_sample: bool
    communicates: bool  # It has run a collective.

    def at_risk(self, model: nn.Module) -> dict[int, torch.Tensor]:
        """Gives by id what a forward pass may write to. Small buffers are always among that."""
        small = (own[name] for own, name in state_in(model) if own[name].numel() <= SMALL)
        return {id(tensor): tensor for tensor in small} | self.written.now()
