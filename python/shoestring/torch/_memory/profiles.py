"""What measuring learns about a forward pass, and a step then relies on."""

import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from shoestring.torch._memory.state.modules import Location, state_in, weights_in
from shoestring.torch._memory.tensors import SMALL_TENSOR_VALUES


class DearPart(NamedTuple):
    """The results of a call's dear operations, from which the rest is quick to recompute."""

    operations: int
    nbytes: int
    rest_share: float  # the time of that recomputation, over the time of the call


@dataclass
class CallProfile:
    """What measuring has learnt about one call of a stage."""

    module: nn.Module
    is_linked: bool  # It takes an output of the call before it.
    input_bytes: int
    is_exact: bool  # Its kernels, and those of the other stages, give the same bits each time.
    stops_early: bool  # An exception can end its recomputation early. TorchScript would wrap one.
    saved_bytes: int = 0
    last_dropped: int = -1  # the index of the last activation among the tensors that it saves
    record_bytes: int = 0  # what its `RecordedCall` holds besides its inputs
    digest_bytes: int = 0  # the part of that which is the digest
    has_unstable_saves: bool = False  # If so, its digest covers only its outputs.
    needs_hooks: bool = False  # It reads what its hooks store, though they seem only to observe.
    is_repeatable: bool = True  # If not, it is never recomputed.
    joins: bool = False  # It and the call before are one stage of the chain.
    dear: DearPart | None = None  # if keeping only that gives the same bits
    # The bytes of each input that this call or a later one writes to, by place.
    overwritten: dict[int, int] = field(default_factory=dict)


class TensorSet:
    """Some of a model's tensors, and any that the model later stores under the same names."""

    def __init__(self, model: nn.Module, tensors: list[torch.Tensor]) -> None:
        self._tensors, ids = [weakref.ref(tensor) for tensor in tensors], set(map(id, tensors))
        locations = weights_in(model) + state_in(model)
        self._locations: list[Location] = [
            (own, name) for own, name in locations if id(own[name]) in ids
        ]

    def now(self) -> dict[int, torch.Tensor]:
        """Gives the tensors that are in the set now, by id."""
        found = [tensor() for tensor in self._tensors]
        found += [own[name] for own, name in self._locations if name in own]
        return {id(tensor): tensor for tensor in found if isinstance(tensor, torch.Tensor)}


@dataclass(frozen=True)
class SideEffects:
    """What a forward pass on the sample has done, besides giving its result."""

    written: TensorSet  # the tensors that it has written to, apart from the sample's
    accessed: TensorSet | None  # those whose `.data` or array it took; None if no code can
    writes_sample: bool
    communicates: bool  # It has run a collective.

    def find_writable(self, model: nn.Module) -> dict[int, torch.Tensor]:
        """Gives the tensors that a forward pass may write to, by id. All small buffers count."""
        small = (
            own[name] for own, name in state_in(model) if own[name].numel() <= SMALL_TENSOR_VALUES
        )
        return {id(tensor): tensor for tensor in small} | self.written.now()
