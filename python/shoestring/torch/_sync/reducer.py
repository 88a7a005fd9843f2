"""Averaging named tensors over ranks: the core's plan, its buffers, and the threads that run it."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import torch

from shoestring import BudgetTooSmall, Error, NonFinite, Unsupported, _core
from shoestring._arguments import Effort, text_of, thread_count, to_budget
from shoestring._views import local
from shoestring.torch._sync.channel import Channel
from shoestring.torch._sync.exchanges import AllToAll, Exchanges
from shoestring.torch._sync.sites import cohorts_of, largest_nbytes
from shoestring.torch._sync.stats import Stats, Stopwatch, stats_of

_BUCKET_VALUES = 1 << 22
_DEFAULT_RATIO = 100
_EVEN_SHARE = 0.05  # of a cap, that is divided among the cohorts whatever their sizes


class Settings(NamedTuple):
    """The arguments that `compress_gradients` and `DiLoCo` share."""

    ratio: float | None
    max_bytes: int | str | None
    sharded: bool | None
    effort: Effort
    threads: int | None
    local_steps: int = 0  # If given, the core turns the mean of moves into an outer step.


class _Flat:
    """Float32 tensors end to end in host memory."""

    def __init__(self, like: Mapping[str, torch.Tensor]) -> None:
        sizes = [tensor.numel() for tensor in like.values()]
        is_pinned = any(tensor.is_cuda for tensor in like.values())
        self.whole = torch.zeros(
            sum(sizes), dtype=torch.float32, device="cpu", pin_memory=is_pinned
        )
        pieces = zip(like.items(), self.whole.split(sizes), strict=True)
        self.named = {name: piece.view(tensor.shape) for (name, tensor), piece in pieces}


class _Bucket(NamedTuple):
    values: _Flat
    residual: _Flat
    mean: _Flat


class _Plan(NamedTuple):
    """For the tensors of one cohort."""

    core: _core.AllReduce
    names: list[str]

    def buckets(self) -> list[list[str]]:
        names = iter(self.names)
        return [list(islice(names, length)) for length in self.core.bucket_lengths()]


class Reducer:
    """Fill a bucket's `values` and `means` and `start` it. When all have started, `finish`.

    Attributes:
        names: The names of the tensors in each bucket.
        cohorts: The names of those in each cohort. Of a DTensor, it has this rank's shard.
        bytes_sent: What this rank sends for all buckets.
        waiting: The caller runs this while training stands still for the means.
        values: The caller fills these with this rank's own tensors. After `finish`, they hold what
            was not sent.
        means: The caller fills these with as much of the residuals as is to be sent too. After
            `finish`, they hold the means over ranks. One buffer serves for both, to save memory.
        residuals: What earlier steps have left unsent. Only the caller changes them, so a step that
            fails leaves them whole.
    """

    def __init__(
        self, like: Mapping[str, torch.Tensor], channel: Channel, settings: Settings
    ) -> None:
        for name, tensor in like.items():
            if not tensor.is_floating_point():
                raise Unsupported(f"parameter {name!r} is {tensor.dtype}, and not a real float")
        self._plans = _plans_for(like, channel, settings)
        self.bytes_sent = sum(plan.core.bytes_sent() for plan in self._plans)
        self.cohorts = [plan.names for plan in self._plans]
        self._places = [
            (plan, index, names)
            for plan in self._plans
            for index, names in enumerate(plan.buckets())
        ]
        self.names = [names for _, _, names in self._places]
        groups = [{name: local(like[name]) for name in names} for names in self.names]
        self._buckets = [_Bucket(_Flat(group), _Flat(group), _Flat(group)) for group in groups]
        self.values = _joined(bucket.values for bucket in self._buckets)
        self.means = _joined(bucket.mean for bucket in self._buckets)
        self.residuals = _joined(bucket.residual for bucket in self._buckets)
        self._exchanges, self.waiting, self._rounds = Exchanges(channel), Stopwatch(), 0
        self._jobs: list[Future[None]] = []

    def start(self, index: int, prepare: Callable[[list[str]], object] | None = None) -> None:
        """Averages a bucket in the background, after `prepare` has been given its names.

        All ranks must start the buckets in one order.
        """
        bucket, (plan, place, _) = self._buckets[index], self._places[index]

        def average(all_to_all: AllToAll) -> None:
            if prepare:
                prepare(self.names[index])
            values, mean = bucket.values.whole.numpy(), bucket.mean.whole.numpy()
            plan.core.average(place, values, mean, mean, all_to_all)

        self._jobs.append(self._exchanges.start(average))

    def later(self, work: Callable[[], None]) -> None:
        """Runs `work` in the background."""
        self._exchanges.later(work)

    def finish(self) -> None:
        """Waits for all buckets.

        Raises:
            NonFinite: On every rank, if one has a NaN or an infinity and nothing else has failed.
        """
        jobs, self._jobs = self._jobs, []
        self._rounds += 1
        if errors := [error for job in jobs if (error := job.exception()) is not None]:
            raise min(errors, key=lambda error: isinstance(error, NonFinite))

    def stats(self, period: float = 1) -> Stats:
        """Gives the figures since this was made, for rounds of so many steps each."""
        totals = Stats(
            steps=self._rounds,
            bytes_sent=self._rounds * self.bytes_sent,
            packing_seconds=self._exchanges.packing.seconds,
            waiting_seconds=self.waiting.seconds,
        )
        each = [stats_of(plan.core.progress(), plan.names, period, totals) for plan in self._plans]
        return replace(each[0], starved=tuple(name for own in each for name in own.starved))


def _joined(flats: Iterable[_Flat]) -> dict[str, torch.Tensor]:
    return {name: tensor for flat in flats for name, tensor in flat.named.items()}


def cap_of(like: Mapping[str, torch.Tensor], settings: Settings) -> int:
    """Gives the cap on one rank's packets in a round."""
    ratio, max_bytes = settings.ratio, settings.max_bytes
    if ratio is None and max_bytes is None:
        ratio = _DEFAULT_RATIO
    budget = to_budget(ratio=ratio, max_bytes=max_bytes)
    return budget.cap(largest_nbytes(like.values())) or 0


