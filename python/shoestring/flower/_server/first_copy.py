"""The whole model, for a node that holds no replica to patch."""

import math
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

import shoestring
from shoestring import BudgetTooSmall
from shoestring._arguments import Effort
from shoestring._core import Budget
from shoestring._numerics import distance
from shoestring.flower._wire.protocol import ADDS_TO_BASE
from shoestring.flower._wire.tensors import Tensors, Values, are_whole_numbers, is_float

# In dB. Training from a copy at this ratio of signal to noise cost about 0.1 point of accuracy, and
# at 9 dB it cost 1 to 3.
_LEAST_SNR = 15.0
_MOST_SNR = 39.0  # about 5× in float32
_KEPT_SNR = 25.0  # more, for a copy that starts a replica which patches are too small to repair
_SMALL_SHARE = 0.02  # of all values. The smallest tensors, up to this, travel in 8 or 16 bits.
_SMALL_SNR = 40.0  # above which those are no longer the finer ones


class Packets(NamedTuple):
    """Packets that lead a node to a model.

    Attributes:
        is_whole: Whether they need no replica.
        has_base: Whether the first is a difference from the shared base.
    """

    items: list[bytes]
    is_whole: bool = False
    has_base: bool = False

    @property
    def nbytes(self) -> int:
        """The size of them all."""
        return sum(map(len, self.items))


class FirstCopy(NamedTuple):
    """A lossy copy, what it decodes to, and its error as a share of its distance from the base."""

    packets: Packets
    tensors: Tensors
    error: float


def put_twins_first(model: Tensors, base: Tensors) -> Tensors:
    """Orders the model so that one packet can hold all that has a twin in the base."""
    return {name: model[name] for name in model if _has_twin(name, model, base)} | model


def has_twins(model: Tensors, base: Tensors) -> bool:
    """Whether the base has any of the model's tensors, with that shape and dtype."""
    return any(_has_twin(name, model, base) for name in model)


def pack_exact_copy(model: Tensors, base: Tensors) -> Packets:
    """Packs the model, which keeps its order."""
    twins, rest = _split(model, base)
    packets = [shoestring.pack(twins, base)] if twins else []
    if rest or not twins:
        packets.append(shoestring.pack(rest, extras=ADDS_TO_BASE if twins else {}))
    return Packets(packets, is_whole=True, has_base=bool(twins))


