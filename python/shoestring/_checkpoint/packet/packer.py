"""Handing a checkpoint's plain bytes, tensors and manifest to the core."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from shoestring import _core
from shoestring._checkpoint.base.pairing import (
    Pairing,
    are_numbered,
    companions_base,
    model_base,
    names_in_common,
    pair_with_base,
    view_for_core,
)
from shoestring._checkpoint.base.path_matching import PathMatcher
from shoestring._checkpoint.base.references import reference_for
from shoestring._checkpoint.containers import compressed, safetensors_files
from shoestring._checkpoint.containers.container import Container, Located
from shoestring._checkpoint.files.inputs import NO_BYTES
from shoestring._checkpoint.files.regions import Array, Region, distinct_regions, plain_pieces
from shoestring._checkpoint.model.contents import Contents
from shoestring._checkpoint.packet.manifest import File, Manifest, PlaceCoder, write_manifest
from shoestring._checkpoint.report import Progress, list_in_note
from shoestring._errors import WrongBase


class _Part:
    """The model or its companions."""

    def __init__(self, tensors: dict[str, Located], *, is_list: bool = False) -> None:
        self.tensors, self.is_list = tensors, is_list
        self.names = list(tensors)
        self.base: dict[str, Array] | None = None
        self.matches: list[str | None] = []  # each tensor's name in the base, once it is packed
        self.place_coder = PlaceCoder()
        self.by_file: dict[str, dict[int, Region]] = defaultdict(dict)
        for index, located in enumerate(tensors.values()):
            self.by_file[located.container.path][index] = located.region

    def view_for_core(self) -> tuple[_core.Tensors, _core.Tensors | None]:
        arrays = {name: located.array for name, located in self.tensors.items()}
        base = None if self.base is None else view_for_core(self.base, is_list=self.is_list)
        return view_for_core(arrays, is_list=self.is_list), base

    def paired(self) -> Iterator[tuple[str, Located, Array | None]]:
        for (name, located), match in zip(self.tensors.items(), self.matches, strict=True):
            if not _core.is_extra_state(name):
                yield name, located, self.base[match] if self.base and match is not None else None


class Packer:
    """Writes one checkpoint to a packet.

    Args:
        is_exact: Whether every value travels exactly. If not, the manifest has unpacking compute
            anew what depends on the values: a zip's checksums and its compressed members.
    """

    def __init__(
        self, new: Contents, old: Contents | None, writer: _core.CheckpointWriter, is_exact: bool
    ) -> None:
        self._new, self._old, self._writer, self._is_exact = new, old, writer, is_exact
        self._model = _Part(new.model_tensors(), is_list=new.is_list)
        self._companions = _Part(new.companions())
        self._pairing = pair_with_base(new, old) if old else Pairing()
        self._files: list[File] = []
        # An empty base keeps tensors exact under a budget, which no base would not.
        if old and self._model.tensors and (old.model or not is_exact):
            known = model_base(self._pairing, old, is_list=new.is_list)
            self._model.base = _named_like(known, self._model)
        if old and self._companions.tensors:
            self._companions.base = companions_base(self._pairing, old)

    def run(self, extras: dict[str, Any], progress: Progress | None) -> None:
        """Writes the packet."""
        new, listing = self._new, self._new.listing
        total = max(sum(map(listing.size_of, listing.files)), 1)
        done = 0  # of the files with no tensors, which come first
        for file in self._add_files():
            self._files.append(file)
            if progress and not any(file.places):
                done += listing.size_of(file.path)
                progress(done / total)
        folder = new.root.resolve().suffix if new.is_folder else None
        manifest = Manifest(self._files, folder, listing.folders, listing.links, self._pairing)

        count = len(self._model.tensors) + len(self._companions.tensors)

        def count_tensors(finished: int) -> None:
            if progress:
                progress(1 - (1 - done / total) * (1 - finished / count))

        matches = self._writer.finish(
            write_manifest(manifest),
            *self._model.view_for_core(),
            *self._companions.view_for_core(),
            extras,
            count_tensors if progress else None,
        )
        self._model.matches = matches[: len(self._model.tensors)]
        self._companions.matches = matches[len(self._model.tensors) :]
        if progress:
            progress(1)

    def notes_on_base(self) -> list[str]:
        """Lists the tensors that differ in name or shape. Raises if the base was of no use."""
        if self._old is None:
            return []
        self._check_base_is_related(self._old)
        pairs = [*self._model.paired(), *self._companions.paired()]
        whole = [repr(name) for name, _, match in pairs if match is None]
        resized = [
            repr(n)
            for n, own, match in pairs
            if match is not None and match.shape != own.region.shape
        ]
        used = {match.ctypes.data for _, _, match in pairs if match is not None}
        unused = [
            repr(name)
            for name, array in (self._model.base or {}).items()
            if array.ctypes.data not in used and name not in self._model.tensors
        ]
        return [
            *list_in_note("with no twin in the base, and packed whole", whole, most=5),
            *list_in_note(
                "resized since the base, and packed against the part in common", resized, most=5
            ),
            *list_in_note("only in the base", unused, most=5),
        ]

    def _check_base_is_related(self, old: Contents) -> None:
        names = self._model.names
        is_used = any(
            [*self._model.matches, *self._companions.matches, *(x.reference for x in self._files)]
        )
        if is_used or not names or (old.is_folder and not old.model):
            return
        old.require_model()
        if not names_in_common(names, old.model_tensors()):
            raise WrongBase(
                f"wrong base: {old.path} has no tensor name in common with {self._new.path}, "
                f"such as {names[0]!r}"
            )

    def _add_files(self) -> Iterator[File]:
        new, old = self._new, self._old
        matches = PathMatcher(old.listing.files if old else ())
        for name, mode in new.listing.files.items():
            if name in self._model.by_file or name in self._companions.by_file:
                yield self._add_container(new.containers[name], mode)
                continue
            data, reference, known = new.map(name), None, NO_BYTES
            if old:
                match = matches.find(name) if new.is_folder or old.is_folder else old.path.name
                reference, known = reference_for(data, old, match)
            self._writer.add_blob([data], known)
            new.release(name)
            if old and reference:
                old.release(reference.path)
            yield File(name, len(data), mode, reference=reference)

    def _add_container(self, container: Container, mode: int) -> File:
        name, data, found = container.path, container.data, container.found
        model = distinct_regions(self._model.by_file.get(name, {}))
        companions = distinct_regions(self._companions.by_file.get(name, {}))
        uses_likely_header = found.kind == "safetensors" and bool(model)
        layouts = {self._model.names[index]: region.layout for index, region in model.items()}
        likely_header = safetensors_files.likely_header(layouts) if uses_likely_header else NO_BYTES
        self._writer.add_blob(
            plain_pieces(data, [*model.values(), *companions.values()]), likely_header
        )

        wrapped_size = None
        if container.methods and self._is_exact:
            original = self._new.map(name)
            self._writer.add_blob([compressed.wrapping_of(original, data)], NO_BYTES)
            wrapped_size = len(original)
        return File(
            name,
            len(data),
            mode,
            (
                self._model.place_coder.places(model),
                self._companions.place_coder.places(companions),
            ),
            uses_likely_header,
            archives=[] if self._is_exact else found.archives,
            methods=[] if self._is_exact else container.methods,
            wrapped_size=wrapped_size,
        )


def _named_like(base: dict[str, Array], model: _Part) -> dict[str, Array]:
    """Gives a base that is a list the names that the model has for one."""
    if not model.is_list and not are_numbered([*base, *model.names]):
        return base
    prefix = "arr_" if model.names[0].startswith("arr_") else ""
    if model.is_list:
        return {str(position): array for position, array in enumerate(base.values())}
    return {prefix + name.removeprefix("arr_"): array for name, array in base.items()}
