"""Which of a base's tensors each part of a checkpoint is coded against.

`pair` decides that, and a packet's manifest keeps the decision. So a base may gain files later.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, TypeVar

from shoestring import _core
from shoestring._arrays import to_core
from shoestring._checkpoint import shards
from shoestring._checkpoint.container import Container, Located
from shoestring._checkpoint.contents import Contents, companion_name
from shoestring._checkpoint.paths import PathTwins
from shoestring._checkpoint.regions import Array, Layout
from shoestring._checkpoint.weights import natural_order
from shoestring._errors import WrongBase

_Tensor = TypeVar("_Tensor")


class Cut(NamedTuple):
    """A shard's twin: its box within one of the base's whole tensors, as far as that reaches."""

    whole: str
    box: shards.Box


# By the shards' names. Where it is None, the base is taken as it is, sharded or not.
Cuts: TypeAlias = dict[str, Cut] | None


@dataclass(frozen=True)
class Pairing:
    """What a packet uses of its base."""

    model: list[str] | None = None  # the files of a base that is a folder
    groups: dict[str, str] = field(default_factory=dict)  # of companions, to those of the base
    model_cuts: Cuts = None
    companion_cuts: Cuts = None


def pair(new: Contents, old: Contents) -> Pairing:
    """Also makes the set of files that suits the new model best the base's own."""
    model = new.model_tensors()
    old.model = _closest_model(new, old) if model else []
    known = old.all_groups() if (groups := new.groups()) else {}
    twins = PathTwins(known)
    paired = {group: twin for group in groups if (twin := twins.find(group)) is not None}
    uncut = companions_base(Pairing(groups=paired), old)
    return Pairing(
        [container.path for container in old.model] if old.is_folder else None,
        paired,
        _cuts(_layouts(model), _layouts(old.model_tensors())),
        _cuts(_layouts(new.companions()), shards.layouts_of(uncut)),
    )


def models_to_try(pairing: Pairing, base: Contents) -> Iterator[list[Container]]:
    """Gives the files that the packet names, and then any others that could be the same model."""
    if pairing.model and (named := base.containers_at(pairing.model)):
        yield named
    yield from base.candidates()


def model_base(pairing: Pairing, base: Contents, *, is_list: bool) -> dict[str, Array]:
    """Gives the tensors of the base's model, in the order of a list if one is wanted."""
    tensors = in_form_of(base.model_tensors(), is_list=is_list)
    return _recut({name: located.array for name, located in tensors.items()}, pairing.model_cuts)


def companions_base(pairing: Pairing, base: Contents) -> dict[str, Array]:
    """Gives the companions' twins, under the names that they have in the packet."""
    known = base.all_groups() if pairing.groups else {}
    for twin in pairing.groups.values():
        if twin not in known:
            raise WrongBase(f"wrong base: it lacks the tensors of {twin or 'the file'!r}")
    arrays = {
        companion_name(group, name): located.array
        for group, twin in pairing.groups.items()
        for name, located in known[twin].items()
    }
    return _recut(arrays, pairing.companion_cuts)


def for_core(arrays: Mapping[str, Array], *, is_list: bool = False) -> _core.Tensors:
    """Views them."""
    return to_core(list(arrays.values()) if is_list else arrays)


def in_form_of(tensors: dict[str, _Tensor], *, is_list: bool) -> dict[str, _Tensor]:
    """If a list is wanted, puts tensors in the order of their numbers, if they have them."""
    if is_list and are_numbered(tensors):
        return {name: tensors[name] for name in sorted(tensors, key=natural_order)}
    return tensors


def are_numbered(names: Iterable[str]) -> bool:
    """Says whether they are those of a saved list."""
    return all(re.fullmatch(r"(arr_)?[0-9]+", name) for name in names)


def names_in_common(names: Iterable[str], others: Iterable[str]) -> int:
    """Counts by their last parts, which no wrapper or prefix changes."""
    endings = {_ending(name) for name in others}
    return sum(_ending(name) in endings for name in names)


def _ending(name: str) -> str:
    return name.partition("@")[0].rpartition(".")[2].removeprefix("arr_")


def _closest_model(new: Contents, old: Contents) -> list[Container]:
    """The twins of the new model's files, unless another set has more of its tensors."""
    candidates = list(old.candidates())
    twins = PathTwins(old.listing.files)
    own = old.containers_at(sorted({twins.find(each.path) or "" for each in new.model}))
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


def _cuts(new: dict[str, Layout], old: dict[str, Layout]) -> Cuts:
    sharded, known = shards.find_sharded(new), shards.find_sharded(old)
    if sharded == known:
        return None
    by_tail = {tail: name for name in old for tail in _tails(name)}
    cuts: dict[str, Cut] = {}
    for name, (layout, boxes) in sharded.items():
        whole = next((tail for tail in _tails(name) if tail in old), by_tail.get(name))
        if whole is not None and len(old[whole].shape) == len(layout.shape):
            cuts |= {own: Cut(whole, box) for own, box in boxes.items()}
    return cuts


def _tails(name: str) -> list[str]:
    """The name, and what each of a few prefixes such as "model." would leave of it."""
    return [name.split(".", count)[-1] for count in range(4)]


def _recut(arrays: dict[str, Array], cuts: Cuts) -> dict[str, Array]:
    if cuts is None:
        return arrays
    wholes = shards.joined(arrays)
    for whole, box in cuts.values():
        if whole not in wholes or wholes[whole].ndim != len(box.shape):
            raise WrongBase(f"wrong base: it lacks tensor {whole!r} of {len(box.shape)} axes")
    cut = {whole for whole, _ in cuts.values()}
    kept = {name: array for name, array in wholes.items() if name not in cut}
    return kept | {name: wholes[whole][box.slices] for name, (whole, box) in cuts.items()}
