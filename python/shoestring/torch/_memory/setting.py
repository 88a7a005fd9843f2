"""All that a stage's forward pass depends on, besides the tensors among its arguments."""

import weakref
from collections import OrderedDict
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from typing import Any, NamedTuple

import torch
from torch import nn

from shoestring.torch._memory.constants import Constants, Lengths
from shoestring.torch._memory.copying import Capture, Copies, Replay
from shoestring.torch._memory.hooks import FORWARD_HOOKS
from shoestring.torch._memory.randomness import RandomState
from shoestring.torch._memory.swapping import Swap
from shoestring.torch._memory.tensors import (
    detached,
    like,
    memory_of,
    modules_in,
    nbytes_of,
    storages_of,
    version_of,
)
from shoestring.torch._memory.variables import Variable
from shoestring.torch._memory.writers import (
    SharedScans,
    Stacks,
    WriteConflict,
    Writer,
    Writers,
    active_frames,
    describe_conflict,
)

_TINY = 64  # values. A tensor of this size inside an argument may be a running total.
_KERNELS = "flash", "mem_efficient", "math", "cudnn"  # `sdpa_kernel` sets these, on the CPU too.
_GLOBAL_HOOKS = [
    Variable(vars(nn.modules.module), f"_global_{name}")
    for name in ("forward_hooks", "forward_pre_hooks", "forward_hooks_with_kwargs")
]


class Keeping(NamedTuple):
    """Where a forward pass runs, and what of its state need be copied for it to be run again."""

    device: torch.device
    copied: Container[int]  # the ids of the tensors that it may write to. Others are not copied.
    constants: Constants
    scans: SharedScans


class _Held(NamedTuple):
    """A tensor as it was."""

    tensor: torch.Tensor  # itself, unless it has a history or was copied
    values: torch.Tensor  # which stay, if `.data` is assigned to
    requires_grad: bool
    version: int
    memory: int


class Setting:
    """Python's state within a stage's reach, the random state and torch's switches, now.

    Args:
        arguments: The stage's own, which `again` gives as they were.

    Attributes:
        inner: The stage and its descendants.
    """

    def __init__(self, module: nn.Module, arguments: Any, keeping: Keeping) -> None:
        device, copied, constants, self._scans = keeping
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
        tiny = _TINY
        self._arguments = copier.copy(arguments)
        copier.finish()
        self._state = copier.copies()
        self._state.variables.extend(hooks)
        self._random = RandomState(device, self._state.generators)
        self._autocast, self._kernels = autocast_state(device), _attention_kernels()

    @property
    def nbytes(self) -> int:
        """What it holds on the device, and copies again to be put back."""
        copies = (self._held[key].values for key in self._copies)
        return self._random.nbytes + nbytes_of(t for t in copies if t.device == self._device)

    @property
    def copies_weights(self) -> bool:
        """Whether the forward pass is known to write to a weight within reach."""
        return any(isinstance(self._held[key].tensor, nn.Parameter) for key in self._copies)

    def has(self, tensor: torch.Tensor) -> bool:
        """Whether it is one of those within reach, or a view of one, and so outlives the stage."""
        known = self._tensors.get(id(tensor))
        return (known is not None and known() is tensor) or memory_of(tensor) in self._memory

    def note_writes(self) -> None:
        """Follows the first run. What that has written to, another run must not write to again."""
        self._copies |= {key for key, held in self._held.items() if _is_changed(held)}

    def changed_name(self) -> str | None:
        """Gives a weight, buffer or attribute of the stage that has been written to since."""
        if not (changed := {key for key, held in self._held.items() if _is_changed(held)}):
            return None
        for own in (source.attributes for source in self._state.modules[: len(self.inner)]):
            for name, held in (*own["_parameters"].items(), *own["_buffers"].items(), *own.items()):
                # An activation that was left in an attribute is seldom read. The digest tells.
                if id(held) in changed and held.grad_fn is None:
                    return str(name)
        return None

    @contextmanager
    def again(self, *, has_hooks: bool) -> Iterator[Any]:
        """Goes back to it for a while, and gives the arguments. Nothing done meanwhile stays."""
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
            stack.callback(
                Lengths(self._state.constants).restore,
                lambda value: writers.of_contents(value) is not Writer.OTHER,
            )
            random_now = RandomState(self._device, self._random.generators)
            stack.callback(random_now.restore, writers.draws_alone)
            self._random.restore(writers.draws_alone)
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
        """An object that only a hook leads to, such as a trainer, is then left as it is."""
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
            own = detached(values, True)
        else:
            own = like(tensor, values, tensor.requires_grad) if is_copied else tensor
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
        return like(own, values.detach(), requires_grad) if own.is_leaf else detached(values, True)


def autocast_state(device: torch.device) -> tuple[tuple[str, bool, torch.dtype], ...]:
    """For the CPU and the device."""
    kinds = sorted({"cpu", device.type})
    return tuple((k, torch.is_autocast_enabled(k), torch.get_autocast_dtype(k)) for k in kinds)


def _is_changed(held: _Held) -> bool:
    return version_of(held.values) != held.version


def _attention_kernels() -> list[bool]:
    return [getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _KERNELS]


def _set_attention_kernels(states: list[bool]) -> None:
    for name, is_enabled in zip(_KERNELS, states, strict=True):
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(is_enabled)
