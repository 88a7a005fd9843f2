"""Packing one update in several ways, and measuring each."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import shoestring
from shoestring import _core
from shoestring._cli.compare.distortion import Array, Distortion, combined, distortion_of
from shoestring._cli.quantities import Ratio, format_size

T = TypeVar("T")

_SELECTIONS = ("topk(0.1)+signsplit8", "topk(0.01)+signsplit8")
_USUAL_RATIOS = (10, 30, 100, 300, 1000)
_RUNS = 3
_LONG_ENOUGH = 0.5  # seconds


class Setting(NamedTuple):
    """One way to pack. `budget` is how to show it, and `options` go to `pack`."""

    codec: str
    budget: str
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Trial:
    """The size, error and times that one setting gave."""

    setting: Setting
    packet: shoestring.PacketInfo
    distortions: list[Distortion]  # one for each entry
    pack_seconds: float
    unpack_seconds: float

    @property
    def distortion(self) -> Distortion:
        """Of the tensors that hold floating-point values."""
        return combined(self.distortions)

    def pays_below(self, nbytes: int) -> float:
        """The bits a second at which sending `nbytes` as they are takes just as long."""
        return 8 * max(nbytes - self.packet.nbytes, 0) / (self.pack_seconds + self.unpack_seconds)


def label_budgets(
    caps: Sequence[int | Ratio],
    ratios: Sequence[float],
    bits: Sequence[float],
    floors: Sequence[float],
) -> list[tuple[str, dict[str, Any]]]:
    """Gives a label and `pack`'s arguments for each budget, or for the usual ratios if none."""
    ratios = [*ratios, *(cap.times for cap in caps if isinstance(cap, Ratio))]
    if not (caps or ratios or bits or floors):
        ratios = _USUAL_RATIOS
    sizes = {cap for cap in caps if isinstance(cap, int)}
    return [
        *((f"{ratio:g}x", {"ratio": ratio}) for ratio in sorted(set(ratios))),
        *((format_size(size), {"max_bytes": size}) for size in sorted(sizes, reverse=True)),
        *((f"{each:g} bits", {"bits": each}) for each in sorted(set(bits), reverse=True)),
        *((f"{floor:g} dB", {"snr": floor}) for floor in sorted(set(floors), reverse=True)),
    ]


def settings_for(
    budgets: Sequence[tuple[str, Mapping[str, Any]]], policies: Mapping[str, shoestring.Policy]
) -> list[Setting]:
    """Gives both efforts at each of `budgets`, then every named codec, then `policies`."""
    recipes = ("lossless", *_core.codec_names(), *_SELECTIONS)
    named = {**{recipe: shoestring.Policy(recipe) for recipe in recipes}, **policies}
    return [
        *(
            Setting(effort, budget, {**options, "effort": effort})
            for effort in ("best", "fast")
            for budget, options in budgets
        ),
        *(Setting(name, "", {"policy": policy}) for name, policy in named.items()),
    ]


def run(
    setting: Setting, new: dict[str, Array], old: dict[str, Array] | None, threads: int | None
) -> Trial:
    """Packs and unpacks `new` against `old`, and measures both. Raises whatever `pack` raises."""
    data, pack_seconds = _timed(
        lambda: shoestring.pack(new, old, threads=threads, **setting.options)
    )
    size = sum(array.nbytes for array in new.values())
    found, unpack_seconds = _timed(
        lambda: shoestring.unpack(data, old, max_decoded_bytes=size, threads=threads)
    )
    distortions = [
        Distortion(0, 0)
        if array.dtype.kind in "biu"
        else distortion_of(array, found[name], old[name] if old else None)
        for name, array in new.items()
    ]
    return Trial(setting, shoestring.inspect(data, old), distortions, pack_seconds, unpack_seconds)


def _timed(job: Callable[[], T]) -> tuple[T, float]:
    """Gives the result and the shortest of a few runs, or of one that takes long."""
    times: list[float] = []
    while True:
        start = time.perf_counter()
        result = job()
        times.append(time.perf_counter() - start)
        if len(times) == _RUNS or sum(times) > _LONG_ENOUGH:
            return result, min(times)
