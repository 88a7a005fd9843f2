"""`fit_memory`, and the forward pass that it gives a model."""

import inspect
import types
from collections.abc import Hashable, Iterable, Mapping
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree

from shoestring import BudgetTooSmall, Error, Unsupported, recompute
from shoestring._arguments import size
from shoestring.torch._memory.measuring import Trial
from shoestring.torch._memory.setting import autocast_state
from shoestring.torch._memory.stages import blocks_in, intercepting, named_stages
from shoestring.torch._memory.step import Script, Step
from shoestring.torch._memory.survey import Visit
from shoestring.torch._memory.tensors import tensors_within

_Model = TypeVar("_Model", bound=nn.Module)


def fit_memory(
    model: _Model,
    sample: Any,
    budget: int | str | None,
    *,
    stages: Iterable[nn.Module | str] | None = None,
) -> _Model:
    """Makes the model recompute as little as keeps a training step's activations within a budget.

    It changes the model in place, and gives it back. `model.memory_plan` is then the
    `shoestring.recompute.Plan` that was last followed. Under DDP it is on `model.module`.

    Args:
        model: In the mode that it will be trained in.
        sample: A batch as the model takes it: a tensor, a tuple of arguments, or a mapping of
            keyword arguments. Inputs of another shape are measured when they first come.
        budget: In bytes or like "2GB". With None it only measures.
        stages: Modules that run one after another, or their names. By default they are the layers
            of an `nn.Sequential`, or the model's repeated blocks.

    Raises:
        BudgetTooSmall: Its `minimum` is the least that works. The model is unchanged.
    """
    inner = model.module if isinstance(model, DistributedDataParallel) else model
    if not isinstance(inner, nn.Module):
        raise Error(f"expected a torch.nn.Module, not {type(model).__name__}")
    if any(map(nn.parameter.is_lazy, chain(inner.parameters(), inner.buffers()))):
        raise Unsupported("the model has lazy modules; run it once first")
    if any(vars(module).get("gradient_checkpointing") is True for module in inner.modules()):
        raise Unsupported("the model checkpoints itself; call gradient_checkpointing_disable()")
    nbytes = 2**63 if budget is None else size("budget", budget)
    modules = blocks_in(inner) if stages is None else (named_stages(inner, stages), [])
    forward = _FittedForward(inner, nbytes, *modules)
    args = sample if isinstance(sample, tuple) else () if isinstance(sample, Mapping) else (sample,)
    forward.script_for(args, forward.completed(args, sample if isinstance(sample, Mapping) else {}))
    inner.forward = forward
    return model


class _FittedForward:
    """Stands as the model's `forward`. Unlike a closure, it is copied and pickled with it."""

    def __init__(
        self, model: nn.Module, budget: int, blocks: list[nn.Module], others: list[nn.Module]
    ) -> None:
        self._model, self._budget, self._blocks, self._others = model, budget, blocks, others
        own = vars(model).get("forward")
        self._own_forward: Any = own._own_forward if isinstance(own, _FittedForward) else own
        self._plans: dict[Hashable, tuple[recompute.Plan, Script, torch.device]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        kwargs = self.completed(args, kwargs)
        try:
            script, device = self.script_for(args, kwargs)
        except BudgetTooSmall as error:
            cause = f"this call differs from fit_memory's sample and does not fit: {error}"
            raise BudgetTooSmall(cause, error.minimum) from None
        stages = [visit.module for visit in script.visits] if script.later else []
        with intercepting(stages, Step(script, device)):
            return self.__wrapped__(*args, **kwargs)

    @property
    def __wrapped__(self) -> Any:
        """Gives `inspect.signature` the model's own, by which trainers pick their columns."""
        return self._own_forward or types.MethodType(type(self._model).forward, self._model)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plans": {}}

    def completed(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Turns a Hugging Face model's cache off unless it is asked for, as its own switch does."""
        if getattr(getattr(self._model, "config", None), "use_cache", False):
            names = list(inspect.signature(self.__wrapped__).parameters)
            if "use_cache" in names[len(args) :] and kwargs.get("use_cache") is None:
                return {**kwargs, "use_cache": False}
        return dict(kwargs)

    def script_for(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Script, torch.device]:
        """Measures and plans, unless it has for such arguments."""
        model, tensors = self._model, tensors_within((args, kwargs))
        first = next(chain(model.parameters(), tensors), None)
        device = torch.device("cpu") if first is None else first.device
        leaves, structure = pytree.tree_flatten((args, kwargs))
        key = (
            structure,
            tuple(map(_kind_of, chain(leaves, tensors, model.parameters()))),
            tuple(module.training for module in model.modules()),
            autocast_state(device),
        )
        if key not in self._plans:
            self._plans[key] = self._plan(Trial(model, self.__wrapped__, (args, kwargs), device))
        model.memory_plan, script, device = self._plans[key]
        return script, device

    def _plan(self, trial: Trial) -> tuple[recompute.Plan, Script, torch.device]:
        visits, readings = trial.survey([*self._blocks, *self._others])
        if (stages := self._stages_among(visits)) != {visit.module for visit in visits}:
            visits, readings = trial.survey(list(stages))
        plan = recompute.plan(trial.measure(visits, readings), self._budget)
        return plan, Script.of(plan.schedule, visits), trial.device

    def _stages_among(self, visits: list[Visit]) -> set[nn.Module]:
        """Gives the blocks, what runs between them, and what leads straight into the first."""
        blocks = set(self._blocks)
        calls = [call for call, visit in enumerate(visits) if visit.module in blocks]
        start, end = (calls[0], calls[-1] + 1) if calls else (0, 0)
        while start > 0 and visits[start].is_linked:
            start -= 1
        return {visit.module for visit in visits[start:end]}


def _kind_of(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.dtype, leaf.device, leaf.requires_grad
    return leaf if isinstance(leaf, bool | None) else type(leaf)
