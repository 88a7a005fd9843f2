"""Storing tensors as another checkpoint is stored, for packets that have no manifest."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import BinaryIO

from shoestring._checkpoint.base.pairing import are_numbered, in_list_order
from shoestring._checkpoint.containers import compressed
from shoestring._checkpoint.containers.container import Container, Located
from shoestring._checkpoint.files.inputs import ByteArray, spool
from shoestring._checkpoint.files.regions import distinct_regions, plain_ranges
from shoestring._checkpoint.model.contents import Contents
from shoestring._checkpoint.model.weights import INDEX_SUFFIX
from shoestring._checkpoint.report import list_in_note
from shoestring._checkpoint.writing import formats
from shoestring._checkpoint.writing.assembly import FileParts, PlacedTensor
from shoestring._checkpoint.writing.sources import JoinedSource, Source
from shoestring._errors import Error
from shoestring._output import (
    NewFolder,
    check_folder_output,
    check_output,
    creating_folder,
    replacing,
)
from shoestring._packet import fingerprint


def wants_folder(output: Path, template: Contents | None) -> bool:
    """Whether the output is to be a folder."""
    return output.is_dir() or bool(
        template and template.is_folder and not formats.kind_named_by(output)
    )


def check_target(output: Path, template: Contents | None, keep: list[Path]) -> None:
    """Fails before any long work if nothing can be written there, or it would be a loss."""
    if wants_folder(output, template):
        check_folder_output(output)
        return
    check_output(output, keep=keep)
    check_outside(output, template)
    if not (template and not template.is_folder and template.path.suffix == output.suffix):
        formats.require_kind(output)


def check_outside(output: Path, base: Contents | None) -> None:
    """Refuses to write over a file in a base that is a folder."""
    is_inside = base and base.is_folder and output.resolve().is_relative_to(base.root.resolve())
    if is_inside and output.exists():
        raise Error(f"cannot write {output}: it is one of the inputs")


def write_like(
    output: Path,
    source: Source,
    template: Contents | None,
    template_name: str,
    verify: Callable[[], None],
) -> list[str]:
    """Copies the template with these tensors in place of its model's, as far as that fits.

    `verify` is called before the output counts. Returns notes on what was taken and lost.
    """
    names = _names_in(source, template.model_tensors()) if template and template.model else None
    model = template.model if template else []
    metadata = dict(item for each in model[::-1] for item in each.found.metadata.items())
    keys = [f"the metadata {key!r}" for key in metadata]
    others = [item for each in model for item in each.found.others]
    files = _other_files(template) if template else []

    def write_anew(file: BinaryIO, path: Path) -> list[str]:
        whole = JoinedSource(source)
        return (
            formats.write_tensors(file, path, whole, list(whole.layouts), metadata) + others + files
        )

    if wants_folder(output, template):
        with creating_folder(output) as folder:
            if template and names:
                _copy_folder(template, source, names, folder)
                lost = []
            else:
                lost = write_anew(folder.create("model.safetensors"), output / "model.safetensors")
            verify()
    else:
        with replacing(output) as file:
            if (
                names
                and len(model) == 1
                and formats.kind_named_by(output) in (None, model[0].found.kind)
            ):
                _copy_container(model[0], source, names, file)
                lost = files
            else:
                lost = write_anew(file, output)
            if template and output.exists() and output.samefile(template.path):
                _check_no_loss(output, source, template, lost, is_whole=names is not None)
            verify()
    unwritten = set(lost)
    taken = [item for item in keys + others + files if item not in unwritten]
    return [
        *list_in_note(f"taken from {template_name}", taken, most=20),
        *list_in_note(f"{output} lacks", lost, most=20),
    ]


def _names_in(source: Source, tensors: dict[str, Located]) -> dict[str, str] | None:
    """Gives the source's name for each of the template's tensors, if they can take its values."""
    if source.is_list:
        ordered = in_list_order(tensors, is_list=True)
        names = {name: str(position) for position, name in enumerate(ordered)}
    else:
        numbered = are_numbered(source.layouts)
        spelled = {name.removeprefix("arr_"): name for name in source.layouts} if numbered else {}
        names = {name: spelled.get(name.removeprefix("arr_"), name) for name in tensors}
    if any(source.layouts.get(names[name]) != x.region.layout for name, x in tensors.items()):
        return None
    return names if _keeps_ties(source, tensors, names) else None


def _keeps_ties(source: Source, tensors: dict[str, Located], names: dict[str, str]) -> bool:
    """Says whether what is one tensor in the template is so in the source, under all its names."""

    @cache
    def value_of(name: str) -> str:
        return fingerprint([source.read(name)])

    firsts = {(x.container.path, x.region): names[name] for name, x in tensors.items()}
    ties = ((firsts[x.container.path, x.region], names[name]) for name, x in tensors.items())
    if any(one != other and value_of(one) != value_of(other) for one, other in ties):
        return False
    further = source.layouts.keys() - set(names.values())
    layouts = {source.layouts[name] for name in further}
    known = {value_of(name) for name in names.values() if source.layouts[name] in layouts}
    return all(value_of(name) in known for name in further)


def _copy_folder(
    template: Contents, source: Source, names: dict[str, str], folder: NewFolder
) -> None:
    model = {container.path: container for container in template.model}
    folder.folders, folder.links = template.listing.folders, template.listing.links
    for name, mode in template.listing.files.items():
        if name in model:
            _copy_container(model[name], source, names, folder.create(name, mode))
        else:
            folder.create(name, mode).write(template.map(name).data)
            template.release(name)


def _copy_container(
    container: Container, source: Source, names: dict[str, str], file: BinaryIO
) -> None:
    data, regions = container.data, distinct_regions(container.found.tensors)

    def plain(take: Callable[[bytes | ByteArray], None]) -> None:
        for start, end in plain_ranges(len(data), regions.values()):
            take(data[start:end])

    tensors = [PlacedTensor(source, names[name], region) for name, region in regions.items()]
    parts = FileParts(len(data), plain, tensors, container.found.archives)
    if container.methods:
        compressed.compress(spool(parts.write), container.methods, file)
    else:
        parts.write(file)


def _check_no_loss(
    output: Path, source: Source, base: Contents, lost: list[str], *, is_whole: bool
) -> None:
    left_out = 0 if is_whole else len(base.model_tensors()) - len(source.layouts)
    if left_out > 0:
        raise Error(
            f"cannot write {output}: it is the base, and the packet lacks {left_out} of its "
            "tensors; `aggregate` writes a whole model"
        )
    if lost:
        raise Error(f"cannot write {output}: it is the base, which would lose {lost[0]}")


def _other_files(template: Contents) -> list[str]:
    model = {container.path for container in template.model}
    names = (name for name in template.listing.files if name not in model)
    return [f"the file {name!r}" for name in names if not name.endswith(INDEX_SUFFIX)]
