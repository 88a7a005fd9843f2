"""Lists the modules, weights and buffers of a model, fast enough for each step."""

from typing import Any

import torch

from shoestring.torch._memory.state.objects import own_attributes

# A module's own dict of parameters, buffers or attributes, and a name in it.
Location = tuple[dict[str, Any], str]


def modules_in(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Gives the module and its descendants, several times as fast as `nn.Module.modules`."""
    found, seen = [module], {id(module), id(None)}
    for outer in found:  # The list grows.
        for inner in outer._modules.values():
            if id(inner) not in seen:
                seen.add(id(inner))
                found.append(inner)
    return found


def weights_of(modules: list[torch.nn.Module]) -> list[torch.nn.Parameter]:
    """Gives the modules' own parameters. One that they share comes more than once."""
    return [held for own in modules for held in own._parameters.values() if held is not None]


def weights_in(module: torch.nn.Module) -> list[Location]:
    """Gives where the module and its descendants store their parameters."""
    owners = (inner._parameters for inner in modules_in(module))
    return [(owner, name) for owner in owners for name, held in owner.items() if held is not None]


def state_in(module: torch.nn.Module) -> list[Location]:
    """Gives where they store their buffers, and the tensor attributes that need no gradient."""
    places: list[Location] = []
    for inner in modules_in(module):
        own = vars(inner)
        buffers = own["_buffers"]
        places += [(buffers, name) for name, held in buffers.items() if held is not None]
        for name in own_attributes(own):
            if isinstance(own[name], torch.Tensor) and not own[name].requires_grad:
                places.append((own, name))
    return places
