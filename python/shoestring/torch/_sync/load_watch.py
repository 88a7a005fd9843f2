"""Noticing that weights were loaded after the ranks had agreed on theirs."""

from typing import Any

import torch

from shoestring import Error


class LoadWatch:
    """Notes a `load_state_dict` on any part of a model, until it is stopped."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._seen = False
        # A scripted module refuses the method, but runs the hook.
        register = torch.nn.Module.register_load_state_dict_post_hook
        self._hooks = [register(part, self) for part in model.modules()]

    def __call__(self, *_: object) -> None:
        self._seen = True

    def __getstate__(self) -> dict[str, Any]:
        return {}  # A copy of the model has a watch that nobody reads.

    def is_watching(self) -> bool:
        """Is true until `stop`."""
        return bool(self._hooks)

    def check(self, owner: str) -> None:
        """Raises if it has seen one."""
        if self._seen:
            raise Error(
                f"weights were loaded after {owner} was made, and would count as a local step; "
                "load them before you make it, or load its own state dict too"
            )

    def forget(self) -> None:
        """Is for a load that was part of the ranks' agreement, as in torchft's healing."""
        self._seen = False

    def stop(self) -> None:
        """Also forgets what it has seen."""
        self.forget()
        while self._hooks:
            self._hooks.pop().remove()
