"""Captures all that a call depends on besides its input tensors, and brings it back later."""

import weakref
from collections import OrderedDict
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from typing import Any, NamedTuple

import torch
from torch import nn

from shoestring.torch._memory.recomputing.hooks import FORWARD_HOOKS
from shoestring.torch._memory.state.constants import Constants, Lengths
from shoestring.torch._memory.state.copying import Capture, Copies, Replay
from shoestring.torch._memory.state.modules import modules_in
from shoestring.torch._memory.state.randomness import RandomState
from shoestring.torch._memory.state.swapping import Swap
from shoestring.torch._memory.state.variables import Variable
from shoestring.torch._memory.state.writers import (
    SharedScans,
    Stacks,
    WriteConflict,
    Writers,
    active_frames,
    describe_conflict,
)
from shoestring.torch._memory.tensors import (
    cut_history,
    leaf_like,
    memory_of,
    nbytes_of,
    storages_of,
    version_of,
)

_TINY_TENSOR_VALUES = 64  # values. A tensor of this size inside an argument may be a running total.
_KERNELS = "flash", "mem_efficient", "math", "cudnn"  # `sdpa_kernel` sets these, on the CPU too.
_GLOBAL_HOOKS = [
    Variable(vars(nn.modules.module), f"_global_{name}")
    for name in ("forward_hooks", "forward_pre_hooks", "forward_hooks_with_kwargs")
]


class CaptureOptions(NamedTuple):
    """What all the calls of one forward pass need to know to capture their state."""

    device: torch.device
    copied: Container[int]  # the ids of the tensors that it may write to. Others are not copied.
    constants: Constants
    scans: SharedScans


class _Held(NamedTuple):
    """A tensor within reach, as it was when the call first ran."""

    tensor: torch.Tensor  # the original, unless that has a history or was copied
    values: torch.Tensor  # its memory, which stays even if `.data` is assigned to
    requires_grad: bool
    version: int
    memory: int


