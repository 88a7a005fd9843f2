"""Runs a training step in the memory of one stage, to measure each stage's backward pass.

Each stage runs backward straight after it has run forward. The model then goes on with a *stub*:
the stage's output values, tied to its inputs by a graph node that saves nothing. So the code around
the stages, such as the loss, runs forward and backward as usual.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from shoestring import Unsupported
from shoestring.torch._memory.interception import Call
from shoestring.torch._memory.measuring.allocations import Mark
from shoestring.torch._memory.profiles import CallProfile
from shoestring.torch._memory.state.constants import Constants
from shoestring.torch._memory.state.reachable import ReachableState
from shoestring.torch._memory.tensors import (
    LastOutputs,
    cut_history,
    nbytes_of,
    storages_of,
    tensors_in,
    tensors_within,
)


class StagewiseStep:
    """A `Handler` that runs such a step. Each mark is a word and a stage's number in the chain.

    A stage is marked "start" before its forward pass and "kept" after it, "copied" once its outputs
    are copied, "done" after its backward pass, and "stub" when a gradient gets to its stub.

    Attributes:
        outputs: The bytes of each stage's outputs.
        copies: The bytes of the copy of them that is held between "copied" and "done".
        gradients: The bytes of the gradients that have come to each stage's stub.
    """

    def __init__(self, profiles: Sequence[CallProfile], constants: Constants, mark: Mark) -> None:
        self.outputs: list[int] = []
        self.copies: list[int] = []
        self.gradients: dict[int, int] = {}
        self._profiles, self._mark, self._calls = profiles, mark, 0
        self._constants, self._last = constants, LastOutputs()
        self._inner: list[torch.Tensor] = []  # the last call's real outputs, which have a graph
        self._passed: list[torch.Tensor] = []  # what a stage has left in caches and attributes
        self._side_inputs: list[torch.Tensor] = []  # held, as a real step would hold them

    def __call__(self, call: Call) -> Any:
        """Runs the call and gives stubs. After a stage's last call, it runs that stage backward."""
        coming = self._profiles[self._calls : self._calls + 2]
        if not coming or coming[0].module is not call.module:
            raise Unsupported("the model runs other stages each time that it is given the sample")
        self._calls += 1
        profile, *later = coming
        stage, ends = len(self.outputs), not (later and later[0].joins)
        if not profile.joins:
            self._mark(("start", stage))

        leaves, structure, passed, inputs = self._run_detached(call, profile.joins)
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self._inner = [leaves[place] for place in places]
        numbers = {id(tensor): number for number, tensor in enumerate(self._inner)}
        held = set(map(id, passed))
        passed = [tensor for tensor in passed if id(tensor) not in numbers]
        is_live = [tensor.requires_grad for tensor in (*self._inner, *passed)]
        leaves = [None if place in places else leaf for place, leaf in enumerate(leaves)]
        self._passed += passed
        numbers |= {id(tensor): number for number, tensor in enumerate(passed, len(places))}
        # They are known by id from here on. Those that matter stay alive where the stage put them.
        numbers = {key: number for key, number in numbers.items() if key in held}
        values = self._run_backward(stage) if ends else [t.detach() for t in self._inner]
        values += [tensor.detach() for tensor in passed]

        def arrive(nbytes: int) -> None:
            if ends:
                self.gradients[stage] = nbytes
                self._mark(("stub", stage))

        anchor = torch.empty(0, requires_grad=True)
        stubs = _Stub.apply(values, is_live, arrive, anchor, *inputs)
        if numbers:
            reachable = ReachableState(self._constants, call.module, call.args, call.kwargs)
            reachable.replace(lambda t: stubs[numbers[id(t)]] if id(t) in numbers else t)
        for place, stub in zip(places, stubs, strict=False):
            leaves[place] = stub
        self._last = LastOutputs(leaves)
        return pytree.tree_unflatten(leaves, structure)

    def finish(self, result: Any) -> None:
        """Runs backward from the model's result. It stays alive, as a caller may hold it."""
        _backward(_roots_of(result))
        self._mark(("end", 0))
        self._side_inputs.clear()

    def _run_detached(
        self, call: Call, joins: bool
    ) -> tuple[list[Any], Any, list[torch.Tensor], list[torch.Tensor]]:
        """Runs the call on tensors that are cut off from the graph, wherever it finds them.

        Returns:
            The leaves of the result and their structure; the tensors with a history that the call
            has left elsewhere, such as in a cache; and the inputs that all of these depend on.
        """
        links = {id(call.leaves[p]): source for p, source in self._last.links(call.leaves).items()}
        given = set(map(id, call.leaves))
        cuts: dict[int, tuple[torch.Tensor, Any, torch.Tensor]] = {}  # with node and original

        def cut(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in links:
                self._side_inputs.append(tensor.detach())
            if joins and id(tensor) in links:
                own = self._inner[links[id(tensor)]]
            elif id(tensor) in given or tensor.grad_fn is not None:
                own = cut_history(tensor, tensor.requires_grad)
            else:
                return tensor
            cuts[id(own)] = own, own.grad_fn, tensor
            return own

        def is_cut(tensor: torch.Tensor) -> bool:
            return id(tensor) in cuts and tensor.grad_fn is cuts[id(tensor)][1]

        arguments: list[Any] = [call.args, dict(call.kwargs)]
        ReachableState(self._constants, arguments, call.module).replace(cut)
        self._inner = []
        leaves, structure = pytree.tree_flatten(call.forward(*arguments[0], **arguments[1]))

        reachable = ReachableState(self._constants, call.module, call.args, call.kwargs)
        originals = {id(original) for _, _, original in cuts.values()}
        fresh = (t for t in reachable.tensors if id(t) not in originals and not is_cut(t))
        passed = [tensor for tensor in fresh if tensor.grad_fn is not None]
        reachable.replace(lambda tensor: cuts[id(tensor)][2] if is_cut(tensor) else tensor)
        used = _nodes_behind(tensors_in(leaves) + passed)
        inputs = [t for _, node, t in cuts.values() if id(t) in given or node in used]
        return leaves, structure, passed, inputs

    def _run_backward(self, stage: int) -> list[torch.Tensor]:
        """Runs the stage backward, and gives copies of its outputs.

        The outputs themselves are then freed at the same point as in a real step.
        """
        self._mark(("kept", stage))
        self.outputs.append(max(sum(storages_of(self._inner).values()), nbytes_of(self._inner)))
        copies = [tensor.detach().clone() for tensor in self._inner]
        self.copies.append(nbytes_of(copies))
        self._mark(("copied", stage))
        self._inner += self._passed
        self._passed = []
        _backward(self._inner)
        self._mark(("done", stage))
        return copies


def _roots_of(result: Any) -> list[torch.Tensor]:
    """Guesses the tensors from which the user will start the backward pass.

    That is the result's `loss` if it has one. Otherwise, if the first tensor that needs a gradient
    is a scalar, it is all the scalars, and else all the tensors that need one.
    """
    loss = result.get("loss") if isinstance(result, dict) else getattr(result, "loss", None)
    live = [tensor for tensor in tensors_within(result) if tensor.requires_grad]
    scalars = [tensor for tensor in live if tensor.ndim == 0]
    return tensors_in(loss) or (scalars if live and live[0].ndim == 0 else live)


def _backward(tensors: list[torch.Tensor]) -> None:
    """Runs backward from the tensors, and leaves each `.grad` as it was.

    It empties the list first, so that the list does not keep the tensors alive.
    """
    live = [tensor for tensor in tensors if tensor.requires_grad]
    root = _OnesGradient.apply(*live) if live else None
    del tensors[:], live
    if root is None:
        return
    leaves = (node.variable for node in _nodes_behind([root]) if hasattr(node, "variable"))
    gradients = [(leaf, leaf.grad) for leaf in leaves]
    try:
        for leaf, _ in gradients:
            leaf.grad = None
        with torch.autocast(root.device.type, enabled=False):
            root.backward()
    except RuntimeError as error:
        if "through the graph a second time" not in str(error):
            raise
        raise Unsupported(
            "the model depends on a tensor that a stage has passed on by a way that fit_memory "
            "cannot follow, or on an earlier step's graph; have the stage return that tensor"
        ) from error
    finally:
        for leaf, gradient in gradients:
            leaf.grad = gradient


def _nodes_behind(tensors: list[torch.Tensor]) -> set[Any]:
    found, waiting = set(), [tensor.grad_fn for tensor in tensors]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


def _layouts_of(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.empty_like(tensor, device="meta") for tensor in tensors]


def _ones(layout: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.ones_like(layout, device=device)


class _OnesGradient(torch.autograd.Function):
    """Makes gradients of ones inside the backward pass, which frees them once they are used."""

    @staticmethod
    def forward(context: Any, *tensors: torch.Tensor) -> torch.Tensor:
        """Gives a scalar."""
        context.layouts, context.devices = _layouts_of(tensors), [t.device for t in tensors]
        return torch.zeros((), device=tensors[0].device)

    @staticmethod
    def backward(context: Any, _: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Gives ones for each tensor."""
        return tuple(map(_ones, context.layouts, context.devices))


class _Stub(torch.autograd.Function):
    """Ties values to inputs that they were not computed from."""

    @staticmethod
    def forward(
        context: Any,
        values: list[torch.Tensor],
        is_live: list[bool],
        arrive: Callable[[int], None],
        *inputs: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        """Gives the values. Only those that `is_live` marks need a gradient."""
        context.layouts, context.devices = _layouts_of(inputs), [t.device for t in inputs]
        context.arrive = arrive
        context.set_materialize_grads(False)
        dead = [value for value, live in zip(values, is_live, strict=True) if not live]
        context.mark_non_differentiable(*dead)
        return tuple(values)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """Tells `arrive` the bytes of the gradients, and gives ones for each input."""
        context.arrive(sum(storages_of(tensors_in(gradients)).values()))
        inputs = zip(context.layouts, context.devices, context.needs_input_grad[3:], strict=True)
        return None, None, None, *(_ones(*layout) if needed else None for *layout, needed in inputs)
