"""From a file or a folder to a packet."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shoestring import _core
from shoestring._arguments import Effort, Roles, pack_options, to_extras, to_path
from shoestring._checkpoint.files.inputs import Inputs
from shoestring._checkpoint.files.listing import Exclusions, verify_listing
from shoestring._checkpoint.model.contents import Contents
from shoestring._checkpoint.packet.packer import Packer
from shoestring._checkpoint.report import PathReport, Progress, check_progress, list_in_note
from shoestring._checkpoint.writing import formats
from shoestring._errors import Error
from shoestring._output import check_output, is_temporary, replacing
from shoestring._policy import Policy, policy_to_core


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
    of tensors and nothing else. It prints nothing.

    Args:
        path: A checkpoint in any format. Nothing in it is executed.
        output: The packet file to write.
        base: An earlier checkpoint that the receiver holds too. Keep it, since the packet cannot be
            unpacked without it.
        max_bytes: A cap on the whole packet, in bytes or like "50MB".
        ratio: A cap of the bytes of all files' tensors divided by this.
        bits: A cap of this many bits for each element of those tensors.
        snr: As for `pack`.
        effort: As for `pack`.
        policy: As for `pack`.
        roles: As for `pack`.
        extras: As for `pack`.
        threads: As for `pack`.
        exclude: Shell patterns for what to leave out of a folder. One with no slash, such as
            "*.log", matches a name at any depth. One like "data/raw" matches a path from the top.
        progress: A function that is called with the share of the work that is done, from 0 to 1.
            It may be called on any thread.

    Returns:
        The files that were packed, the packet's size, and any notes.

    Raises:
        BudgetTooSmall: What must travel exactly exceeds the cap.
        WrongBase: The base has no tensor in common with the model.
        Error: An input changed during the call, or the output cannot be written.
        OSError: An input cannot be read.

    Examples:
        >>> import numpy as np, shoestring
        >>> np.savez("model.npz", w=np.random.default_rng(0).standard_normal((300, 200)))
        >>> shoestring.pack_path("model.npz", "model.shoe", max_bytes="50kB").packet_nbytes <= 50000
        True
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
    check_progress(progress)
    exclusions = Exclusions(_patterns(exclude))

    def skips(name: str) -> bool:
        return _is_output(name, source, target) or exclusions(name)

    with Inputs() as inputs:
        new = Contents(source, inputs, skips)
        if (ratio is not None or bits is not None) and not new.groups():
            new.require_model()  # or the cap would be 0
        old = Contents(base_path, inputs, is_base=True) if base_path else None
        with replacing(target) as file:
            packer = Packer(new, old, _core.CheckpointWriter(file.fileno(), options), is_exact)
            packer.run(to_extras(extras), progress)
            inputs.verify()
            if new.is_folder:
                verify_listing(new.root, new.listing, skips)
            notes = [*_notes_on_files(new, exclusions), *packer.notes_on_base()]
            size = os.fstat(file.fileno()).st_size
    sizes = {name: new.listing.size_of(name) for name in new.listing.files}
    return PathReport(sizes, new.listing.links, size, notes)


def _patterns(exclude: Any) -> list[str]:
    given = [exclude] if isinstance(exclude, str | os.PathLike) else exclude or []
    try:
        return [os.fsdecode(pattern) for pattern in given]
    except TypeError:
        raise Error(f"exclude must be a pattern or a list of them, not {exclude!r:.60}") from None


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
    """Says whether a path in the source is the packet itself, as it was or as it is written."""
    own = name.rpartition("/")[2]
    if own != target.name and not is_temporary(own):
        return False
    return (formats.root_of(source) / name).parent == target.resolve().parent


def _notes_on_files(new: Contents, exclusions: Exclusions) -> list[str]:
    listing = new.listing

    def quoted(names: Sequence[str] | Mapping[str, object]) -> list[str]:
        return [repr(name) for name in names]

    return [
        *list_in_note("left out", quoted(exclusions.left_out), most=20),
        *list_in_note("nothing matches the exclusion", quoted(exclusions.unused)),
        *list_in_note(
            "not packed, as they are pipes, sockets or devices", quoted(listing.special_files)
        ),
        *list_in_note(
            "links to files elsewhere, packed as those files",
            quoted(listing.followed_links),
            most=20,
        ),
        *list_in_note(
            "links that lead into the folder only where it lies now", quoted(listing.absolute_links)
        ),
        *list_in_note("links packed without what they lead to", quoted(listing.dangling_links)),
        *(f"{name!r} travels as plain bytes: {why}" for name, why in new.problems.items()),
    ]
