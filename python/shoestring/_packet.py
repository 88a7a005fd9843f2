"""Tensors to packets and back, with no state in between."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shoestring import _core
from shoestring._arguments import (
    Data,
    Effort,
    Roles,
    pack_options,
    thread_count,
    to_bytes,
    to_extras,
    unpack_options,
)
from shoestring._arrays import Arrays, Destination, Framework, base_to_core, to_core
from shoestring._live_base import check_base_is_apart
from shoestring._policy import Policy, policy_to_core


def pack(
    tensors: Arrays,
    base: Arrays | None = None,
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
) -> bytes:
    """Packs tensors within a budget, or bit for bit if there is neither a budget nor a policy.

    Integers, bools, scalars, extras and any tensor that holds a NaN or an infinity travel exactly.

    Args:
        tensors: A mapping from names to arrays, or a list of arrays. It is never written to.
        base: A model that the receiver holds too. Only the differences from it travel.
        max_bytes: A hard cap on the whole packet, in bytes or like "50kB".
        ratio: A hard cap of the tensors' own bytes divided by this.
        bits: A hard cap of this many bits for each element.
        snr: A floor in dB on each lossy tensor's difference, met in the fewest bytes.
        effort: "best" looks for low-rank structure; "fast" is several times quicker.
        policy: A recipe such as "topk(0.01)+signsplit8", or a `Policy`. Tensors that it leaves to
            "auto" share what remains of the cap.
        roles: One role for all tensors, or names to roles. Each role gets a share of the cap.
        extras: Named bools, integers, floats, strings and lists of them.
        threads: By default the usable CPUs, or OMP_NUM_THREADS if that is lower.

    Raises:
        BudgetTooSmall: The headers and the exact tensors exceed the cap.
        WrongBase: A tensor has no twin of its name, dtype and shape in the base. Or the base is no
            copy, but the very memory of the tensors.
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
    views = to_core(tensors), base_to_core(base)
    check_base_is_apart(tensors, base, may_be_a_flush=False)
    return _core.pack(*views, options, to_extras(extras))


def unpack(
    data: Data,
    base: Arrays | None = None,
    *,
    framework: Framework | None = None,
    max_decoded_bytes: int | str | None = None,
    threads: int | None = None,
) -> Any:
    """Gives the packed tensors as a dict, or as a list if a list was packed.

    Args:
        data: A packet, trusted or not.
        base: The base that the packet was made against, if it had one.
        framework: "numpy" or "torch". By default, results take the framework and device of the
            base, and are NumPy arrays if there is none.
        max_decoded_bytes: The most that a packet with no base may unpack to; 8 GiB by default.
        threads: As for `pack`. The result does not depend on it.

    Raises:
        CorruptPacket: The bytes are cut, damaged or foreign.
        WrongBase: The base is missing, or is not the packet's own.
        Unsupported: The packet is over the limit, or from a newer shoestring.
    """
    destination = Destination(base, framework)
    options = unpack_options(max_decoded_bytes, threads)
    return destination(_core.unpack(to_bytes(data), base_to_core(base), options))


@dataclass(frozen=True)
class EntryInfo:
    """One tensor in a packet.

    A packet leaves `name`, `dtype` and `shape` to its base, so they are None if it has one and
    `inspect` was not given it. `nbytes` is what the entry takes in the packet.
    """

    name: str | None
    dtype: str | None
    shape: tuple[int, ...] | None
    role: str
    codec: str
    nbytes: int


@dataclass(frozen=True)
class PacketInfo:
    """What a packet holds. `base_fingerprint` is None if it needs no base."""

    nbytes: int
    base_fingerprint: str | None
    extras: dict[str, Any]
    entries: list[EntryInfo]


def inspect(data: Data, base: Arrays | None = None, *, threads: int | None = None) -> PacketInfo:
    """Lists a packet's extras and entries without decoding its values. Raises as `unpack` does."""
    return to_info(_core.inspect(to_bytes(data), base_to_core(base), thread_count(threads)))


def to_info(fields: "_core.Info") -> PacketInfo:
    """Takes what the core tells of a packet."""
    nbytes, base_fingerprint, extras, entries = fields
    return PacketInfo(
        nbytes,
        None if base_fingerprint is None else f"{base_fingerprint:016x}",
        extras,
        [
            EntryInfo(name, dtype, None if shape is None else tuple(shape), role, codec, size)
            for name, dtype, shape, role, codec, size in entries
        ],
    )


def fingerprint(tensors: Arrays, *, threads: int | None = None) -> str:
    """Hashes names, dtypes, shapes and values to 16 hexadecimal digits.

    Framework, device, strides, the order of names and a layer's extra state do not count.
    """
    return f"{_core.fingerprint(to_core(tensors, dense=True), thread_count(threads)):016x}"
