"""The trained parameters, as memory that the core can write to."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import numpy.typing as npt
import torch

from shoestring import Error, Unsupported

Slab = tuple[int, int, int]  # a tensor's index, and the first and the count of some of its values

# The dtype in which the core sees each.
_SEEN_AS = {
    torch.float32: torch.float32,
    torch.float16: torch.float16,
    torch.bfloat16: torch.bfloat16,
    torch.float64: torch.float32,
}


class Weights:
    """The parameters that require a gradient now. Tied ones count once.

    Attributes:
        trained: Those, by name.
        frozen: The others.
    """

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        for name, parameter in parameters.items():
            _check_usable(name, parameter)
        self.trained = {name: own for name, own in parameters.items() if own.requires_grad}
        self.frozen = {name: own for name, own in parameters.items() if not own.requires_grad}
        self._listed = list(self.trained.values())
        self.values = sum(own.numel() for own in self._listed)
        self.nbytes = sum(own.nbytes for own in self._listed)
        if not self.values:
            raise Error("the model has no parameter that requires a gradient")

    def layout(self) -> list[tuple[str, str, tuple[int, ...]]]:
        """Gives the name, dtype and shape of each that is trained, for the core."""
        return [
            (name, str(_SEEN_AS[own.dtype]).removeprefix("torch."), tuple(own.shape))
            for name, own in self.trained.items()
        ]

    def check_still_frozen(self) -> None:
        """Raises if a parameter would now be trained on each rank apart."""
        for name, parameter in self.frozen.items():
            if parameter.requires_grad:
                raise Error(
                    f"{name!r} was frozen when Sync was made; call finish() and close() before you "
                    "unfreeze it, and make a new Sync afterwards"
                )

    @contextmanager
    def opened(self, slabs: Sequence[Slab]) -> Iterator[list[npt.NDArray[np.uint8]]]:
        """Gives the bytes of each slab. Any that had to be copied are copied back afterwards."""
        indices = {index for index, _, _ in slabs}
        # A parameter that is not row-major, such as one in channels_last, is copied whole.
        rows = {index: self._listed[index].detach().contiguous() for index in indices}
        places = [rows[index].view(-1)[first : first + count] for index, first, count in slabs]
        hosts = [place.to("cpu", _SEEN_AS[place.dtype]) for place in places]
        yield [host.view(torch.uint8).numpy() for host in hosts]
        for place, host in zip(places, hosts, strict=True):
            if host is not place:
                place.copy_(host)
        for index, copy in rows.items():
            if not (own := self._listed[index]).is_contiguous():
                own.detach().copy_(copy)
        # Autograd then refuses a graph that has saved the old values, as it does after any step.
        torch.autograd.graph.increment_version([self._listed[index] for index in indices])


def parameters_of(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> dict[str, torch.Tensor]:
    """Gives the model's, and any others that the optimizer has, such as those of a loss."""
    parameters: dict[str, torch.Tensor] = dict(model.named_parameters())
    known = {id(parameter) for parameter in parameters.values()}
    optimized = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if not any(id(parameter) in known for parameter in optimized):
        raise Error("the optimizer has none of this model's parameters")
    others = [parameter for parameter in optimized if id(parameter) not in known]
    return parameters | {f"optimizer.{place}": own for place, own in enumerate(others)}


def _check_usable(name: str, parameter: torch.Tensor) -> None:
    if parameter.is_meta or isinstance(parameter, torch.nn.parameter.UninitializedTensorMixin):
        raise Unsupported(f"parameter {name!r} has no values yet; load or run the model first")
    if hasattr(parameter, "device_mesh"):
        raise Unsupported(f"parameter {name!r} is sharded, and Sync needs whole ones")
    if parameter.requires_grad and (parameter.dtype not in _SEEN_AS or parameter.is_sparse):
        raise Unsupported(
            f"parameter {name!r} is {parameter.dtype}, not a dense real float of 16 bits or more"
        )
