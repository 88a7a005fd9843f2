"""Telling which of a folder's files are its model."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

from shoestring import _core
from shoestring._arguments import text_of
from shoestring._checkpoint.containers.container import Container

INDEX_SUFFIX = ".index.json"
# The first of these that a folder has is its model, in the order that transformers tries.
USUAL_NAMES = (
    "model.safetensors",
    f"model.safetensors{INDEX_SUFFIX}",
    "pytorch_model.bin",
    f"pytorch_model.bin{INDEX_SUFFIX}",
    f"*.safetensors{INDEX_SUFFIX}",
    "*.safetensors",
    "*_model.bin",
)
_MOST_TIMES_SMALLER = 8


def without_name_clashes(containers: Iterable[Container | None]) -> list[Container]:
    """Takes each file that has tensors, unless an earlier one has one of their names."""
    model, taken = [], set[str]()
    for container in containers:
        if container and container.found.tensors and taken.isdisjoint(container.found.tensors):
            model.append(container)
            taken.update(container.found.tensors)
    return model


def is_too_small(model: list[Container], containers: Iterable[Container]) -> bool:
    """Says whether other weights are so much larger that these must be a stray head or the like."""
    largest = max((each.nbytes for each in containers if _may_be_weights(each)), default=0)
    return sum(each.nbytes for each in model) * _MOST_TIMES_SMALLER < largest


def likeliest_weights(containers: list[Container]) -> list[Container]:
    """For a folder with none of the usual names: files that share one folder and one extension.

    An optimizer's files and NumPy's are the last resort. Then the top of the folder goes first,
    then the larger file, and then the later step.
    """
    largest = max(filter(_may_be_weights, containers), key=lambda each: each.nbytes, default=None)
    sets = defaultdict(list)
    for container in containers:
        if container.found.tensors:
            path = PurePosixPath(container.path)
            is_state = _core.is_optimizer_state(f"{text_of(path)}/x")
            rank = (not is_state, _may_be_weights(container))
            sets[rank, f"{path.parent}/{path.suffix}"].append(container)
    if not sets:
        return []

    def order(key: tuple[tuple[bool, bool], str]) -> tuple[object, ...]:
        files = sets[key]
        is_top = "/" not in files[0].path and not is_too_small(files, [largest] if largest else [])
        return key[0], is_top, max(each.nbytes for each in files), natural_order(key[1])

    best = max(sets, key=order)
    files = sorted(sets[best], key=lambda each: natural_order(each.path))
    # A sharded checkpoint's files never clash, and keep the order of their ranks.
    return without_name_clashes(
        sorted(files, key=lambda x: 0 if x.found.kind == "shard" else -x.nbytes)
    )


def natural_order(name: str) -> list[tuple[int, str]]:
    """A key by which "step-900" comes before "step-1000"."""
    return [(len(part) * part.isdigit(), part) for part in re.split(r"(\d+)", name)]


def _may_be_weights(container: Container) -> bool:
    is_state = _core.is_optimizer_state(f"{text_of(container.path)}/x")
    return not is_state and container.found.kind not in ("npy", "npz")
