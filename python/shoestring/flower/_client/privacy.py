"""Noticing differential privacy, and packing so that its bound on an update still holds."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import shoestring
from shoestring.flower._wire.records import Tensors
from shoestring.flower._wire.tensors import gap

_FLOWERS_MODS = ("mod.centraldp_mods", "mod.localdp_mod")  # how their modules' names end
_NOISE = ("noise_multiplier", "weight_noise_multiplier")  # Flower's attribute, and FL4Health's


def is_private(strategy: Any, configs: Iterable[Mapping[str, Any]]) -> bool:
    """Whether the strategy, or one that it holds, adds noise or has nodes clip their updates.

    A "clipping_norm" in the config alone does not tell, as an app may have its own for gradients.
    """
    layers = [strategy]
    for layer in layers:  # It grows by the strategies that a layer holds, under any name.
        held = vars(layer).values()
        layers += [s for s in held if hasattr(s, "aggregate_evaluate") and s not in layers]
    if any(hasattr(layer, name) for layer in layers for name in _NOISE):
        return True
    own = [getattr(layer, "clipping_norm", None) for layer in layers]
    norms = (config.get("clipping_norm") for config in configs)
    return any(isinstance(norm, int | float) and norm in own for norm in norms)


def holds_privacy_mod(app: Callable[..., Any]) -> bool:
    """Whether one of Flower's mods for privacy is in this chain of closures."""
    links: list[Any] = [app]
    for link in links:  # It grows.
        modules = [getattr(link, "__module__", ""), *(c.__module__ for c in type(link).__mro__)]
        if any(str(module).endswith(_FLOWERS_MODS) for module in modules):
            return True
        for cell in (link.__closure__ if inspect.isfunction(link) else None) or ():
            with suppress(ValueError):  # The cell is empty.
                held = cell.cell_contents
                if callable(held) and not any(held is known for known in links):
                    links.append(held)
    return False


def is_inside_privacy_mod() -> bool:
    """Whether one of Flower's mods for privacy is among the callers."""
    frame = inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).endswith(_FLOWERS_MODS):
            return True
        frame = frame.f_back
    return False


def pack_no_longer(twins: Tensors, base: Tensors, **options: Any) -> bytes:
    """As `shoestring.pack`, but the decoded update is no longer than the true one.

    So whatever bound the node has clipped to holds for what leaves it. Rounding alone can make an
    update longer.
    """
    limit, scale, scaled = gap(twins, base), 1.0, twins
    for margin in (0.002, 0.02, 0.1, 0.5, 1.0):  # The last leaves no update at all.
        packet = shoestring.pack(scaled, base, **options)
        if (decoded := gap(shoestring.unpack(packet, base), base)) <= limit:
            return packet
        scale *= (1 - margin) * limit / decoded
        scaled = {name: start + scale * (twins[name] - start) for name, start in base.items()}
    return shoestring.pack(scaled, base, **options)
