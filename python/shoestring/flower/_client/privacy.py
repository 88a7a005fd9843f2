"""Noticing differential privacy on a node, and packing so that its clipping bound still holds."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import shoestring
from shoestring._numerics import distance
from shoestring.flower._client.lossy_packet import LossyPacket, relative_error
from shoestring.flower._wire.tensors import Tensors

_FLOWERS_MODS = ("mod.centraldp_mods", "mod.localdp_mod")  # how their modules' names end


def holds_privacy_mod(app: Callable[..., Any]) -> bool:
    """Whether one of Flower's mods for privacy follows ours, in the app's chain of closures."""
    links: list[Any] = [app]
    for link in links:  # The list grows by the callables that each link holds.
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
    """Whether one of Flower's mods for privacy comes before ours, and so is among the callers."""
    frame = inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).endswith(_FLOWERS_MODS):
            return True
        frame = frame.f_back
    return False


def pack_within_norm(tensors: Tensors, base: Tensors, **options: Any) -> LossyPacket:
    """Packs so that the decoded update has no greater norm than the true one.

    So whatever bound the node has clipped to holds for what leaves it. Rounding alone can add to
    the norm, and then the update is scaled down and packed again. `options` go to `pack`.
    """
    limit, scale, scaled = distance(tensors, base), 1.0, tensors
    for margin in (0.002, 0.02, 0.1, 0.5, 1.0):  # The last leaves no update at all.
        packet = shoestring.pack(scaled, base, **options)
        decoded = shoestring.unpack(packet, base)
        if (norm := distance(decoded, base)) <= limit:
            return LossyPacket(packet, relative_error(tensors, decoded, base, options["roles"]))
        del decoded  # Packing again needs the memory.
        scale *= (1 - margin) * limit / norm
        scaled = {name: start + scale * (tensors[name] - start) for name, start in base.items()}
    return LossyPacket(shoestring.pack(scaled, base, **options), 1.0)
