"""Packing with error feedback."""

from collections.abc import Mapping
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
)
from shoestring._arrays import Arrays, Destination, to_core
from shoestring._base import AnyBase, check_is_a_copy, open_base
from shoestring._policy import Policy, policy_to_core


class Sender:
    """Packs one update after another, and sends later what did not fit.

    What a packet could not carry stays behind as a residual, which is added to the next update of
    the same name. The residual takes one float32 copy of the model.

    Use a Sender if each update is computed from what the receiver holds, as gradients and federated
    rounds are. To keep a receiver near your own exact model, use a `Publisher`. A Sender pickles.

    Args:
        max_bytes: A cap on each packet, in bytes or like "50kB".
        ratio: A cap of the tensors' own bytes divided by this.
        bits: A cap of this many bits for each element.
        snr: As for `shoestring.pack`.
        effort: As for `shoestring.pack`.
        policy: As for `shoestring.pack`.
        roles: As for `shoestring.pack`.
        threads: As for `shoestring.pack`.

    Examples:
        Top-k sends the larger value first, and the smaller one in the next packet.

        >>> import numpy as np, shoestring
        >>> sender = shoestring.Sender(policy="topk(0.01)")
        >>> update = np.zeros(100)
        >>> update[:2] = 4.0, 3.0
        >>> shoestring.unpack(sender.pack({"w": update}))["w"][:2], round(sender.error, 1)
        (array([4., 0.]), 0.6)
        >>> packet = sender.pack({"w": np.zeros(100)})
        >>> shoestring.unpack(packet)["w"][:2]
        array([0., 3.])

        That packet is lost, and the client restarts. Its content is still sent.

        >>> sender.reclaim(packet)
        >>> sender = shoestring.Sender.load(sender.save())
        >>> shoestring.unpack(sender.pack({"w": np.zeros(100)}))["w"][:2]
        array([0., 3.])
    """

    def __init__(
        self,
        *,
        max_bytes: int | str | None = None,
        ratio: float | None = None,
        bits: float | None = None,
        snr: float | None = None,
        effort: Effort = "best",
        policy: Policy | str | None = None,
        roles: Roles | None = None,
        threads: int | None = None,
    ) -> None:
        self._threads, self._has_packed = threads, False
        self._sender = _core.Sender(
            pack_options(
                max_bytes=max_bytes,
                ratio=ratio,
                bits=bits,
                snr=snr,
                effort=effort,
                roles=roles,
                policy=policy_to_core(policy),
                threads=threads,
            )
        )

    def pack(
        self,
        tensors: Arrays,
        base: AnyBase = None,
        *,
        extras: Mapping[str, Any] | None = None,
    ) -> bytes:
        """Packs the update plus the residual, and keeps what the packet lacks as the next residual.

        Args:
            tensors: As for `shoestring.pack`.
            base: As for `shoestring.pack`.
            extras: As for `shoestring.pack`.

        Returns:
            The packet.

        Raises:
            NonFinite: A value that differs from the base is NaN or infinite.
            BudgetTooSmall: The headers and the tensors that must be exact exceed the cap.
            WrongBase: The base does not fit the tensors, or is not a copy.
            Error: A name has another dtype or shape than before. Or the last few models were not
                computed from their bases, so that the residual counts twice.
        """
        views = to_core(tensors), open_base(base)
        check_is_a_copy(base, tensors, has_residual=self._has_packed)
        data = self._sender.pack(*views, to_extras(extras))
        self._has_packed = True
        return data

    def reclaim(self, data: Data) -> None:
        """Takes back a packet that was lost or refused, so that its content is sent again later.

        The latest packet can always be reclaimed. So can up to 15 before it, as memory allows.

        Args:
            data: A packet that this Sender made.

        Raises:
            Error: The packet is from another Sender, is too old, or has been reclaimed already.
        """
        self._sender.reclaim(to_bytes(data))

    @property
    def error(self) -> float:
        """How far the latest packet decodes from its tensors, as a share of their update.

        It is `‖tensors - decoded‖ / ‖tensors - base‖` over the floating-point tensors, without
        running statistics and scalars. It is 1 for a packet that carries nothing. It may exceed 1,
        since a packet also carries the residual, and is infinite if that is all it carries. It is 0
        until `pack` is called, and is not saved.
        """
        return self._sender.error()

    def save(self) -> bytes:
        """Saves the settings and the residual.

        Returns:
            Bytes for `load`, which every later release will read.
        """
        return self._sender.save()

    @classmethod
    def load(cls, data: Data, *, threads: int | None = None) -> "Sender":
        """Restores a saved Sender.

        Args:
            data: What `save` returned.
            threads: As for `shoestring.pack`. It is the one setting that is not saved.

        Returns:
            A Sender that goes on exactly as the saved one would have.

        Raises:
            CorruptPacket: The bytes are cut short or damaged, or are not a saved Sender.
        """
        sender = cls.__new__(cls)
        sender.__setstate__((to_bytes(data), threads))
        return sender

    def _residuals(self) -> Any:
        """Gives NumPy copies of the residuals, by name. One of zeros may be absent."""
        return Destination(None, "numpy")(self._sender.residuals())

    def _set_budget(self, max_bytes: int | None, effort: Effort, roles: Roles) -> None:
        """Replaces all settings, and keeps the residual."""
        options = pack_options(
            max_bytes=max_bytes, effort=effort, roles=roles, threads=self._threads
        )
        self._sender.set_options(options)

    def __getstate__(self) -> tuple[bytes, int | None]:
        return self.save(), self._threads

    def __setstate__(self, state: tuple[bytes, int | None]) -> None:
        saved, self._threads = state
        self._has_packed = True
        self._sender = _core.Sender.load(saved, thread_count(self._threads))
