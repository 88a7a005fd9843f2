"""An optimizer's state among the tensors of a training checkpoint."""

import re
from collections.abc import Iterable
from pathlib import Path

from shoestring._cli.models.mapping import map_file
from shoestring._cli.terminal import say
from shoestring._packet import describe

_NAME = re.compile(r"^[^/]*optim[^/]*/|(^|/)state/\d+/", re.IGNORECASE)


def optimizer_state(names: Iterable[str]) -> list[str]:
    """Picks it out by its names."""
    return [name for name in names if _NAME.search(name)]


def warn_if_lossy(packet: Path, names: list[str]) -> None:
    """Takes the names of the packet's tensors, in order."""
    if not (state := set(optimizer_state(names))):
        return
    entries = zip(names, describe(map_file(packet), None, 1).entries, strict=True)
    if any(name in state and e.codec not in ("lossless", "raw", "tied") for name, e in entries):
        say(
            "warning: the optimizer's state is not exact. Second moments can come back as 0, so do "
            "not resume training with it; to resume, pack with no budget",
            stderr=True,
        )
