"""A training step in the memory of one stage, to measure each stage's backward pass.

A stage is run backward straight after it has run forward. The model goes on with a stub in its
place, so that what lies around the stages, such as the loss, runs forward and backward as ever.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from shoestring import Unsupported
from shoestring.torch._memory.meter import Mark
from shoestring.torch._memory.setting import cut_attributes
from shoestring.torch._memory.stages import Call
from shoestring.torch._memory.survey import Visit
from shoestring.torch._memory.tensors import (
    Outputs,
    detached,
    storages_of,
    tensors_in,
    tensors_within,
)


class Rehearsal:
    """A `Handler`. Its marks are pairs of a word and a stage's number in the chain.

    Attributes:
        outputs: The bytes that each stage gives.
        copies: Those of the copy of it that is held between "copied" and "done".
        gradients: Those that have come to each stub.
    """

    def __init__(self, visits: Sequence[Visit], mark: Mark) -> None:
        self.outputs: list[int] = []
        self.copies: list[int] = []
        self.gradients: dict[int, int] = {}
        self._visits, self._mark, self._calls = visits, mark, 0
        self._last = Outputs()
        self._inner: list[torch.Tensor] = []  # the true outputs of a call within a stage
        self._side_inputs: list[torch.Tensor] = []  # held, as they would be for recomputing

    def __call__(self, call: Call, _: Callable[[], Any]) -> Any:
        """Runs the call, and backward if it is its stage's last."""
        coming = self._visits[self._calls : self._calls + 2]
        if not coming or coming[0].module is not call.module:
            raise Unsupported("the model runs other stages each time that it is given the sample")
        self._calls += 1
        visit, *later = coming
        stage, ends = len(self.outputs), not (later and later[0].joins)
        if not visit.joins:
            self._mark(("start", stage))

        leaves, structure = pytree.tree_flatten(call.run(self._cut_off(call, visit.joins)))
        cut_attributes(call.module)  # such as a side loss, which the model may use later
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self._inner = [leaves[place] for place in places]
        is_live = [tensor.requires_grad for tensor in self._inner]
        leaves = [None if place in places else leaf for place, leaf in enumerate(leaves)]
        values = self._run_backward(stage) if ends else [t.detach() for t in self._inner]

        def arrive(nbytes: int) -> None:
            if ends:
                self.gradients[stage] = nbytes
                self._mark(("stub", stage))

        anchor = torch.empty(0, requires_grad=True)
        stubs = _Stub.apply(values, is_live, arrive, anchor, *tensors_in(call.leaves))
        for place, stub in zip(places, stubs, strict=True):
            leaves[place] = stub
        self._last = Outputs(leaves)
        return pytree.tree_unflatten(leaves, structure)

    def finish(self, result: Any) -> None:
        """Runs backward from the model's result, which stays alive as a caller's may."""
        try:
            _backward(_roots_of(result))
        except RuntimeError as error:
            if "through the graph a second time" not in str(error):
                raise
            raise Unsupported(
                "the model's result depends on a tensor that a stage has passed on by a hook or a "
                "list, or on an earlier step's graph; have the stage return that tensor"
            ) from error
        self._mark(("end", 0))
        self._side_inputs.clear()

    def _cut_off(self, call: Call, joins: bool) -> list[Any]:
        links, leaves = self._last.links(call.leaves), list(call.leaves)
        fresh: dict[int, torch.Tensor] = {}
        for place, leaf in enumerate(call.leaves):
            if joins and place in links:
                leaves[place] = self._inner[links[place]]
            elif isinstance(leaf, torch.Tensor):
                leaves[place] = fresh.setdefault(id(leaf), detached(leaf, leaf.requires_grad))
                self._side_inputs += [] if place in links else [leaf.detach()]
        self._inner = []
        return leaves

    def _run_backward(self, stage: int) -> list[torch.Tensor]:
        """Gives copies of the outputs, so that the originals are freed when they truly would be."""
        self._mark(("kept", stage))
        self.outputs.append(
            max(sum(storages_of(self._inner).values()), sum(t.nbytes for t in self._inner))
        )
        copies = [tensor.detach().clone() for tensor in self._inner]
        self.copies.append(sum(tensor.nbytes for tensor in copies))
        self._mark(("copied", stage))
        _backward(self._inner)
        self._mark(("done", stage))
        return copies


def _roots_of(result: Any) -> list[torch.Tensor]:
    """Gives its loss: one by that name, or its scalars if it starts with one. Else all of it."""
    loss = result.get("loss") if isinstance(result, dict) else getattr(result, "loss", None)
    live = [tensor for tensor in tensors_within(result) if tensor.requires_grad]
    scalars = [tensor for tensor in live if tensor.ndim == 0]
    return tensors_in(loss) or (scalars if live and live[0].ndim == 0 else live)


def _backward(tensors: list[torch.Tensor]) -> None:
    """Empties the list first."""
    live = [tensor for tensor in tensors if tensor.requires_grad]
    root = _Seed.apply(*live) if live else None
    del tensors[:], live
    if root is not None:
        with torch.autocast(root.device.type, enabled=False):
            root.backward()


def _layouts_of(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.empty_like(tensor, device="meta") for tensor in tensors]


def _ones(layout: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.ones_like(layout, device=device)


class _Seed(torch.autograd.Function):
    """Makes the gradients inside the backward pass, which then frees them once they are used."""

    @staticmethod
    def forward(context: Any, *tensors: torch.Tensor) -> torch.Tensor:
        """Gives a scalar."""
        context.layouts, context.devices = _layouts_of(tensors), [t.device for t in tensors]
        return torch.zeros((), device=tensors[0].device)

    @staticmethod
    def backward(context: Any, _: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Gives ones."""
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
        """Gives the values."""
        context.layouts, context.devices = _layouts_of(inputs), [t.device for t in inputs]
        context.arrive = arrive
        context.set_materialize_grads(False)
        dead = [value for value, live in zip(values, is_live, strict=True) if not live]
        context.mark_non_differentiable(*dead)
        return tuple(values)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """Gives ones."""
        context.arrive(sum(storages_of(tensors_in(gradients)).values()))
        inputs = zip(context.layouts, context.devices, context.needs_input_grad[3:], strict=True)
        return None, None, None, *(_ones(*like) if needed else None for *like, needed in inputs)