class StageState:
    """A copy of the Python state within a stage's reach, the random state and torch's switches.

    Args:
        arguments: The call's other arguments. `swapped_in` gives them back as they are now.

    Attributes:
        inner: The stage and its descendants.
    """

    def __init__(self, module: nn.Module, arguments: Any, options: CaptureOptions) -> None:
        device, copied, constants, self._scans = options
        # The tensors within reach, by id, and their memory. The stage may free either, and the
        # weak references keep a new tensor at the same address from being taken for the old one.
        self._tensors: dict[int, weakref.ref[torch.Tensor]] = {}
        self._memory: dict[int, Any] = {}
        self._device, self.inner = device, modules_in(module)
        self._held: dict[int, _Held] = {}  # by the id of what stands for it in the copy
        self._copies: set[int] = set()
        tiny = 0

        def hold(tensor: torch.Tensor) -> torch.Tensor:
            return self._hold(tensor, id(tensor) in copied or tensor.numel() <= tiny)

        copier = Capture(hold, self.inner, constants)
        self._context = [(key, copier.copy(value)) for key, value in copy_context().items()]
        hooks = [(variable, copier.copy(variable.get())) for variable in _GLOBAL_HOOKS]
        copier.finish()
        tiny = _TINY_TENSOR_VALUES
        self._arguments = copier.copy(arguments)
        copier.finish()
        self._state = copier.copies()
        self._state.variables.extend(hooks)
        self._random = RandomState(device, self._state.generators)
        self._autocast, self._kernels = autocast_state(device), _attention_kernels()

    @property
    def nbytes(self) -> int:
        """The bytes that it holds on the device. A recomputation copies as many again."""
        copies = (self._held[key].values for key in self._copies)
        return self._random.nbytes + nbytes_of(t for t in copies if t.device == self._device)

    @property
    def copies_weights(self) -> bool:
        """Whether the forward pass is known to write to a weight within reach."""
        return any(isinstance(self._held[key].tensor, nn.Parameter) for key in self._copies)

    def outlives_call(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor or its base is within reach, so that dropping it frees nothing."""
        known = self._tensors.get(id(tensor))
        return (known is not None and known() is tensor) or memory_of(tensor) in self._memory

    def note_writes(self) -> None:
        """Notes the tensors that the first run has written to. Later runs get copies of those."""
        self._copies |= {key for key, held in self._held.items() if _is_changed(held)}

    def find_changed_tensor(self) -> str | None:
        """Gives the name of a weight, buffer or attribute that has since been changed in place."""
        if not (changed := {key for key, held in self._held.items() if _is_changed(held)}):
            return None
        for own in (source.attributes for source in self._state.modules[: len(self.inner)]):
            for name, held in (*own["_parameters"].items(), *own["_buffers"].items(), *own.items()):
                # An activation that was left in an attribute is seldom read. The digest tells.
                if id(held) in changed and held.grad_fn is None:
                    return str(name)
        return None

    @contextmanager
    def swapped_in(self, *, has_hooks: bool) -> Iterator[Any]:
        """Brings the captured state back while the context is open, and gives the arguments.

        What the model writes in the context is discarded, and what other threads write is kept.
        """
        copier = Replay(self._fresh, self._state if has_hooks else self._without_hooks())
        context = [(key, copier.copy(value)) for key, value in self._context]
        arguments = copier.copy(self._arguments)
        copier.finish()
        variables = copier.variables
        if not has_hooks:
            variables += [(variable, OrderedDict()) for variable in _GLOBAL_HOOKS]
        with ExitStack() as stack:
            stacks = self._scans.other_stacks()
            writers = Writers(self._scans, stacks.values())
            swap = Swap(copier.owners, variables, writers, set(map(id, self._state.constants)))
            stack.callback(Lengths(self._state.constants).restore, swap.is_grown_by_model)
            random_now = RandomState(self._device, self._random.generators)
            stack.callback(random_now.restore, writers.only_others_draw)
            self._random.restore(writers.only_others_draw)
            stack.callback(_set_attention_kernels, _attention_kernels())
            _set_attention_kernels(self._kernels)
            for kind, is_enabled, dtype in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, is_enabled, cache_enabled=False))
            for key, value in context:
                stack.callback(key.reset, key.set(value))
            if writers:
                stack.callback(self._keep_other_writes, swap, stacks)
            stack.callback(swap.end)
            swap.begin()
            yield arguments

    def _keep_other_writes(self, swap: Swap, before: Stacks) -> None:
        active = Writers(self._scans, active_frames(before, self._scans.other_stacks()))
        if active and (name := swap.keep_other_writes(active)) is not None:
            raise WriteConflict(describe_conflict(repr(name)))

    def _without_hooks(self) -> Copies:
        """Gives the copies without the forward hooks, whose objects are then left alone."""
        modules = list(self._state.modules)
        for place, own in enumerate(modules[: len(self.inner)]):
            tables = tuple(name for name in own.tables if name not in FORWARD_HOOKS)
            modules[place] = own._replace(tables=tables)
        return self._state._replace(modules=modules)

    def _hold(self, tensor: torch.Tensor, is_copied: bool) -> torch.Tensor:
        memory = memory_of(tensor)
        self._tensors[id(tensor)] = weakref.ref(tensor)
        if tensor.layout is torch.strided:
            self._memory[memory] = storages_of([tensor]) if is_copied else None
        values = tensor.detach().clone() if is_copied else tensor.detach()
        if tensor.grad_fn is not None:
            own = cut_history(values, True)
        else:
            own = leaf_like(tensor, values, tensor.requires_grad) if is_copied else tensor
        self._held[id(own)] = _Held(own, values, tensor.requires_grad, version_of(values), memory)
        if is_copied:
            self._copies.add(id(own))
        return own

    def _fresh(self, own: torch.Tensor) -> torch.Tensor:
        _, values, requires_grad, _, memory = self._held[id(own)]
        if id(own) in self._copies:
            values = values.clone()
        elif own.requires_grad == requires_grad and memory_of(own) == memory:
            return own
        return (
            leaf_like(own, values.detach(), requires_grad)
            if own.is_leaf
            else cut_history(values, True)
        )


def autocast_state(device: torch.device) -> tuple[tuple[str, bool, torch.dtype], ...]:
    """Gives whether autocast is on, and its dtype, for the CPU and for the device."""
    kinds = sorted({"cpu", device.type})
    return tuple((k, torch.is_autocast_enabled(k), torch.get_autocast_dtype(k)) for k in kinds)


def _is_changed(held: _Held) -> bool:
    return version_of(held.values) != held.version


def _attention_kernels() -> list[bool]:
    return [getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _KERNELS]


def _set_attention_kernels(states: list[bool]) -> None:
    for name, is_enabled in zip(_KERNELS, states, strict=True):
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(is_enabled)
