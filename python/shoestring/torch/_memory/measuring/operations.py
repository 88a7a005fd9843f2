"""Traces each of torch's operations in a forward pass, to learn what it allocates and writes to."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shoestring.torch._memory.interception import Call
from shoestring.torch._memory.recomputing.digest import is_digested
from shoestring.torch._memory.saved_tensors import intercept_saves
from shoestring.torch._memory.tensors import nbytes_of, storages_of, tensors_in

# The total bytes that each call allocates. The key is the call's module, and its number among that
# module's calls. The key None has the bytes that are allocated outside the calls.
Footprint = Counter[Hashable]

_PARTIAL_WRITES = "index", "masked", "put", "scatter"  # in the names of operations


class OperationTracer(TorchDispatchMode):
    """Sees each operation while it is entered, and each call of a stage through `handle`.

    Just before the pass first writes to memory that it did not allocate, the tracer copies that
    memory to the host. Unlike a tensor's version, this catches a write through `.data`.

    Attributes:
        communicates: The pass has run a collective.
        unrepeatable: The stages that must not be recomputed. One that runs a collective must not,
            since each rank has its own plan. Nor must one whose input or saved activation is later
            written to through `.data`.
        unstable_savers: The stages whose saved tensors may differ between runs at the moment they
            are saved. They save uninitialised memory, or fill a tensor after saving it.
        accessed: The ids of the tensors whose `.data` or NumPy array was taken.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.footprint: Footprint = Counter()
        self.communicates = False
        self.unrepeatable: set[torch.nn.Module] = set()
        self.unstable_savers: set[torch.nn.Module] = set()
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
        """A `Handler` that runs the call, and drops all that it saves."""
        self._calls[call.module] += 1
        self._inside = call.module, self._calls[call.module]
        self.footprint[self._inside] = 0
        for storage in storages_of(call.tensors.values()):
            self._takers[storage].add(call.module)

        def pack(tensor: torch.Tensor) -> None:
            for storage in storages_of([tensor]):
                self._savers[storage].add(module)
                if storage in self._unfilled and is_digested(tensor):
                    self.unstable_savers.add(module)

        module = call.module  # The graph holds `pack`, and must not hold the call's inputs.
        try:
            with intercept_saves(pack):
                return call.run()
        finally:
            self._inside = None

    def note_access(self, tensor: torch.Tensor, is_exported: bool) -> None:
        """A `Listener`. It assumes that memory which NumPy gets will be written to."""
        self.accessed.add(id(tensor))
        self._raw.update(storages_of([tensor]))
        if is_exported and storages_of([tensor]).keys().isdisjoint(self._made):
            self._before_write(tensor)

    def has_written(self, tensor: torch.Tensor) -> bool:
        """Whether the pass has written to the tensor's memory, which it did not allocate."""
        return any(storage in self._copies for storage in storages_of([tensor]))

    def undo_writes(self) -> None:
        """Puts the copied memory back. It may be called again after each later pass."""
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
                self.unstable_savers |= own
                if storage in self._raw:
                    self.unrepeatable |= (savers - own) | self._takers.get(storage, set())
            elif storage not in self._copies:
                memory = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
                self._copies[storage] = memory, memory.to("cpu", copy=True)
