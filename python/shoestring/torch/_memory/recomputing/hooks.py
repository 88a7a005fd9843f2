"""Tells whether a stage's forward hooks only observe, so that recomputing can leave them out.

A hook's effect on a file or a logger cannot be undone, and so should not happen twice.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from shoestring.torch._memory.state.randomness import RandomState
from shoestring.torch._memory.tensors import tensors_in, version_of

FORWARD_HOOKS = "_forward_pre_hooks", "_forward_hooks"


class HookMonitor:
    """Wraps each forward hook during a call's first run, and sees whether it changes anything."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.has_run = self._has_acted = False

    @property
    def only_observe(self) -> bool:
        """Whether hooks have run, and none has affected what the stage computes."""
        return self.has_run and not self._has_acted

    @contextmanager
    def monitoring_hooks(self, inner: list[nn.Module], saved: list[Any]) -> Iterator[None]:
        """Gives the context for the first run.

        Args:
            inner: The stage's descendants. The stage's own hooks run outside its `forward`, and so
                are never repeated.
            saved: A list that grows by one for each tensor that the call saves.
        """
        tables = [getattr(nn.modules.module, f"_global{name}") for name in FORWARD_HOOKS]
        tables += [own[name] for own in map(vars, inner) for name in FORWARD_HOOKS if own[name]]
        hooks = [(table, key, hook) for table in tables for key, hook in table.items()]
        for table, key, hook in hooks:
            table[key] = partial(self._call, hook, saved)
        try:
            yield
        finally:
            for table, key, hook in hooks:
                if key in table:
                    table[key] = hook

    def _call(
        self, hook: Callable[..., Any], saved: list[Any], module: nn.Module, *rest: Any
    ) -> Any:
        self.has_run = True
        if self._has_acted:
            return hook(module, *rest)
        random, count, before = (
            RandomState(self._device, ()),
            len(saved),
            _fingerprint(module, rest),
        )
        result = hook(module, *rest)
        is_same = (
            len(saved) == count and _fingerprint(module, rest) == before and random.is_current()
        )
        self._has_acted |= result is not None or not is_same
        return result


def _fingerprint(module: nn.Module, given: tuple[Any, ...]) -> list[Any]:
    """Gives a list that changes if a hook assigns an attribute or argument, or writes a tensor."""
    held = [*vars(module).values(), *module._parameters.values(), *module._buffers.values()]
    held += (value for part in given if isinstance(part, dict) for value in part.values())
    tensors = [value for value in held if isinstance(value, torch.Tensor)] + tensors_in(given)
    return [*map(id, held), *((id(tensor), version_of(tensor)) for tensor in tensors)]
