"""A forward pass that keeps nothing, to learn how the stages hang together and which repeat."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from shoestring import Unsupported
from shoestring.torch._memory.digest import Digest
from shoestring.torch._memory.meter import Mark
from shoestring.torch._memory.reach import Reach
from shoestring.torch._memory.record import Record
from shoestring.torch._memory.saving import Saved, Unpack, activation_bytes, refuse_dropped, saving
from shoestring.torch._memory.setting import Keeping
from shoestring.torch._memory.stages import Call
from shoestring.torch._memory.tensors import (
    Outputs,
    Storages,
    nbytes_of,
    storages_of,
    tensors_in,
    version_of,
)
from shoestring.torch._memory.visit import Visit
from shoestring.torch._memory.watch import Watch
from shoestring.torch._memory.writers import WriteConflict


class Survey:
    """A `Handler`, which fills `visits`.

    Args:
        watch: What has seen an earlier pass.

    Attributes:
        outside_bytes: What the model saves outside its stages.
    """

    def __init__(self, keeping: Keeping, watch: Watch, mark: Mark) -> None:
        self.visits: list[Visit] = []
        self.outside_bytes = 0
        self._keeping, self._watch, self._mark = keeping, watch, mark
        self._last = Outputs()
        self._stage_saves: Storages = {}  # what the latest stage has made and saved
        self._takers: dict[Any, list[tuple[Visit, int]]] = {}  # of each storage, by leaf

    def pack(self, tensor: torch.Tensor) -> Unpack:
        """Takes a tensor that is saved outside the stages."""
        self.outside_bytes += activation_bytes(tensor)
        return Saved(tensor)

    def __call__(self, call: Call) -> Any:
        """Runs the call, and then again as a step would."""
        links, inputs = self._last.links(call.leaves), call.tensors
        is_scripted = any(isinstance(m, torch.jit.ScriptModule) for m in call.module.modules())
        is_exact = self._keeping.device.type == "cpu"
        visit = Visit(
            call.module, bool(links), nbytes_of(inputs.values()), is_exact, not is_scripted
        )
        visit.rewrites = call.module in self._watch.rewriting
        versions = {place: version_of(tensor) for place, tensor in inputs.items()}
        # Which inputs it overwrites is not known yet, so the record copies them all.
        visit.overwritten = dict.fromkeys(inputs, 0)
        records = [Record(call, visit, {}, self._keeping)]
        visit.overwritten = {}

        saved: Storages = {}

        def pack(tensor: torch.Tensor) -> Unpack:
            saved.update(storages_of([tensor]))
            visit.saved_bytes += activation_bytes(tensor)
            return records[0].pack(tensor, refuse_dropped)

        self._mark(("start", len(self.visits)))
        with saving(pack), records[0].watching():
            result = call.run()
        self._mark(("end", len(self.visits)))
        _check_result(call, result)
        records[0].finish(result)
        self._repeat(call, records.pop())  # The graph holds `pack`, and so this list.

        written = storages_of(t for p, t in inputs.items() if version_of(t) != versions[p])
        taken = storages_of(inputs[place] for place in links)
        given = storages_of([*inputs.values(), *call.module.parameters(), *call.module.buffers()])
        made = {storage: nbytes for storage, nbytes in saved.items() if storage not in given}
        reused = written | storages_of(tensors_in(result))
        visit.joins = self._should_join(taken, saved, made, reused)
        self._stage_saves = self._stage_saves | made if visit.joins else made

        is_fed = visit.joins and self.visits[-1].is_repeatable
        for place in inputs.keys() - (links if is_fed else ()):
            for storage in storages_of([inputs[place]]):
                self._takers.setdefault(storage, []).append((visit, place))
        for storage, nbytes in written.items():
            for taker, place in self._takers.get(storage, ()):
                taker.overwritten[place] = nbytes
        self._last = Outputs(result)
        self.visits.append(visit)
        return result

    def _repeat(self, call: Call, record: Record) -> None:
        """Notes whether a second run agrees with the first, and whether to the bit."""
        visit = record.visit
        if call.module in self._watch.unrepeatable:
            visit.is_repeatable = False
            return
        self._keeping.scans.forget_others()
        digest = _agreeing_digest(record)
        visit.is_repeatable = digest is not None
        if digest is not None and not digest.equals(record.digest):
            visit.is_exact = False
        visit.last_gap = record.last_gap
        visit.setting_bytes = record.setting.nbytes + record.digest.nbytes
        visit.digest_bytes = record.digest.nbytes
        if visit.is_repeatable:
            return
        if iterators := Reach(self._keeping.constants, call.module, call.leaves).iterators:
            raise Unsupported(
                f"the stage {type(call.module).__name__} gives other values each time, and holds "
                f"an iterator ({type(iterators[0]).__name__}) that measuring cannot wind back; "
                "count with a number, or draw from a generator of torch, NumPy or `random`"
            )

    def _should_join(
        self, taken: Storages, saved: Storages, made: Storages, reused: Storages
    ) -> bool:
        """A chain counts each stage's input as kept, and apart from its output.

        Where that is untrue, joining spares the planner the excess. But it also takes away a place
        to cut, so it is done only beside a stage or a call that saves little.
        """
        is_counted_truly = taken.keys() & (saved | self._stage_saves) and not taken.keys() & reused
        if not taken or is_counted_truly:
            return False
        nbytes = sum(taken.values())
        return sum(self._stage_saves.values()) < 2 * nbytes or sum(made.values()) < nbytes / 8


def _agreeing_digest(record: Record) -> Digest | None:
    """Runs the call again. Gives nothing unless that agrees with the first run."""
    try:
        _, digest = record.run("Fn", needs_outputs=True)
    except (MemoryError, torch.OutOfMemoryError, WriteConflict):
        raise
    except Exception:  # It has just run, so this comes of running it on copies, or twice.
        return None
    return None if digest.differs(record.digest) else digest


def _check_result(call: Call, result: Any) -> None:
    for leaf in pytree.tree_leaves(result):
        if not isinstance(leaf, torch.Tensor | int | float | str | None):
            raise Unsupported(
                f"the stage {type(call.module).__name__} gives a {type(leaf).__name__}; a stage "
                "must give tensors, alone or in tuples, lists and dicts"
            )
