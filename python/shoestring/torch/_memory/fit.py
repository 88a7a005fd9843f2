"""`fit_memory`, and the forward pass that it gives a model."""

import inspect
import types
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shoestring import BudgetTooSmall, Error, Unsupported
from shoestring._arguments import size
from shoestring.torch._memory.arguments import Shapes, describe_arguments, describe_tensor
from shoestring.torch._memory.data_access import intercept_data_access
from shoestring.torch._memory.head.deferring import Head, deferring, find_head, stages_without
from shoestring.torch._memory.measuring.measurer import Measurer
from shoestring.torch._memory.plan_cache import PlanCache
from shoestring.torch._memory.plans import FittedPlan
from shoestring.torch._memory.predicting import Predictor
from shoestring.torch._memory.recomputing.stage_state import CaptureOptions, autocast_state
from shoestring.torch._memory.recomputing.step import Step
from shoestring.torch._memory.sharding import check_stages
from shoestring.torch._memory.stages import find_blocks, resolve_stages
from shoestring.torch._memory.state.constants import Constants
from shoestring.torch._memory.state.modules import modules_in, state_in, weights_in, weights_of
from shoestring.torch._memory.state.reachable import ReachableState, global_hooks
from shoestring.torch._memory.state.signals import ALL_SIGNALS, intercept_signals
from shoestring.torch._memory.state.snapshot import Snapshot
from shoestring.torch._memory.state.writers import SharedScans
from shoestring.torch._memory.tensors import tensors_within

_ATTEMPTS = 4  # at a forward pass whose sizes outgrow its plan

_Model = TypeVar("_Model", bound=nn.Module)


def fit_memory(
    model: _Model,
    sample: Any,
    budget: int | str | None,
    *,
    stages: Iterable[nn.Module | str] | None = None,
) -> _Model:
    """Keeps a training step's activations within a budget, by recomputing some of them.

    It measures the model on the sample, plans the fastest schedule that fits, and makes the model
    follow it. Losses, gradients and buffers stay the same, bit for bit, unless the plan runs the
    output head and its cross-entropy in chunks. That changes the order of their sums.

    `model.memory_plan` is then the `shoestring.recompute.Plan` that was last followed. Under DDP it
    is on `model.module`. To undo it all, run `del model.forward, model.memory_plan`.

    Args:
        model: The model, in the mode that you will train it in. It may be wrapped in DDP,
            or sharded by FSDP2.
        sample: A batch as the model takes it: a tensor, a tuple of arguments, or a mapping of
            keyword arguments. Give one of your largest shape, from which other shapes' sizes
            are worked out.
        budget: The most memory that a step may allocate, in bytes or like "2GB". It does not cover
            weights, their gradients or optimizer state. With None, the model is only measured.
        stages: The modules that may be recomputed, or their names. They must run one after another.
            By default they are the layers of an `nn.Sequential`, or the model's repeated blocks.

    Returns:
        The same model, changed in place. Its names and its state dict are as they were.

    Raises:
        BudgetTooSmall: No plan fits. Its `minimum` is the least budget that works, and the model is
            unchanged.
        Unsupported: The model has lazy modules, has its own gradient checkpointing on, or does
            something else that cannot be recomputed safely.

    Examples:
        >>> import shoestring.torch, torch
        >>> from torch import nn
        >>> model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(16)))
        >>> batch = torch.ones(256, 64)
        >>> model = shoestring.torch.fit_memory(model, batch, budget="1MB")
        >>> model(batch).sum().backward()  # and train as before
        >>> model.memory_plan.peak <= 1_000_000
        True
    """
    inner, forward = _unplanned(model, budget, stages)
    args = sample if isinstance(sample, tuple) else () if isinstance(sample, Mapping) else (sample,)
    forward.find_plan(
        args, forward.add_default_kwargs(args, sample if isinstance(sample, Mapping) else {})
    )
    inner.forward = forward
    return model


@contextmanager
def fitted(model: nn.Module, budget: int) -> Iterator[None]:
    """Is `fit_memory` for the length of a block. The model's first call serves as the sample."""
    inner, forward = _unplanned(model, budget, None)
    own, inner.forward = vars(inner).get("forward"), forward
    try:
        yield
    finally:
        del inner.forward
        if own:
            inner.forward = own


