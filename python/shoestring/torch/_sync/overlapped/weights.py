"""The trained parameters, as memory that the core can write to."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

import numpy as np
import numpy.typing as npt
import torch

from shoestring import Error, Unsupported
from shoestring._views import local
from shoestring.torch._sync.sites import largest_nbytes, largest_shard

Slab = tuple[int, int, int]  # a tensor's index, and the first and the count of some of its values

# The dtype in which the core sees each.
_SEEN_AS = {
    torch.float32: torch.float32,
    torch.float16: torch.float16,
    torch.bfloat16: torch.bfloat16,
    torch.float64: torch.float32,
}
_START_ANEW = "call finish() and close() before that, and make a new Sync afterwards"


class Weights:
    """The parameters that require a gradient now. Tied ones count once.

    The core sees this rank's shard of each, with zeros after it up to the size of the largest.

    Attributes:
        trained: Those, by name.
        frozen: The others.
        sizes: The number of values that the core sees of each.
    """

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        for name, parameter in parameters.items():
            _check_usable(name, parameter)
        self.trained = {name: own for name, own in parameters.items() if own.requires_grad}
        self.frozen = {name: own for name, own in parameters.items() if not own.requires_grad}
        self._listed, self._known = list(self.trained.values()), set(map(id, parameters.values()))
        self.sizes = [math.prod(largest_shard(own)) for own in self._listed]
        self.nbytes = largest_nbytes(self._listed)
        if not self.nbytes:
            raise Error("the model has no parameter that requires a gradient")

    def layout(self) -> list[tuple[str, str, tuple[int, ...]]]:
        """Gives the name, dtype and shape of each that is trained, for the core."""
        return [
            (name, str(_SEEN_AS[own.dtype]).removeprefix("torch."), largest_shard(own))
            for name, own in self.trained.items()
        ]

    def check_no_others(self, optimizer: torch.optim.Optimizer) -> None:
        """Raises if a parameter would now be trained on each rank apart."""
        for name, parameter in self.frozen.items():
            if parameter.requires_grad:
                raise Error(
                    f"{name!r} was frozen when Sync was made, and is no more; {_START_ANEW}"
                )
        if not self._known.issuperset(map(id, _parameters_in(optimizer))):
            raise Error(f"the optimizer has got new parameters since Sync was made; {_START_ANEW}")

    @contextmanager
    def opened(
        self, slabs: Sequence[Slab], writes: Literal["all", "changes", "nothing"] = "all"
    ) -> Iterator[list[npt.NDArray[np.uint8]]]:
        """Gives the bytes of each slab. Any that had to be copied are copied back afterwards.

        With "changes", a float64 value that the core leaves alone keeps its last bits.
        """
        shards = {index: local(self._listed[index]).detach() for index, _, _ in slabs}
        # A parameter that is not row-major, such as one in channels_last, is copied whole.
        rows = {index: shard.contiguous() for index, shard in shards.items()}
        places = [rows[index].view(-1)[first : first + count] for index, first, count in slabs]
        hosts = [_on_host(place, slab[2]) for place, slab in zip(places, slabs, strict=True)]
        yield [host.view(torch.uint8).numpy() for host in hosts]
        if writes == "nothing":
            return
        for place, host in zip(places, hosts, strict=True):
            if host is not place:
                new = host[: len(place)].to(place.device)
                is_kept = writes == "changes" and new.dtype != place.dtype
                place.copy_(place.where(place.to(new.dtype) == new, new) if is_kept else new)
        for index, shard in shards.items():
            if not shard.is_contiguous():
                shard.copy_(rows[index])
        # Autograd then refuses a graph that has saved the old values, as it does after any step.
        torch.autograd.graph.increment_version([self._listed[index] for index in shards])


def parameters_of(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> dict[str, torch.Tensor]:
    """Gives the model's, and any others that the optimizer has, such as those of a loss."""
    parameters: dict[str, torch.Tensor] = dict(model.named_parameters())
    known, optimized = set(map(id, parameters.values())), _parameters_in(optimizer)
    if known.isdisjoint(map(id, optimized)):
        raise Error("the optimizer has none of this model's parameters")
    others = [parameter for parameter in optimized if id(parameter) not in known]
    return parameters | {f"optimizer.{place}": own for place, own in enumerate(others)}


def _parameters_in(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _on_host(place: torch.Tensor, count: int) -> torch.Tensor:
    host = place.to("cpu", _SEEN_AS[place.dtype])
    return host if len(host) == count else torch.nn.functional.pad(host, (0, count - len(host)))


def _check_usable(name: str, parameter: torch.Tensor) -> None:
    if parameter.is_meta or isinstance(parameter, torch.nn.parameter.UninitializedTensorMixin):
        raise Unsupported(f"parameter {name!r} has no values yet; load or run the model first")
    if hasattr(parameter, "_fsdp_flattened"):
        raise Unsupported(f"parameter {name!r} is under the first FSDP; use fully_shard")
    if parameter.requires_grad and (parameter.dtype not in _SEEN_AS or parameter.is_sparse):
        raise Unsupported(
            f"parameter {name!r} is {parameter.dtype}, not a dense real float of 16 bits or more"
        )
