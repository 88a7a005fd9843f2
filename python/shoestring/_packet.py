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
from shoestring._arrays import Arrays, Framework, to_core
from shoestring._base import AnyBase, Base, check_is_a_copy, destination_for, open_base
from shoestring._modules import state_of
from shoestring._policy import Policy, policy_to_core


def pack(
    tensors: Arrays,
    base: AnyBase = None,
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
    """Turns tensors into a packet, with the least error that a budget allows.

    Give at most one of `max_bytes`, `ratio`, `bits` and `snr`. With none, and no policy, every bit
    arrives. Integers, bools, scalars, extras and any tensor that holds a NaN or an infinity always
    travel exactly.

    `pack` keeps no state, so what does not fit is lost. A `Sender` sends it later.

    Args:
        tensors: A mapping from names to arrays, or a list of arrays, from NumPy, torch or anything
            with DLPack. They are never written to.
        base: A model that the receiver holds too, so that only the differences from it travel. It
            must be a copy, such as a `Base`, and not a live `state_dict()`.
        max_bytes: A cap on the whole packet, in bytes or like "50kB".
        ratio: A cap of the tensors' own bytes divided by this.
        bits: A cap of this many bits for each element.
        snr: The least signal-to-noise ratio, in dB, of each lossy tensor's difference from its
            base. The packet is as small as that allows.
        effort: "best" looks for low-rank structure. "fast" does not, and is several times quicker.
        policy: A recipe such as "topk(0.01)+signsplit8", or a `Policy`. The tensors that it leaves
            to "auto" share what remains of the cap.
        roles: One role for all tensors, or a mapping from names to roles. For a list, the keys are
            positions. Each role gets its own share of the cap. The roles are "parameter",
            "gradient", "activation", "optimizer", "control_variate" and "buffer".
        extras: Named values to send along: bools, 64-bit integers, floats, strings, and flat lists
            of them. `inspect` reads them.
        threads: How many threads to use. The default is the number of usable CPUs, or
            OMP_NUM_THREADS if that is lower. Results do not depend on it.

    Returns:
        The packet.

    Raises:
        BudgetTooSmall: The headers and the tensors that must be exact exceed the cap.
        WrongBase: The base has no tensor with the name, dtype and shape of one of the tensors. Or
            the base is not a copy, but lies in the tensors' own memory.
        Unsupported: A value cannot be packed.

    Examples:
        >>> import numpy as np, shoestring
        >>> old = {"w": np.random.default_rng(0).standard_normal((500, 400), np.float32)}
        >>> new = {"w": old["w"] * 0.99}
        >>> len(shoestring.pack(new, base=old, max_bytes="8kB")) <= 8000
        True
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
    views = to_core(tensors), open_base(base)
    check_is_a_copy(base, tensors, has_residual=False)
    return _core.pack(*views, options, to_extras(extras))


def unpack(
    data: Data,
    base: AnyBase = None,
    *,
    framework: Framework | None = None,
    max_decoded_bytes: int | str | None = None,
    threads: int | None = None,
) -> Any:
    """Turns a packet back into tensors.

    Args:
        data: A packet, which need not be trusted.
        base: The base that the packet was made against, if it had one.
        framework: "numpy" or "torch". By default, the results have the framework and device of the
            base, and are NumPy arrays if there is no base.
        max_decoded_bytes: The most that the tensors with no base may unpack to, in bytes or like
            "1GB". The default is 8 GiB.
        threads: As for `pack`.

    Returns:
        The tensors that were packed: a dict, or a list if a list was packed. They are the new
        values, and not their differences from the base.

    Raises:
        CorruptPacket: The bytes are cut short or damaged, or are not a packet.
        WrongBase: The base is missing, or is not the one that the packet was made against.
        Unsupported: The packet is over the limit, or is from a newer shoestring.

    Examples:
        >>> import numpy as np, shoestring
        >>> old, new = {"w": np.array([1.0, 2.0])}, {"w": np.array([1.0, 2.5])}
        >>> shoestring.unpack(shoestring.pack(new, base=old), base=old)
        {'w': array([1. , 2.5])}
    """
    destination = destination_for(base, framework)
    options = unpack_options(max_decoded_bytes, threads)
    return destination(_core.unpack(to_bytes(data), open_base(base), options))


@dataclass(frozen=True)
class EntryInfo:
    """One tensor in a packet.

    A packet with a base does not store names, dtypes or shapes. So those three are None unless
    `inspect` was given that base.

    Attributes:
        name: The tensor's name. In a list, it is the position as text.
        dtype: The name of its dtype, such as "float32".
        shape: Its shape.
        role: Its role, such as "parameter".
        codec: How it is coded, such as "lowrank" or "topk+signsplit8". It is "tied" if the tensor
            shares the values of an earlier entry.
        nbytes: What it takes in the packet, its own header included.

    Examples:
        >>> import numpy as np, shoestring
        >>> packet = shoestring.pack({"w": np.ones((30, 20), np.float32)}, policy="fp16")
        >>> (entry,) = shoestring.inspect(packet).entries
        >>> entry.name, entry.dtype, entry.shape, entry.role, entry.codec
        ('w', 'float32', (30, 20), 'parameter', 'fp16')
    """

    name: str | None
    dtype: str | None
    shape: tuple[int, ...] | None
    role: str
    codec: str
    nbytes: int


@dataclass(frozen=True)
class PacketInfo:
    """What a packet holds.

    Attributes:
        nbytes: The size of the whole packet.
        base_fingerprint: The `fingerprint` of the base that it needs, or None if it needs none.
        extras: The named values that were sent along.
        entries: Its tensors, in order.
        result_fingerprint: The `fingerprint` of the model that it leads to. A `Publisher` records
            this in its patches and full copies. For other packets it is None.

    Examples:
        >>> import numpy as np, shoestring
        >>> old, new = {"w": np.zeros(3)}, {"w": np.ones(3)}
        >>> info = shoestring.inspect(shoestring.pack(new, base=old))
        >>> info.base_fingerprint == shoestring.fingerprint(old)
        True
    """

    nbytes: int
    base_fingerprint: str | None
    extras: dict[str, Any]
    entries: list[EntryInfo]
    result_fingerprint: str | None = None


def inspect(data: Data, base: AnyBase = None, *, threads: int | None = None) -> PacketInfo:
    """Checks a packet's checksum and lists what it holds, without decoding its values.

    Args:
        data: A packet, which need not be trusted.
        base: The base that the packet was made against. You need it only to see the tensors' names,
            dtypes and shapes.
        threads: As for `pack`.

    Returns:
        The packet's size, its base's fingerprint, its extras and its entries.

    Raises:
        CorruptPacket: The bytes are cut short or damaged, or are not a packet.
        WrongBase: The base is not the one that the packet was made against.
        Unsupported: The packet is from a newer shoestring.

    Examples:
        >>> import numpy as np, shoestring
        >>> shoestring.inspect(shoestring.pack({"w": np.ones(3)}, extras={"round": 3})).extras
        {'round': 3}
    """
    return to_info(_core.inspect(to_bytes(data), open_base(base), thread_count(threads)))


def to_info(fields: "_core.Info") -> PacketInfo:
    """Takes what the core tells of a packet."""
    nbytes, base_fingerprint, extras, entries, result = fields
    return PacketInfo(
        nbytes,
        None if base_fingerprint is None else f"{base_fingerprint:016x}",
        extras,
        [
            EntryInfo(name, dtype, None if shape is None else tuple(shape), role, codec, size)
            for name, dtype, shape, role, codec, size in entries
        ],
        None if result is None else f"{result:016x}",
    )


def fingerprint(tensors: Arrays | Base | Any, *, threads: int | None = None) -> str:
    """Hashes a model's names, dtypes, shapes and values.

    The framework, the device, the memory layout, the order of the names and a layer's extra state
    make no difference. It catches accidents, and not forgery.

    Args:
        tensors: A mapping from names to arrays, a list of arrays, a torch module or a `Base`.
        threads: As for `pack`.

    Returns:
        16 hexadecimal digits.

    Examples:
        >>> import numpy as np, shoestring
        >>> a, b = np.zeros(3), np.ones(3)
        >>> shoestring.fingerprint({"a": a, "b": b}) == shoestring.fingerprint({"b": b, "a": a})
        True
    """
    if isinstance(tensors, Base):
        return tensors.fingerprint
    return (
        f"{_core.fingerprint(to_core(state_of(tensors), dense=True), thread_count(threads)):016x}"
    )