def _unplanned(
    model: nn.Module, budget: int | str | None, stages: Iterable[nn.Module | str] | None
) -> "tuple[nn.Module, _FittedForward]":
    if not hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"):
        raise Unsupported(f"torch {torch.__version__} is too old for fit_memory; use 2.10 or later")
    inner = model.module if isinstance(model, DistributedDataParallel) else model
    if not isinstance(inner, nn.Module):
        raise Error(f"expected a torch.nn.Module, not {type(model).__name__}")
    if any(map(nn.parameter.is_lazy, chain(inner.parameters(), inner.buffers()))):
        raise Unsupported("the model has lazy modules; run it once first")
    if any(vars(module).get("gradient_checkpointing") is True for module in inner.modules()):
        raise Unsupported("the model checkpoints itself; call gradient_checkpointing_disable()")
    nbytes = None if budget is None else size("budget", budget)
    modules = find_blocks(inner) if stages is None else (resolve_stages(inner, stages), [])
    check_stages(inner, modules[0])
    return inner, _FittedForward(inner, nbytes, *modules)


class _FittedForward:
    """Replaces the model's `forward`. Unlike a closure, it is copied and pickled with the model."""

    def __init__(
        self, model: nn.Module, budget: int | None, blocks: list[nn.Module], others: list[nn.Module]
    ) -> None:
        self._model, self._budget, self._blocks, self._others = model, budget, blocks, others
        own = vars(model).get("forward")
        self._own_forward: Any = own._own_forward if isinstance(own, _FittedForward) else own
        self._predictors: dict[Hashable, Predictor] = {}  # for each kind of call
        self._plans: dict[tuple[Predictor, Shapes], PlanCache] = {}
        self._constants: dict[Hashable, Constants] = {}  # for each choice of training modes

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or _is_being_traced():
            return self.__wrapped__(*args, **kwargs)
        kwargs = self.add_default_kwargs(args, kwargs)
        forward = partial(self.__wrapped__, *args, **kwargs)
        outgrown: list[FittedPlan] = []
        while len(outgrown) < _ATTEMPTS:
            try:
                fitted, device = self.find_plan(args, kwargs, outgrown)
            except BudgetTooSmall as error:
                cause = f"this call of the model does not fit the budget for activations: {error}"
                if kwargs.get("attention_mask") is not None:
                    cause += ". Padding can take more memory, so let the sample have some"
                raise BudgetTooSmall(cause, error.minimum) from None
            if self._budget is None:
                return forward()
            if result := self._attempt(forward, fitted, device):
                return result[0]
            outgrown.append(fitted)
        raise Unsupported(
            "the model's sizes grow each time that it is run on the same arguments and random "
            "state, so no plan can hold it to the budget"
        )

    @property
    def __wrapped__(self) -> Any:
        """The model's own `forward`. Trainers read its signature to pick a data set's columns."""
        return self._own_forward or types.MethodType(type(self._model).forward, self._model)

    @property
    def __code__(self) -> Any:
        """The code of the model's own `forward`, which `torch.export` asks for."""
        return self.__wrapped__.__code__

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_predictors": {}, "_plans": {}, "_constants": {}}

    def add_default_kwargs(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Adds `use_cache=False` for a Hugging Face model, as its own checkpointing does."""
        if getattr(getattr(self._model, "config", None), "use_cache", False):
            formals = inspect.signature(self.__wrapped__).parameters
            # PEFT's models pass it on among their other keywords.
            is_passed_on = hasattr(self._model, "peft_config") and "use_cache" not in formals
            if (is_passed_on or "use_cache" in [*formals][len(args) :]) and kwargs.get(
                "use_cache"
            ) is None:
                return {**kwargs, "use_cache": False}
        return dict(kwargs)

    def find_plan(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        outgrown: list[FittedPlan] | None = None,
    ) -> tuple[FittedPlan, torch.device]:
        """Gives a plan for these arguments and the model's device, and measures if it has no plan.

        `outgrown` lists the plans that this very call has already been too large for.
        """
        model = self._model
        modules = modules_in(model)
        first = next(model.parameters(), None)
        first = next(iter(tensors_within((args, kwargs))), None) if first is None else first
        device = torch.device("cpu") if first is None else first.device
        kinds, shapes, values = describe_arguments((args, kwargs))
        modes = tuple(module.training for module in modules)
        key = kinds, tuple(map(describe_tensor, weights_of(modules))), modes, autocast_state(device)
        predictor = self._predictors.setdefault(key, Predictor(model, self._budget))
        cache = self._plans.setdefault(
            (predictor, shapes), PlanCache(self._budget, self._blocks, self._others)
        )
        if (
            not cache.plans
            and self._budget is not None
            and (guess := predictor.predict(shapes, values))
        ):
            cache.plans.append(guess)
        if outgrown or (fitted := cache.find_known(values)) is None:
            stages, constants = (
                [*self._blocks, *self._others],
                self._constants.setdefault(modes, {}),
            )
            earlier = outgrown[-1].effects if outgrown else None
            arguments = model, self.__wrapped__, (args, kwargs), device, stages, constants
            fitted = cache.find_or_measure(
                lambda head: Measurer(*arguments, head, earlier),
                self._find_head(),
                values,
                outgrown or [],
            )
            was_mispredicted = any(each.is_predicted for each in outgrown or [])
            predictor.add(shapes, fitted, was_mispredicted=was_mispredicted)
        model.memory_plan = fitted.plan
        return fitted, device

    def _find_head(self) -> Head | None:
        """Gives the head that may run in chunks. Some stage must be left without it."""
        head = None if self._budget is None else find_head(self._model, self._budget)
        return head if stages_without(head, self._blocks) else None

    def _attempt(
        self, forward: "partial[Any]", fitted: FittedPlan, device: torch.device
    ) -> list[Any]:
        """Runs the forward pass under a plan, and gives its result in a list.

        If the sizes outgrow the plan, it undoes the pass and gives an empty list.
        """
        effects, constants = fitted.effects, fitted.constants
        copied = set(effects.find_writable(self._model))
        sample = tensors_within((forward.args, forward.keywords)) if effects.writes_sample else []
        saved = copied | {id(tensor) for tensor in sample if tensor.is_leaf}
        scans = SharedScans([self._model, self.__wrapped__, *global_hooks()])
        step = Step(self._model, fitted.schedule, CaptureOptions(device, copied, constants, scans))
        stages = {profile.module for profile in fitted.schedule.profiles}
        blocks = stages_without(fitted.head, self._blocks)
        guarded: set[int] = set()
        if effects.accessed is not None:
            own = {id(held[name]) for held, name in weights_in(self._model) + state_in(self._model)}
            guarded = own.difference(saved, effects.accessed.now())

        def listen(tensor: torch.Tensor, _: bool) -> None:
            if id(tensor) in guarded:  # It may be about to write to it, which was not measured.
                step.stop_as_outgrown()

        with intercept_signals() as handlers:
            snapshot = Snapshot(ReachableState(constants, forward, self._model), device, saved)
            try:
                with (
                    intercept_data_access(listen, effects.accessed is not None),
                    deferring(fitted.head),
                ):
                    result = step.run(forward, [*stages, *blocks])
            except BaseException as error:
                if not step.is_outgrown or isinstance(error, KeyboardInterrupt | SystemExit):
                    raise
            else:
                snapshot.update(constants)
                return [result]
            is_complete = snapshot.is_complete()
            with intercept_signals(delayed=ALL_SIGNALS):
                snapshot.restore(handlers)
        if effects.communicates or not is_complete:
            cause = "runs collectives" if effects.communicates else "has changed a tensor in place"
            raise Unsupported(
                "this call needs more memory than was measured, and cannot start again with "
                f"another plan, as the model {cause}; give fit_memory the largest sample"
            )
        return []


def _is_being_traced() -> bool:
    """Whether the model is being exported. An exported program cannot hold a plan."""
    return bool(torch.jit.is_tracing() or torch.compiler.is_exporting())
