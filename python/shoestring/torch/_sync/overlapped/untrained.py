"""What the ranks hold beside their trained weights: buffers and frozen parameters."""

import json
from collections.abc import Mapping

import torch

from shoestring import Error
from shoestring._views import local
from shoestring.torch._sync.buffers import average_exactly, buffers_of, checksums_of, overwrite
from shoestring.torch._sync.channel import Channel, CountingChannel

_HEADERS = 3000  # bytes for each other rank, with the network's framing


class Untrained:
    """Tells which of them have changed, without keeping a copy.

    Attributes:
        checksums: From the last time that all ranks had the same.
    """

    def __init__(self, model: torch.nn.Module, frozen: Mapping[str, torch.Tensor]) -> None:
        self._model, self._frozen = model, set(frozen)
        self.checksums = checksums_of(self._tensors())

    def bytes_to_reserve(self, ranks: int) -> int:
        """Gives what `average` sends if all buffers have changed."""
        buffers = buffers_of(self._model).values()
        nbytes = sum(own.numel() * own.element_size() + 30 for own in buffers)
        return (ranks - 1) * (nbytes + _HEADERS) if self.checksums else 0

    def unchanged_frozen(self) -> dict[str, str]:
        """Gives the checksums of the frozen parameters that the program has not written."""
        own = checksums_of(self._frozen_tensors())
        return {name: each for name, each in own.items() if each == self.checksums.get(name)}

    def check_frozen(self, theirs: Mapping[str, str]) -> None:
        """Takes the `unchanged_frozen` of the replica that heals this one."""
        for name, own in checksums_of(self._frozen_tensors()).items():
            if theirs.get(name, own) != own:
                raise Error(
                    f"the frozen parameter {name!r} differs from that of the other replicas; load "
                    "the same on all, or add the model to the Manager's state_dict"
                )

    def agree_on_checksums(self, channel: Channel) -> None:
        """Counts as changed whatever differs between the ranks now, since some may be new."""
        own = checksums_of(self._tensors())
        everyones = [json.loads(each) for each in channel.gather(json.dumps(own).encode())]
        self.checksums = {n: s for n, s in own.items() if all(s == e.get(n) for e in everyones)}

    def average(self, channel: Channel) -> int:
        """Averages exactly those that some rank has changed. Gives the bytes that this one sent."""
        counted, tensors = CountingChannel(channel), self._tensors()
        checksums = checksums_of(tensors)
        changed = {n: own for n, own in tensors.items() if checksums[n] != self.checksums.get(n)}
        if counted.is_any(bool(changed)):
            for name, mean in average_exactly(changed, {}, counted, leaves_out_nan=True).items():
                overwrite(self._model, name, mean)
            self.checksums = checksums_of(self._tensors())
        return counted.bytes_sent

    def _tensors(self) -> dict[str, torch.Tensor]:
        return self._frozen_tensors() | buffers_of(self._model)

    def _frozen_tensors(self) -> dict[str, torch.Tensor]:
        return {n: local(own) for n, own in self._model.named_parameters() if n in self._frozen}
