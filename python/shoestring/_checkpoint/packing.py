"""From a file or a folder to a packet."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from shoestring import _core
from shoestring._arguments import Effort, Roles, pack_options, to_extras, to_path
from shoestring._checkpoint import bases, compressed, formats
from shoestring._checkpoint.containers import safetensors_files
from shoestring._checkpoint.contents import Contents, Located, companion_name
from shoestring._checkpoint.inputs import NOTHING, Inputs
from shoestring._checkpoint.listing import Exclusions, verify_listing
from shoestring._checkpoint.manifest import File, Manifest, Placer, write_manifest
from shoestring._checkpoint.regions import Region, distinct, plain_pieces
from shoestring._checkpoint.report import PathReport, Progress, listed
from shoestring._errors import Error, WrongBase
from shoestring._output import check_output, is_temporary, replacing
from shoestring._policy import Policy, policy_to_core

_Part: TypeAlias = dict[str, Located]


def pack_path(
    path: str | os.PathLike[str],
    output: str | os.PathLike[str],
    base: str | os.PathLike[str] | None = None,
    *,
    max_bytes: int | str | None = None,
    ratio: float | None = None,
    bits: float | None = None,
    snr: float | None = None,
    effort: Effort = "best",
    policy: Policy | str | None = None,
    roles: Roles | None = None,
    extras: Mapping[str, Any] | None = None,
    threads: int | None = None,
    exclude: str | Sequence[str] = (),
    progress: Progress | None = None,
) -> PathReport:
    """Packs any file or folder into a packet file, which is written whole or not at all.

    With no budget and no policy, `unpack_path` gives back every byte. A budget changes the values
    of tensors and nothing else. The arguments not listed here are those of `shoestring.pack`.

    Args:
        path: A checkpoint in any format. Nothing in it is executed.
        output: The packet to write.
        base: An earlier checkpoint that the receiver holds too.
        exclude: Shell patterns for what to leave out of a folder, such as "*.log" or "data/raw".
        progress: Is told the share of the work that is done, from 0 to 1, on any thread.

    Raises:
        BudgetTooSmall: What must travel exactly exceeds the cap.
        WrongBase: The base has no tensor in common with the model.
        Error: An input changed meanwhile, or the output cannot be written.
        OSError: An input cannot be read.
    """
    options = pack_options(
        max_bytes=max_bytes,
        ratio=ratio,
        bits=bits,
        snr=snr,
        effort=effort,
        roles=roles,
        policy=policy_to_core(policy),
        threads=threads,
    )
    is_exact = all(each is None for each in (max_bytes, ratio, bits, snr, policy))
    source, target = to_path("path", path), to_path("output", output)
    base_path = None if base is None else to_path("base", base)
    _check_target(target, source, base_path)
    exclusions = Exclusions([exclude] if isinstance(exclude, str) else list(exclude))

    def skips(name: str) -> bool:
        return _is_output(name, source, target) or exclusions(name)

    with Inputs() as inputs:
        new = Contents(source, inputs, skips)
        old = Contents(base_path, inputs, is_base=True) if base_path else None
        with replacing(target) as file:
            packer = _Packer(new, old, _core.CheckpointWriter(file.fileno(), options), is_exact)
            twins = packer.run(to_extras(extras), progress)
            inputs.verify()
            if new.is_folder:
                verify_listing(new.root, new.listing, skips)
            notes = [*_notes_on_files(new, exclusions), *packer.notes_on_twins(twins)]
            size = os.fstat(file.fileno()).st_size
    return PathReport(
        {n: new.listing.size_of(n) for n in new.listing.files}, new.listing.links, size, notes
    )


class _Packer:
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
            (lambda tensors: progress(share + (1 - share) * tensors / count)) if progress else None,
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
        primer = (
            safetensors_files.primer({names[i]: r.layout for i, r in model.items()})
            if is_primed
            else NOTHING
        )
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


def _check_target(target: Path, source: Path, base: Path | None) -> None:
    check_output(target, keep=(source, base))
    if not target.exists() or formats.is_packet(target):
        return
    if any(
        each and target.resolve().is_relative_to(formats.root_of(each)) for each in (source, base)
    ):
        raise Error(f"cannot write {target}: it is one of the inputs")
    if formats.kind_named_by(target):
        raise Error(f"cannot write {target}: a packet would replace what is named like a model")


def _is_output(name: str, source: Path, target: Path) -> bool:
    """Says whether this in the source folder is the packet itself, as it was or as it is written."""
    own = name.rpartition("/")[2]
    if own != target.name and not is_temporary(own):
        return False
    return (formats.root_of(source) / name).parent == target.resolve().parent


def _notes_on_files(new: Contents, exclusions: Exclusions) -> list[str]:
    listing = new.listing

    def quoted(names: Sequence[str] | Mapping[str, object]) -> list[str]:
        return [repr(name) for name in names]

    return [
        *listed("left out", quoted(exclusions.left_out), most=20),
        *listed("nothing matches the exclusion", quoted(exclusions.unused)),
        *listed("not packed, as they are pipes, sockets or devices", quoted(listing.specials)),
        *listed(
            "links to files elsewhere, packed as those files", quoted(listing.followed), most=20
        ),
        *listed("links packed without what they lead to", quoted(listing.strays)),
        *(f"{name!r} travels as plain bytes: {why}" for name, why in new.problems.items()),
    ]
