"""Keeping many replicas of one model in step."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from shoestring import _core
from shoestring._arguments import (
    Data,
    Effort,
    Roles,
    count,
    pack_options,
    thread_count,
    to_bytes,
    to_extras,
)
from shoestring._arrays import Arrays, Destination, Framework, check_framework, stand_ins, to_core
from shoestring._errors import Error
from shoestring._policy import Policy, policy_to_core

_State: TypeAlias = tuple[bytes, dict[str, Any], Framework | None, int | None]


class Publisher:
    """Makes patches for receivers that all hold its replica, bit for bit. It pickles.

    Receivers take each patch with `shoestring.apply` or `shoestring.unpack`. The arguments not
    listed here are those of `shoestring.pack`; with no budget and no policy, patches are exact.

    Args:
        initial: The first replica. It is copied.
        error_feedback: True if each model is computed from the replica, as in federated rounds:
            what a patch missed is then added to the next. False if it is computed from the exact
            model before it, whose difference from the replica holds that already. None is as False,
            but `publish` raises if it sees that the models follow the replica.
        history: The most patches that are kept for `catch_up`.
    """

    def __init__(
        self,
        initial: Arrays,
        *,
        max_bytes: int | str | None = None,
        ratio: float | None = None,
        bits: float | None = None,
        snr: float | None = None,
        effort: Effort = "best",
        policy: Policy | str | None = None,
        roles: Roles | None = None,
        error_feedback: bool | None = None,
        history: int = 64,
        threads: int | None = None,
    ) -> None:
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
        self._threads = threads
        self._publisher = _core.Publisher(
            to_core(initial, "initial", dense=True),
            options,
            None if error_feedback is None else bool(error_feedback),
            count("history", history),
        )
        self._like = stand_ins(initial)
        self._framework: Framework | None = None

    def publish(self, model: Arrays, *, extras: Mapping[str, Any] | None = None) -> bytes:
        """Gives a patch that moves the replica towards `model`.

        A tensor that it leaves out stays, or follows one that it was tied to in `initial`.

        Raises:
            WrongBase: A tensor has no twin of its name, dtype and shape in the replica.
            NonFinite: With error feedback, a value that changed is NaN or infinite.
            BudgetTooSmall: The headers and the exact tensors exceed the cap.
            Error: The last few models show that `error_feedback` is wrong for them.
        """
        return self._publisher.publish(to_core(model, "model", dense=True), to_extras(extras))

    @property
    def error(self) -> float:
        """How far the latest patch has left the replica from its model, as a share of the gap.

        It is `‖model - new replica‖ / ‖model - old replica‖` over all floating-point values. It is
        0 for an exact patch and until `publish` is called, and is not saved.
        """
        return self._publisher.error()

    @property
    def replica(self) -> Any:
        """A fresh copy of what every receiver holds, in the framework and device of `initial`."""
        return Destination(self._like, self._framework)(self._publisher.replica())

    @property
    def fingerprint(self) -> str:
        """The `shoestring.fingerprint` of the replica."""
        return f"{self._publisher.fingerprint():016x}"

    def catch_up(self, fingerprint: str | None) -> list[bytes]:
        """Gives the packets that bring a receiver up to date, in order.

        They are the patches that it missed, or else one full copy, whichever is smaller.

        Args:
            fingerprint: The `shoestring.fingerprint` of its tensors, or None if it has none yet.
        """
        if fingerprint is None:
            return self._publisher.catch_up(None)
        if not isinstance(fingerprint, str) or not re.fullmatch("[0-9a-fA-F]{16}", fingerprint):
            raise Error(
                "catch_up takes None or the 16 digits from shoestring.fingerprint, "
                f"not {fingerprint!r:.60}"
            )
        return self._publisher.catch_up(int(fingerprint, 16))

    def save(self) -> bytes:
        """Gives the budget and all state, for `load`."""
        return self._publisher.save()

    @classmethod
    def load(
        cls, data: Data, *, framework: Framework | None = None, threads: int | None = None
    ) -> "Publisher":
        """Gives a Publisher that goes on exactly as the saved one would have.

        Its replica comes as NumPy arrays, unless `framework` is "torch".

        Raises:
            CorruptPacket: The bytes are cut, damaged or foreign.
        """
        check_framework(framework)
        publisher = cls.__new__(cls)
        publisher.__setstate__((to_bytes(data), {}, framework, threads))
        return publisher

    def _view(self) -> Any:
        """Gives the replica itself as NumPy arrays, which each `publish` changes."""
        return Destination(None, "numpy")(self._publisher.view())

    def __getstate__(self) -> _State:
        return self.save(), self._like, self._framework, self._threads

    def __setstate__(self, state: _State) -> None:
        saved, self._like, self._framework, self._threads = state
        self._publisher = _core.Publisher.load(saved, thread_count(self._threads))
