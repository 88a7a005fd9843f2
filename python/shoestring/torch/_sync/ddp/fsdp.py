"""The hook on a model under `fully_shard`, through FSDP's private parts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from shoestring import Error, Unsupported
from shoestring._views import is_sharded, local
from shoestring.torch._sync.ddp.backward import BackwardPass
from shoestring.torch._sync.ddp.feedback import GradientFeedback
from shoestring.torch._sync.replicas import Replicas
from shoestring.torch._sync.sites import cohorts_of, fsdp_modules, reshard


class ShardHook:
    """Averages each shard's gradients over the sites, at the end of a backward pass.

    FSDP's all-reduce hook says that a pass has reduced gradients. Its flat tensor is of no use,
    since that holds only the parameters which have had one, and a module may come twice.

    Attributes:
        parameters: Those that are trained.
        group: The ranks to average over.
    """

    def __init__(self, model: torch.nn.Module, group: dist.ProcessGroup | None) -> None:
        reshard(model)
        self._modules = fsdp_modules(model)
        self._states = list(dict.fromkeys(own._get_fsdp_state() for own in self._modules))
        self._groups = [each for state in self._states for each in state._fsdp_param_groups]
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if whole := [name for name, own in self.parameters.items() if not is_sharded(own)]:
            raise Unsupported(f"{whole[0]!r} is not under fully_shard; call that on the root too")
        if len(set(cohorts_of(self.parameters.values()))) > 1:
            raise Unsupported("the hook does not suit tensor parallelism; use Sync or DiLoCo")
        if any(each._all_reduce_hook for each in self._groups):
            raise Error("this model already has an all-reduce hook")
        self._replicas, self._has_reduced = Replicas(model, group), False
        self.group = self._replicas.group

    def install(self, feedback: GradientFeedback, new_pass: Callable[[], BackwardPass]) -> None:
        """HSDP calls a hook only after its own all-reduce, so that is stopped."""
        self._feedback, self._new_pass = feedback, new_pass
        self._sites = dist.get_world_size(self.group) if self._replicas.is_hsdp else 1
        self._replicas.stop_all_reduce()
        for module in self._modules:
            for group in module._get_fsdp_state()._fsdp_param_groups:
                module.set_all_reduce_hook(partial(self._on_reduced, group))
        # A callback of our own would also end each nested pass of reentrant checkpointing.
        for state in self._states:
            fsdps_own = state._root_post_backward_final_callback
            state._root_post_backward_final_callback = partial(self._end_pass, fsdps_own)

    def _on_reduced(self, group: Any, gradients: torch.Tensor) -> None:
        if group.gradient_divide_factor is not None:  # That is for the sum over all ranks.
            gradients.mul_(self._sites)
        if not self._has_reduced:
            self._has_reduced = True
            for name in self.parameters:
                self._feedback.before_accumulating(name)

    def _end_pass(self, fsdps_own: Callable[[], None]) -> None:
        """A model may have several roots, and the last of them ends the pass."""
        fsdps_own()
        has_more = any(each._state_ctx.post_backward_final_callback_queued for each in self._states)
        if self._has_reduced and not has_more:
            self._has_reduced = False
            self._average()

    @torch.no_grad()
    def _average(self) -> None:
        gradients = {
            name: torch.zeros_like(local(own)) if own.grad is None else local(own.grad)
            for name, own in self.parameters.items()
        }
        backward = self._new_pass()
        backward.add(gradients, is_last=True)
        backward.done.wait()
        for name, own in self.parameters.items():
            if own.grad is None and gradients[name].nan_to_num().any():
                raise Unsupported(
                    f"{name!r} has had a gradient at some sites only; call "
                    "set_reduce_scatter_unused_params(True) on the model"
                )
