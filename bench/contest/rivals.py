"""The other methods. A rank's packet counts once, however many ranks it must reach."""

import math
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from contest.chunks import Chunks, mean_over_senders
from contest.method import WEIGHT_DECAY, Backward, LocalSteps, Method


class AllReduce(Method):
    """Plain DDP."""

    def __init__(self, model: nn.Module, ranks: int, rate: float, clips: bool) -> None:
        super().__init__([model], ranks, rate, clips)
        self._nbytes = sum(parameter.nbytes for parameter in model.parameters())

    def step(self, backward: Backward) -> None:
        """As `Method.step`."""
        for rank in range(self.ranks):
            backward(self.models[0], rank, 1 / self.ranks)
        self.bytes_sent += self.compress()
        self.apply_gradients(0)

    def compress(self) -> int:
        """May change the mean gradient. Gives the bytes that it takes."""
        return self._nbytes


class PowerSgd(AllReduce):
    """torch's own hook at rank 1 (Vogels et al., 2019).

    It is linear, so one rank that has the mean gradient gets what all would get together.
    """

    def __init__(self, model: nn.Module, ranks: int, rate: float, clips: bool) -> None:
        super().__init__(model, ranks, rate, clips)
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), world_size=1, rank=0)
        self._state = powerSGD_hook.PowerSGDState(None, 1, start_powerSGD_iter=2)
        self._state.iter = 2  # It waits only for DDP to settle its buckets.

    def compress(self) -> int:
        """As `AllReduce.compress`."""
        parameters, before = list(self.models[0].parameters()), self._state.compression_stats()[2]
        bucket = _Bucket([parameter.grad for parameter in parameters])
        powerSGD_hook.powerSGD_hook(self._state, bucket).wait()
        for parameter, gradient in zip(parameters, bucket.gradients(), strict=True):
            parameter.grad = gradient
        return int(4 * (self._state.compression_stats()[2] - before))


class _Bucket:
    """What the hook uses of DDP's."""

    def __init__(self, gradients: list[Any]) -> None:
        self._buffer = torch.cat([gradient.flatten() for gradient in gradients])
        pieces = self._buffer.split([gradient.numel() for gradient in gradients])
        self._views = [piece.view_as(own) for piece, own in zip(pieces, gradients, strict=True)]

    def buffer(self) -> torch.Tensor:
        return self._buffer

    def gradients(self) -> list[torch.Tensor]:
        return self._views

    def index(self) -> int:
        return 0

    def is_last(self) -> bool:
        return True


class DeMo(Method):
    """Peng et al., 2024: the largest cosine coefficients of each rank's momentum, and their sign.

    It sends 8 values of 16 bits for each whole chunk. The momenta are kept as coefficients.
    """

    def __init__(self, model: nn.Module, ranks: int, rate: float, clips: bool) -> None:
        super().__init__([model], ranks, rate, clips)
        self._parameters = list(model.parameters())
        self._chunks = [Chunks(parameter.shape, 8 / 4096) for parameter in self._parameters]
        self._momenta = [
            [chunks.cut(torch.zeros_like(parameter)) for _ in range(ranks)]
            for parameter, chunks in zip(self._parameters, self._chunks, strict=True)
        ]

    def make_optimizer(self, model: nn.Module, rate: float) -> torch.optim.Optimizer:
        """As `Method.make_optimizer`."""
        return torch.optim.SGD(model.parameters(), rate, weight_decay=WEIGHT_DECAY)

    def step(self, backward: Backward) -> None:
        """As `Method.step`."""
        optimizer = self.optimizers[0]
        tensors = list(zip(self._parameters, self._chunks, self._momenta, strict=True))
        for rank in range(self.ranks):
            backward(self.models[0], rank, 1)
            if self.clips:
                nn.utils.clip_grad_norm_(self._parameters, 1.0, foreach=True)
            for parameter, chunks, momenta in tensors:
                turned = (
                    _cosines(chunks.height) @ chunks.cut(parameter.grad) @ _cosines(chunks.width).T
                )
                momenta[rank].mul_(0.999).add_(turned, alpha=optimizer.param_groups[0]["lr"])
            optimizer.zero_grad()
        for parameter, chunks, momenta in tensors:
            packets = [chunks.largest(momentum) for momentum in momenta]
            for momentum, (places, _) in zip(momenta, packets, strict=True):
                momentum.flatten(1).scatter_(1, places, 0)
            mean = mean_over_senders(packets, momenta[0])
            parameter.grad = chunks.join(
                _cosines(chunks.height).T @ mean @ _cosines(chunks.width)
            ).sign_()
            self.bytes_sent += (chunks.index_bits + 16 * chunks.values_kept) / 8
        optimizer.step()
        optimizer.zero_grad()