class Copier:
    """Packs models within a budget, or in the fewest bytes that do not spoil training.

    With no base, that least precision rises if nodes spend their training on undoing the error.
    """

    def __init__(self, budget: Budget, effort: Effort) -> None:
        self._budget, self._effort = budget, effort
        self._snr = _LEAST_SNR
        self._trained: tuple[Tensors, Tensors] | None = None  # a model, and its copy

    def pack(
        self, model: Tensors, base: Tensors, roles: Mapping[str, str], *, is_kept: bool = False
    ) -> FirstCopy:
        """Packs the model. `is_kept` says that it is to be patched from now on."""
        twins, rest = _split(put_twins_first(model, base), base)
        sizes = [sum(values.nbytes for values in part.values()) for part in (twins, rest)]
        cap, packets = self._budget.cap(sum(sizes)) or 0, []
        share = cap * sizes[1] // max(sum(sizes), 1)
        if rest or not twins:
            extras = ADDS_TO_BASE if twins else {}
            packets.append(self._pack_part(rest, None, share, roles, extras, is_kept))
        if twins:  # They give way to the rest, whose least precision takes more bytes.
            room = max(cap - sum(map(len, packets)), (cap - share) // 2)
            packets.insert(0, self._pack_part(twins, base, room, roles, {}, is_kept))
        decoded: Tensors = {}
        for packet in packets:
            decoded |= shoestring.unpack(packet, base or None, max_decoded_bytes=2**63)
        twins, rest = ({n: v for n, v in part.items() if not _is_mask(v)} for part in (twins, rest))
        change = math.hypot(distance(twins, base), distance(rest))
        error = distance(model, decoded) / change if change else 0.0
        return FirstCopy(Packets(packets, is_whole=True, has_base=bool(twins)), decoded, error)

    def note_training(self, model: Tensors, copy: Tensors) -> None:
        """Records that nodes train this copy of the model."""
        self._trained = model, copy

    def note_result(self, result: Tensors) -> None:
        """Takes the next model, and sees how much of its change went into undoing a copy's error.

        That part's share of the change is about the loss that the error has added, over the loss
        that a round removes. Shares up to 0.2 were harmless, and 0.6 cost over a point.
        """
        trained, self._trained = self._trained, None
        if trained is None:
            return
        names = [n for n, v in trained[0].items() if n in result and result[n].shape == v.shape]
        model, copy, result = ({name: each[name] for name in names} for each in (*trained, result))
        change, error = distance(result, model), distance(model, copy)
        if not (change and error):
            return
        overlap = (distance(result, copy) ** 2 - change**2 - error**2) / 2
        by_chance = 3 * change * error / math.sqrt(sum(values.size for values in model.values()))
        if overlap > max(0.5 * change**2, by_chance):
            self._snr = min(self._snr + 6, _MOST_SNR)
        elif overlap < 0.25 * change**2:
            self._snr = max(self._snr - 0.5, _LEAST_SNR)

    def _pack_part(
        self,
        part: Tensors,
        base: Tensors | None,
        cap: int,
        roles: Mapping[str, str],
        extras: Mapping[str, str],
        is_kept: bool,
    ) -> bytes:
        snr, roles = self._snr, {name: role for name, role in roles.items() if name in part}
        if base is not None:  # `pack` measures against the difference, and we against the model.
            size, change = distance(part), distance(part, base)
            snr = _LEAST_SNR + (20 * math.log10(change / size) if size and change else 0)

        def pack(snr: float, **budget: Any) -> bytes:
            # Whole weights have little low-rank structure, and it would fill in their zeros.
            effort = "fast" if base is None else self._effort
            policy = _choose_policy(part, roles, base is None and snr < _SMALL_SNR)
            budget = budget or {"snr": snr}
            return shoestring.pack(
                part, base, effort=effort, roles=roles, policy=policy, extras=extras, **budget
            )

        least = pack(snr) if snr > 0 else b""
        if len(least) < cap or not least:
            with suppress(BudgetTooSmall):
                return pack(snr, max_bytes=max(cap, 1))
            return least or pack(1)
        return pack(snr + _KEPT_SNR * (1 - cap / len(least))) if is_kept else least


def _choose_policy(model: Tensors, roles: Mapping[str, str], spares_small: bool) -> Any:
    """Keeps masks exact. Small tensors, such as a norm's, matter most and cost least."""
    floats = [n for n, values in model.items() if is_float(values) and roles.get(n) != "buffer"]
    recipes = {name: "lossless" for name in floats if _is_mask(model[name])}
    room = _SMALL_SHARE * sum(values.size for values in model.values())
    for name in sorted(floats, key=lambda name: model[name].size) if spares_small else ():
        values = model[name]
        room -= values.size
        if (room >= 0 or values.size <= 256) and values.dtype.kind != "c":
            recipes.setdefault(name, "fp16" if values.ndim < 2 else "blockwise8")
    return shoestring.ByName(recipes, default="auto") if recipes else None


def _is_mask(values: Values) -> bool:
    return is_float(values) and are_whole_numbers(values)


def _has_twin(name: str, model: Tensors, base: Tensors) -> bool:
    twin, values = base.get(name), model[name]
    return twin is not None and (twin.shape, twin.dtype) == (values.shape, values.dtype)


def _split(model: Tensors, base: Tensors) -> tuple[Tensors, Tensors]:
    """Cuts the model before its first tensor with no twin."""
    twins = {name: model[name] for name in takewhile(lambda n: _has_twin(n, model, base), model)}
    return twins, {name: values for name, values in model.items() if name not in twins}
