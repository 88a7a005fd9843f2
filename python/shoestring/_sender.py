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
from shoestring._arrays import Arrays, Destination, base_to_core, to_core
from shoestring._live_base import check_base_is_apart
from shoestring._policy import Policy, policy_to_core


class Sender:
    """Packs one update after another, and sends later what did not fit.

    What a packet could not carry stays behind as a residual, and is added to the next update of
    that name. This suits updates that are computed from what the receiver holds, such as gradients
    or federated rounds. The arguments are those of `shoestring.pack`. A Sender pickles.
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
        self._threads, self._may_owe = threads, False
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
        base: Arrays | None = None,
        *,
        extras: Mapping[str, Any] | None = None,
    ) -> bytes:
        """Packs the update plus the residual, and keeps what the packet lacks.

        Raises:
            NonFinite: A value that differs from the base is NaN or infinite.
            Error: A name has another dtype or shape than before. Or the last few models did not
                follow their bases, so that the residual counts twice. And as `shoestring.pack`.
        """
        views = to_core(tensors), base_to_core(base)
        check_base_is_apart(tensors, base, may_be_a_flush=self._may_owe)
        data = self._sender.pack(*views, to_extras(extras))
        self._may_owe = True
        return data

    def reclaim(self, data: Data) -> None:
        """Takes back a packet that never counted, so that its content is sent again later.

        The latest packet can always be reclaimed, and up to 15 before it.

        Raises:
            Error: The packet is foreign, too old, or already reclaimed.
        """
        self._sender.reclaim(to_bytes(data))

    @property
    def error(self) -> float:
        """How far the latest packet decodes from its tensors, as a share of their update.

        It is `‖tensors - decoded‖ / ‖tensors - base‖` over all floating-point values. It may exceed
        1, since a packet also carries what earlier ones owed. It is 0 until `pack` is called, and
        is not saved.
        """
        return self._sender.error()

    def save(self) -> bytes:
        """Gives the budget and all state, for `load`."""
        return self._sender.save()

    @classmethod
    def load(cls, data: Data, *, threads: int | None = None) -> "Sender":
        """Gives a Sender that goes on exactly as the saved one would have.

        Raises:
            CorruptPacket: The bytes are cut, damaged or foreign.
        """
        sender = cls.__new__(cls)
        sender.__setstate__((to_bytes(data), threads))
        return sender

    def _residuals(self) -> Any:
        """Gives NumPy copies of what is owed, by name. A tensor that owes nothing may be absent."""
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
        self._may_owe = True
        self._sender = _core.Sender.load(saved, thread_count(self._threads))
