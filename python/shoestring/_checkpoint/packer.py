"""Handing a checkpoint's plain bytes, tensors and manifest to the core."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeAlias

from shoestring import _core
from shoestring._checkpoint import bases, compressed
from shoestring._checkpoint.container import Located
from shoestring._checkpoint.containers import safetensors_files
from shoestring._checkpoint.contents import Contents, companion_name
from shoestring._checkpoint.inputs import NOTHING
from shoestring._checkpoint.manifest import File, Manifest, Placer, write_manifest
from shoestring._checkpoint.regions import Region, distinct, plain_pieces
from shoestring._checkpoint.report import Progress, listed
from shoestring._errors import WrongBase

_Part: TypeAlias = dict[str, Located]


class Packer:
    """Unless it is exact, unpacking is told to mend what depends on the tensors' values."""

    def __init__(
        self, new: Contents, old: Contents | None, writer: _core.CheckpointWriter, is_exact: bool
    ) -> None:
        self._new, self._old, self._writer, self._is_exact = new, old, writer, is_exact
        groups = new.groups()
        companions = {
            companion_name(key, n): x for key, group in groups.items() for n, x in group.items()
        }
        self._parts = (new.model_tensors(), companions)
        self._pairs = bases.pair_groups(groups, old) if old else {}
        self._bases: tuple[_Part | None, _Part | None] = (None, None)
        if old and new.model:
            old.require_model()
        if old:
            self._bases = (
                _like(old.model_tensors(), self._parts[0], new.is_list) if new.model else None,
                bases.companions_base(self._pairs, old) if companions else None,
            )

    def run(self, extras: dict[str, Any], progress: Progress | None) -> list[str | None]:
        """Writes the packet, and gives the name of each tensor's twin."""
        new, listing = self._new, self._new.listing
        plain = sum(listing.size_of(name) for name in listing.files if name not in new.containers)
        share = plain / max(sum(map(listing.size_of, listing.files)), 1)
        files, done = [], 0
        for file in self._add_files():
            files.append(file)
            if progress and file.path not in new.containers:
                done += file.size
                progress(share * done / max(plain, 1))
        folder = new.root.resolve().suffix if new.is_folder else None
        manifest = Manifest(files, folder, listing.folders, listing.links, self._pairs)

        (model, companions), (model_base, companions_base) = self._parts, self._bases
        count = max(len(model) + len(companions), 1)
        twins = self._writer.finish(
            write_manifest(manifest),
            bases.arrays_of(model, as_list=new.is_list),
            None if model_base is None else bases.arrays_of(model_base, as_list=new.is_list),
            bases.arrays_of(companions),
            None if companions_base is None else bases.arrays_of(companions_base),
            extras,
            (lambda tensors: progress(1 - (1 - share) * (1 - tensors / count)))
            if progress
            else None,
        )
        if progress:
            progress(1)
        return twins

    def notes_on_twins(self, twins: list[str | None]) -> list[str]:
        """Raises if the model has none at all."""
        if self._old is None:
            return []
        model = self._parts[0]
        known = self._bases[0] or {}
        if self._new.is_list:
            known = {str(position): located for position, located in enumerate(known.values())}
        own = twins[: len(model)]
        names = [name for name in model if not _core.is_extra_state(name)]
        if names and not any(own) and not known.keys() & model.keys():
            raise WrongBase(
                f"wrong base: {self._old.path} has no tensor name in common with "
                f"{self._new.path}, such as {names[0]!r}"
            )
        whole, resized = [], []
        parts = zip(
            self._parts, (known, self._bases[1] or {}), (own, twins[len(model) :]), strict=True
        )
        for tensors, base, found in parts:
            for (name, located), twin in zip(tensors.items(), found, strict=True):
                if twin is None and not _core.is_extra_state(name):
                    whole.append(repr(name))
                elif twin is not None and base[twin].region.shape != located.region.shape:
                    resized.append(repr(name))
        used = {known[twin].region for twin in own if twin is not None}
        unused = [repr(n) for n, x in known.items() if x.region not in used and n not in model]
        return [
            *listed("with no twin in the base, and packed whole", whole, most=5),
            *listed(
                "resized since the base, and packed against the part in common", resized, most=5
            ),
            *listed("only in the base", unused, most=5),
        ]

    def _add_files(self) -> Iterator[File]:
        new, old = self._new, self._old
        regions: dict[str, tuple[dict[int, Region], dict[int, Region]]] = defaultdict(
            lambda: ({}, {})
        )
        for part, tensors in enumerate(self._parts):
            for index, located in enumerate(tensors.values()):
                regions[located.container.path][part][index] = located.region
        placers = (Placer(), Placer())
        twins = bases.Twins(old.listing.files, is_folder=old.is_folder) if old else None
        names = list(self._parts[0])
        for name, mode in new.listing.files.items():
            if name in regions:
                yield self._add_container(name, mode, regions[name], placers, names)
                continue
            data, reference, known = new.map(name), None, NOTHING
            if old and twins:
                twin = twins.find(name if new.is_folder or old.is_folder else "")
                reference, known = bases.reference_for(data, old, twin)
            self._writer.add_blob([data], known)
            new.release(name)
            if old and reference:
                old.release(reference.path)
            yield File(name, len(data), mode, reference=reference)

    def _add_container(
        self,
        name: str,
        mode: int,
        regions: tuple[dict[int, Region], dict[int, Region]],
        placers: tuple[Placer, Placer],
        names: list[str],
    ) -> File:
        container = self._new.containers[name]
        data, found = container.data, container.found
        model, companions = map(distinct, regions)
        is_primed = found.kind == "safetensors" and bool(model)
        layouts = {names[i]: r.layout for i, r in model.items()}
        primer = safetensors_files.primer(layouts) if is_primed else NOTHING
        self._writer.add_blob(plain_pieces(data, [*model.values(), *companions.values()]), primer)

        wrapped_size = None
        if container.methods and self._is_exact:
            original = self._new.map(name)
            self._writer.add_blob([compressed.wrapping_of(original, data)], NOTHING)
            wrapped_size = len(original)
        return File(
            name,
            len(data),
            mode,
            (placers[0].places(model), placers[1].places(companions)),
            is_primed,
            archives=[] if self._is_exact else found.archives,
            methods=[] if self._is_exact else container.methods,
            wrapped_size=wrapped_size,
        )


def _like(base: _Part, model: _Part, is_list: bool) -> _Part:
    """Gives a base that is a saved list the names that the model has for one."""
    prefix = "arr_" if any(name.startswith("arr_") for name in model) else ""
    if not is_list and all(name.removeprefix("arr_").isdecimal() for name in [*base, *model]):
        return {prefix + name.removeprefix("arr_"): located for name, located in base.items()}
    return bases.in_form_of(base, is_list=is_list)
