"""A forward pass in which each of torch's operations is seen, to learn what it writes and makes."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shoestring.torch._memory.digest import is_digested
from shoestring.torch._memory.saving import saving
from shoestring.torch._memory.stages import Call
from shoestring.torch._memory.tensors import nbytes_of, storages_of, tensors_in

# All the bytes that are allocated in each call, by its module and its number among that module's.
# Under None, those that are allocated outside the calls.
Footprint = Counter[Hashable]

_PARTIAL_WRITES = "index", "masked", "put", "scatter"  # in the names of operations


class Watch(TorchDispatchMode):
    """A `Handler` too. It copies older memory to the host just before that is first written to.

    Unlike a tensor's version, this sees a write through `.data`.

    Attributes:
        communicates: The pass has run a collective.
        unrepeatable: The stages that must not be recomputed. Some run collectives, while each rank
            has a plan of its own. Others take or save an activation that is then written to
            through `.data`.
        rewriting: The stages that write to a tensor after they have saved it, as RReLU does,
            or that save uninitialised memory.
        accessed: The ids of the tensors that `listen` has been given.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.footprint: Footprint = Counter()
        self.communicates = False
        self.unrepeatable: set[torch.nn.Module] = set()
        self.rewriting: set[torch.nn.Module] = set()
        self.accessed: set[int] = set()
        self._calls: Counter[Hashable] = Counter()
        self._inside: tuple[torch.nn.Module, int] | None = None
        self._made: set[Any] = set()
        self._unfilled: set[Any] = set()  # the storages that may hold uninitialised values
        self._raw: set[Any] = set()  # the storages of the tensors that were accessed
        self._savers: dict[Any, set[torch.nn.Module]] = defaultdict(set)  # by storage
        self._takers: dict[Any, set[torch.nn.Module]] = defaultdict(set)
        self._copies: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}

    def handle(self, call: Call) -> Any:
        """Runs the call, and keeps nothing of it."""
        self._calls[call.module] += 1
        self._inside = call.module, self._calls[call.module]
        self.footprint[self._inside] = 0
        for storage in storages_of(call.tensors.values()):
            self._takers[storage].add(call.module)

        def pack(tensor: torch.Tensor) -> None:
            for storage in storages_of([tensor]):
                self._savers[storage].add(module)
                if storage in self._unfilled and is_digested(tensor):
                    self.rewriting.add(module)

        module = call.module  # The graph holds `pack`, and must not hold the call's inputs.
        try:
            with saving(pack):
                return call.run()
        finally:
            self._inside = None

    def listen(self, tensor: torch.Tensor, is_exported: bool) -> None:
        """A `Listener`. What NumPy gets is taken to be written to."""
        self.accessed.add(id(tensor))
        self._raw.update(storages_of([tensor]))
        if is_exported and storages_of([tensor]).keys().isdisjoint(self._made):
            self._before_write(tensor)

    def has_written(self, tensor: torch.Tensor) -> bool:
        """Whether the pass has written to its memory."""
        return any(storage in self._copies for storage in storages_of([tensor]))

    def undo_writes(self) -> None:
        """May be called again, after another pass."""
        for memory, values in self._copies.values():
            memory.copy_(values)

    def __torch_dispatch__(
        self, operation: Any, _: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if "c10d" in operation.namespace:
            self.communicates = True
            self.unrepeatable.update(self._inside[:1] if self._inside else ())
        formals = operation._schema.arguments if hasattr(operation, "_schema") else []
        for place, formal in enumerate(formals):
            if formal.alias_info is not None and formal.alias_info.is_write:
                given = args[place] if place < len(args) else kwargs.get(formal.name)
                for tensor in tensors_in(given):
                    self._before_write(tensor)
                    if not any(word in operation.__name__ for word in _PARTIAL_WRITES):
                        self._note_filled(tensor)
        taken = storages_of(tensors_in((args, kwargs)))
        result = operation(*args, **kwargs)
        for storage, nbytes in storages_of(tensors_in(result)).items():
            if storage not in taken:
                self._made.add(storage)
                if "empty" in operation.__name__:
                    self._unfilled.add(storage)
                self.footprint[self._inside] += nbytes
        return result

    def _note_filled(self, tensor: torch.Tensor) -> None:
        for storage, nbytes in storages_of([tensor]).items():
            if nbytes_of([tensor]) >= nbytes:
                self._unfilled.discard(storage)

    def _before_write(self, tensor: torch.Tensor) -> None:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
            return
        for storage in storages_of([tensor]):
            if storage in self._made:
                savers = self._savers.get(storage, set())
                own = savers & set(self._inside[:1] if self._inside else ())
                self.rewriting |= own
                if storage in self._raw:
                    self.unrepeatable |= (savers - own) | self._takers.get(storage, set())
            elif storage not in self._copies:
                memory = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
                self._copies[storage] = memory, memory.to("cpu", copy=True)
