"""The codecs that are compared, each from its own package."""

import importlib
from collections.abc import Iterator
from functools import partial

from rivals.coded import Rival

# A rival's name, its module here, and the arguments of that module's `sweep`.
_RIVALS: list[tuple[str, str, dict[str, object]]] = [
    ("shoestring, best", "ours", {"effort": "best"}),
    ("shoestring, fast", "ours", {"effort": "fast"}),
    ("NNCodec", "deepcabac", {}),
    ("NNCodec, rate-aware", "deepcabac", {"rate_weight": 1.5}),
    ("PowerSGD", "power_sgd", {}),
    ("top-k", "top_k", {}),
    ("hivemind", "hivemind_codecs", {}),
]


def installed() -> Iterator[Rival]:
    """Gives the rivals that can run, and names the others."""
    for name, module, options in _RIVALS:
        try:
            sweep = importlib.import_module(f"rivals.{module}").sweep
        except ImportError as error:
            print(f"{name} is missing: {error}\n")
        else:
            yield Rival(name, partial(sweep, **options))
