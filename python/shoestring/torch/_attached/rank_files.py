"""Each rank's own state, in a folder that goes with the host's checkpoint.

A host saves the first rank's optimizer alone. Gathering the others' would send more over the link
than all of the training does, so each rank writes a file of its own.
"""

import logging
import pickle
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial

from shoestring import Error
from shoestring._output import replacing
from shoestring._shards import region_of
from shoestring._views import is_sharded, local
from shoestring.torch._attached.run import Run, is_distributed
from shoestring.torch._saved import check_label, labelled
from shoestring.torch._shampoo.optimizer import Shampoo
from shoestring.torch._sync.gloo import GlooChannel
from shoestring.torch._sync.overlapped.sync import Sync

FOLDER = "shoestring"

_KIND, _PATTERN = "Attachment", "rank-*.pt"
_UNREADABLE = (OSError, EOFError, RuntimeError, ValueError, pickle.UnpicklingError)


def save_rank(folder: Path, run: Run | None, optimizer: Any) -> None:
    """Writes this rank's file whole. The first rank deletes others that an earlier run has left."""
    rank, ranks = _place()
    if ranks > 1:
        method, shampoo = run.method if run else None, _shampoo_in(optimizer)
        is_own = shampoo or isinstance(method, Sync)
        state = labelled(
            _KIND,
            ranks=ranks,
            weights=_checksums(optimizer),
            link=run.link if run else None,
            method=method.state_dict() if method else None,
            optimizer=(shampoo or optimizer).state_dict()["state"] if is_own else None,
        )
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(_path_of(folder, rank)) as file:
            torch.save(state, file)
    if rank == 0:
        current = {_path_of(folder, each) for each in range(ranks) if ranks > 1}
        for path in {*folder.glob(_PATTERN)} - current:
            path.unlink()


class SavedRanks:
    """What this rank needs of a checkpoint. All ranks read at the same point, and raise alike.

    That is its own file, or the files of all old ranks if their number was another. It is nothing
    if the checkpoint was saved without shoestring.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: list[dict[str, Any]] = []
        self._has_moved, failure = False, ""
        try:
            self._read(folder)
        except Error as error:
            failure = str(error)
        reports = _gather(failure or ("" if self._files else "?"))
        if failures := [report for report in reports if report not in ("", "?")]:
            raise Error(failures[0])
        if len(set(reports)) > 1:
            raise Error(f"rank {reports.index('?')} finds no file in {folder}, but others do")

    def lending_blocks(self, optimizer: Any) -> AbstractContextManager[Any]:
        """Meanwhile a Shampoo adds its own blocks to the first rank's, which the host loads."""

        def add_blocks(_: object, state: dict[str, Any]) -> dict[str, Any]:
            blocks = defaultdict[int, dict[str, Any]](dict)
            for each in (*(file["optimizer"] or {} for file in self._files), state["state"]):
                for index, own in each.items():
                    blocks[index] |= own
            return state | {"state": dict(blocks)}

        shampoo = _shampoo_in(optimizer)
        return shampoo.register_load_state_dict_pre_hook(add_blocks) if shampoo else nullcontext()

    def resume(self, run: Run, prepared: torch.nn.Module, optimizer: Any, scaler: Any) -> None:
        """Is `Run.start`, for after the host's own loading."""
        self._check_weights(optimizer)
        run.start(prepared, optimizer, scaler)
        self._restore(run, optimizer)

    def _check_weights(self, optimizer: Any) -> None:
        """Drops the files unless they were saved with the weights that the host has now loaded."""
        if not self._files:
            return
        loaded = _checksums(optimizer)
        if any(_gather("stale" if any(file["weights"] != loaded for file in self._files) else "")):
            message = "%s was saved with other weights than the checkpoint has, and is left out"
            logging.getLogger("shoestring").warning(message, self._folder)
            self._files = []

    def _restore(self, run: Run, optimizer: Any) -> None:
        """On another number of ranks, the host's optimizer state stays."""
        if not self._files:
            return
        methods = [file["method"] for file in self._files if file["method"]]
        run.load(_by_site(methods) if self._has_moved else methods, self._files[0]["link"])
        keeps_own = isinstance(run.method, Sync) and not self._has_moved
        if keeps_own and (own := self._files[0]["optimizer"]) is not None:
            optimizer.load_state_dict(optimizer.state_dict() | {"state": own})

    def _read(self, folder: Path) -> None:
        rank, ranks = _place()
        if not (found := sorted(folder.glob(_PATTERN))):
            return
        own = _path_of(folder, rank)
        saved_ranks = _load(own if own in found else found[0])["ranks"]
        self._has_moved = saved_ranks != ranks
        for each in range(saved_ranks) if self._has_moved else [rank]:
            self._files.append(_load(_path_of(folder, each)))


def _place() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if is_distributed() else (0, 1)


def _checksums(optimizer: Any) -> list[int]:
    """Sums the bits of each trained parameter, which gives the same however it is sharded."""

    def total(parameter: torch.Tensor) -> int:
        bits = local(parameter).detach().reshape(-1).view(torch.int16)
        own = torch.stack([piece.sum() for piece in bits.split(2**22)]).sum()
        if not is_sharded(parameter):
            return int(own)
        ways = [way if way.is_replicate() else Partial() for way in parameter.placements]
        return int(DTensor.from_local(own, parameter.device_mesh, ways).full_tensor())

    parameters = (each for group in optimizer.param_groups for each in group["params"])
    return [total(parameter) for parameter in parameters if parameter.requires_grad]


def _shampoo_in(optimizer: Any) -> Shampoo | None:
    """Looks inside the hosts' wrappers."""
    while not isinstance(optimizer, Shampoo | None):
        optimizer = getattr(optimizer, "optimizer", None)
    return optimizer


def _path_of(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.pt"


def _load(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise Error(
            f"{path} is missing. A rank needs its own file, or those of all old ranks if their "
            f"number has changed. To resume from the common model alone, delete {path.parent}"
        )
    try:
        file: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
    except _UNREADABLE as error:
        raise Error(f"{path} is damaged, or cannot be read ({type(error).__name__})") from None
    check_label(_KIND, file)
    return file


def _gather(text: str) -> list[str]:
    if not is_distributed():
        return [text]
    channel = GlooChannel(None)
    texts = [each.decode() for each in channel.gather(text.encode(errors="replace"))]
    channel.close()
    return texts


def _by_site(states: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Joins the states of each site's shards, so that they can be cut anew."""
    sites = defaultdict(list)
    for state in states:
        sites[min(state["own"])].append(state)
    return [_joined(shards) for shards in sites.values()]


def _joined(shards: list[Any]) -> Any:
    first = shards[0]
    if isinstance(first, Mapping):
        return {key: _joined([each[key] for each in shards if key in each]) for key in first}
    if not is_sharded(first):
        return first
    whole = torch.zeros(first.shape, dtype=first.dtype)
    for shard in shards:
        whole[region_of(shard)] = local(shard)
    return whole
