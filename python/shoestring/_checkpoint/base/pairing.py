"""Which of a base's tensors each part of a checkpoint is coded against.

`pair_with_base` decides that, and a packet's manifest keeps the decision. So a base may gain files
later.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, TypeVar

from shoestring import _core
from shoestring._arrays import to_core
from shoestring._checkpoint.base.path_matching import PathMatcher
from shoestring._checkpoint.containers.container import Container, Located
from shoestring._checkpoint.files.regions import Array, Layout
from shoestring._checkpoint.model import shards
from shoestring._checkpoint.model.contents import Contents, companion_name
from shoestring._checkpoint.model.weights import natural_order
from shoestring._errors import WrongBase

_Tensor = TypeVar("_Tensor")


class ShardSlice(NamedTuple):
    """What a shard is coded against: its box within one of the base's whole tensors."""

    whole: str
    box: shards.Box


# By the shards' names. Where it is None, the base is taken as it is, sharded or not.
ShardSlices: TypeAlias = dict[str, ShardSlice] | None


@dataclass(frozen=True)
class Pairing:
    """What a packet uses of its base."""

    model: list[str] | None = None  # the files of a base that is a folder
    groups: dict[str, str] = field(default_factory=dict)  # of companions, to those of the base
    model_cuts: ShardSlices = None
    companion_cuts: ShardSlices = None


def pair_with_base(new: Contents, old: Contents) -> Pairing:
    """Matches the new tensors with the base's, and sets `old.model` to the files that fit best."""
    model = new.model_tensors()
    old.model = _closest_model(new, old) if model else []
    known = old.all_groups() if (groups := new.groups()) else {}
    matches = PathMatcher(known)
    paired = {group: match for group in groups if (match := matches.find(group)) is not None}
    uncut = companions_base(Pairing(groups=paired), old)
    return Pairing(
        [container.path for container in old.model] if old.is_folder else None,
        paired,
        _slices_for(_layouts(model), _layouts(old.model_tensors())),
        _slices_for(_layouts(new.companions()), shards.layouts_of(uncut)),
    )


def models_to_try(pairing: Pairing, base: Contents) -> Iterator[list[Container]]:
    """Gives the files that the packet names, and then any others that could be the same model."""
    if pairing.model and (named := base.containers_at(pairing.model)):
        yield named
    yield from base.candidates()


def model_base(pairing: Pairing, base: Contents, *, is_list: bool) -> dict[str, Array]:
    """Gives the tensors of the base's model, in the order of a list if one is wanted."""
    tensors = in_list_order(base.model_tensors(), is_list=is_list)
    return _reshard({name: located.array for name, located in tensors.items()}, pairing.model_cuts)


def companions_base(pairing: Pairing, base: Contents) -> dict[str, Array]:
    """Gives the base's tensors that match companions, under the companions' names."""
    known = base.all_groups() if pairing.groups else {}
    for match in pairing.groups.values():
        if match not in known:
            raise WrongBase(f"wrong base: it lacks the tensors of {match or 'the file'!r}")
    arrays = {
        companion_name(group, name): located.array
        for group, match in pairing.groups.items()
        for name, located in known[match].items()
    }
    return _reshard(arrays, pairing.companion_cuts)


def view_for_core(arrays: Mapping[str, Array], *, is_list: bool = False) -> _core.Tensors:
    """Hands the arrays to the core without a copy, by name or as a list."""
    return to_core(list(arrays.values()) if is_list else arrays)


def in_list_order(tensors: dict[str, _Tensor], *, is_list: bool) -> dict[str, _Tensor]:
    """If a list is wanted, puts tensors in the order of their numbers, if they have them."""
    if is_list and are_numbered(tensors):
        return {name: tensors[name] for name in sorted(tensors, key=natural_order)}
    return tensors


def are_numbered(names: Iterable[str]) -> bool:
    """Whether these are the names of a saved list's tensors, such as "0" or "arr_0"."""
    return all(re.fullmatch(r"(arr_)?[0-9]+", name) for name in names)


def names_in_common(names: Iterable[str], others: Iterable[str]) -> int:
    """Counts the names whose last part is in both, as no wrapper or prefix changes that part."""
    endings = {_ending(name) for name in others}
    return sum(_ending(name) in endings for name in names)


def _ending(name: str) -> str:
    return name.partition("@")[0].rpartition(".")[2].removeprefix("arr_")


def _closest_model(new: Contents, old: Contents) -> list[Container]:
    """Gives the files that match the new model's, unless others have more of its tensors."""
    candidates = list(old.candidates())
    matches = PathMatcher(old.listing.files)
    own = old.containers_at(sorted({matches.find(each.path) or "" for each in new.model}))
    wider = (each for each in candidates if {x.path for x in each} >= {x.path for x in own})
    options = [next(wider, own), *candidates] if own else candidates
    if len(options) < 2:
        return options[0] if options else []
    names = new.model_tensors()

    def score(option: list[Container]) -> tuple[int, int]:
        known = old.model_tensors(option)
        return len(names.keys() & known.keys()), names_in_common(names, known)

    return max(options, key=score)


def _layouts(tensors: Mapping[str, Located]) -> dict[str, Layout]:
    return {name: located.region.layout for name, located in tensors.items()}


def _slices_for(new: dict[str, Layout], old: dict[str, Layout]) -> ShardSlices:
    sharded, known = shards.find_sharded(new), shards.find_sharded(old)
    if sharded == known:
        return None
    by_tail = {tail: name for name in old for tail in _without_prefixes(name)}
    cuts: dict[str, ShardSlice] = {}
    for name, (layout, boxes) in sharded.items():
        whole = next((tail for tail in _without_prefixes(name) if tail in old), by_tail.get(name))
        if whole is not None and len(old[whole].shape) == len(layout.shape):
            cuts |= {own: ShardSlice(whole, box) for own, box in boxes.items()}
    return cuts


def _without_prefixes(name: str) -> list[str]:
    """The name, and what each of a few prefixes such as "model." would leave of it."""
    return [name.split(".", count)[-1] for count in range(4)]


def _reshard(arrays: dict[str, Array], cuts: ShardSlices) -> dict[str, Array]:
    if cuts is None:
        return arrays
    wholes = shards.joined(arrays)
    for whole, box in cuts.values():
        if whole not in wholes or wholes[whole].ndim != len(box.shape):
            raise WrongBase(f"wrong base: it lacks tensor {whole!r} of {len(box.shape)} axes")
    cut = {whole for whole, _ in cuts.values()}
    kept = {name: array for name, array in wholes.items() if name not in cut}
    return kept | {name: wholes[whole][box.slices] for name, (whole, box) in cuts.items()}