@cache
def _cosines(size: int) -> torch.Tensor:
    """The orthonormal DCT-II."""
    places = torch.arange(size)
    basis = torch.cos(math.pi / size * places[:, None] * (places + 0.5))
    return basis / basis.norm(dim=1, keepdim=True)


class _Meeting(LocalSteps):
    """Ranks that go back to shared weights every 15 steps."""

    def __init__(self, model: nn.Module, ranks: int, rate: float, clips: bool) -> None:
        super().__init__(model, ranks, rate, clips)
        self.shared = [parameter.detach() for parameter in model.parameters()]

    def step(self, backward: Backward) -> None:
        """As `Method.step`."""
        super().step(backward)
        if self.steps % 15:
            return
        for index, own in enumerate(zip(*(m.parameters() for m in self.models), strict=True)):
            shared = self.shared[index]
            shared += self.outer_step(index, [parameter.detach() - shared for parameter in own])
            for parameter in own:
                parameter.detach().copy_(shared)

    def outer_step(self, index: int, moves: list[torch.Tensor]) -> torch.Tensor:
        """Takes how far one tensor has moved on each rank."""
        raise NotImplementedError


class DiLoCo(_Meeting):
    """Douillard et al., 2023, uncompressed.

    Its outer rate is 1 and its momentum 0.5, which do better in short runs than the paper's.
    """

    def __init__(self, model: nn.Module, ranks: int, rate: float, clips: bool) -> None:
        super().__init__(model, ranks, rate, clips)
        self._momenta = [torch.zeros_like(shared) for shared in self.shared]

    def outer_step(self, index: int, moves: list[torch.Tensor]) -> torch.Tensor:
        """As `_Meeting.outer_step`."""
        mean = torch.stack(moves).mean(0)
        self.bytes_sent += mean.nbytes
        return mean + 0.5 * self._momenta[index].mul_(0.5).add_(mean)


class SparseLoCo(_Meeting):
    """Sarfi et al., 2025: the largest 64th of each chunk's decaying error, in four levels."""

    def __init__(self, model: nn.Module, ranks: int, rate: float, clips: bool) -> None:
        super().__init__(model, ranks, rate, clips)
        self._chunks = [Chunks(shared.shape, 1 / 64) for shared in self.shared]
        self._errors = [
            [chunks.cut(torch.zeros_like(shared)) for _ in range(ranks)]
            for shared, chunks in zip(self.shared, self._chunks, strict=True)
        ]

    def outer_step(self, index: int, moves: list[torch.Tensor]) -> torch.Tensor:
        """As `_Meeting.outer_step`."""
        chunks, packets = self._chunks[index], []
        for error, move in zip(self._errors[index], moves, strict=True):
            places, values = chunks.largest(error.mul_(0.95).add_(chunks.cut(move)))
            packets.append((places, _in_four_levels(values)))
            error.flatten(1).scatter_add_(1, places, -packets[-1][1])
        self.bytes_sent += (chunks.index_bits + 2 * chunks.values_kept) / 8
        return chunks.join(mean_over_senders(packets, self._errors[index][0]))


def _in_four_levels(values: torch.Tensor) -> torch.Tensor:
    """Four bins span six standard deviations, and each value becomes the mean of its bin."""
    width = 1.5 * values.std(correction=0) + 1e-30
    bins = ((values - values.mean()) / width + 2).nan_to_num().clamp(0, 3).long()
    sums = torch.zeros(4).index_add_(0, bins.flatten(), values.flatten())
    return (sums / bins.flatten().bincount(minlength=4).clamp(min=1))[bins]