def _plans_for(
    like: Mapping[str, torch.Tensor], channel: Channel, settings: Settings
) -> list[_Plan]:
    """Gives that of the largest cohort first."""
    if not isinstance(sharded := settings.sharded, bool | None):
        raise Error(f"sharded must be True, False or None, not {sharded!r}")
    shapes, cap = [tuple(local(tensor).shape) for tensor in like.values()], cap_of(like, settings)
    channel.check_same("their parameters' shapes, budgets or `sharded`", (shapes, cap, sharded))
    cohorts: dict[int, dict[str, torch.Tensor]] = {}
    for cohort, (name, tensor) in zip(cohorts_of(like.values()), like.items(), strict=True):
        cohorts.setdefault(cohort, {})[name] = tensor
    if len(cohorts) == 1:
        return [_Plan(_core_plan(like, cap, channel, settings), list(like))]
    plans = []
    for own in sorted(cohorts.values(), key=lambda own: -largest_nbytes(own.values())):
        by_size = largest_nbytes(own.values()) / largest_nbytes(like.values())
        share = (1 - _EVEN_SHARE) * by_size + _EVEN_SHARE / len(cohorts)
        plans.append(_Plan(_core_plan(own, int(share * cap), channel, settings), list(own)))
    return plans


def _core_plan(
    like: Mapping[str, torch.Tensor], cap: int, channel: Channel, settings: Settings
) -> _core.AllReduce:
    _, max_bytes, sharded, effort, threads, local_steps = settings
    shapes = [tuple(local(tensor).shape) for tensor in like.values()]

    def plan(cap: int) -> _core.AllReduce:
        place = channel.rank, channel.ranks
        return _core.AllReduce(
            shapes,
            *place,
            cap,
            sharded,
            _BUCKET_VALUES,
            text_of(effort),
            thread_count(threads),
            local_steps,
        )

    try:
        return plan(cap)
    except BudgetTooSmall as error:
        if max_bytes is not None:
            raise
        return plan(error.minimum)
