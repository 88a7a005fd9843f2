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
    """Makes the patches that keep many receivers on one version of a model.

    It holds a copy of what every receiver has, called the replica. Each patch is a packet whose
    base is the replica, and receivers take it with `apply` or `unpack`. With no budget and no
    policy, patches are exact. A Publisher pickles.

    Args:
        initial: The first replica, which is copied. It fixes the names, dtypes and shapes.
        max_bytes: A cap on each patch, in bytes or like "50kB".
        ratio: A cap of the published tensors' own bytes divided by this.
        bits: A cap of this many bits for each element.
        snr: As for `pack`.
        effort: As for `pack`.
        policy: As for `pack`.
        roles: As for `pack`.
        error_feedback: Give True if each model is computed from the replica, as in federated
            rounds. What a patch missed is then added to the next. Give False if each is computed
            from your own exact model, as in weight sync. None acts as False, but `publish` then
            raises if it sees that the models are computed from the replica.
        history: The most patches that are kept for `catch_up`. Old ones are also dropped once
            together they outweigh the model.
        threads: As for `pack`.

    Examples:
        >>> import numpy as np, shoestring
        >>> publisher = shoestring.Publisher({"w": np.zeros(3)})
        >>> (full_copy,) = publisher.catch_up(None)
        >>> weights = shoestring.unpack(full_copy)  # on a new receiver
        >>> shoestring.apply(publisher.publish({"w": np.ones(3)}), weights)
        >>> shoestring.fingerprint(weights) == publisher.fingerprint, publisher.error
        (True, 0.0)
        >>> shoestring.Publisher.load(publisher.save()).replica
        {'w': array([1., 1., 1.])}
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
        """Makes the next patch, and applies it to the replica as a receiver would.

        Args:
            model: The new tensors. A tensor that is left out stays as it is, or follows one that it
                was tied to in `initial`. It does not count towards `ratio` or `bits`.
            extras: As for `pack`.

        Returns:
            A patch that moves the replica towards `model`, or with no budget onto it.

        Raises:
            WrongBase: The replica has no tensor with the name, dtype and shape of one in `model`.
            NonFinite: With error feedback, a value that has changed is NaN or infinite.
            BudgetTooSmall: The headers and the tensors that must be exact exceed the cap.
            Error: The last few models show that `error_feedback` is set wrongly for them.
        """
        return self._publisher.publish(to_core(model, "model", dense=True), to_extras(extras))

    @property
    def error(self) -> float:
        """How far the latest patch has left the replica from its model, as a share of the gap.

        It is `‖model - new replica‖ / ‖model - old replica‖`, over the same tensors as
        `Sender.error`. It is 0 for an exact patch and until `publish` is called, and is not saved.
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
        """Finds the packets that bring a receiver up to date.

        Args:
            fingerprint: The `shoestring.fingerprint` of the receiver's tensors, or None if it has
                none yet.

        Returns:
            Packets to apply in order: the patches that it missed or one exact full copy, whichever
            is smaller. The list is empty if it is up to date. For None or an unknown fingerprint,
            it holds the full copy.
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
        """Saves the settings, the replica, the history and any residual.

        Returns:
            Bytes for `load`, which every later release will read.
        """
        return self._publisher.save()

    @classmethod
    def load(
        cls, data: Data, *, framework: Framework | None = None, threads: int | None = None
    ) -> "Publisher":
        """Restores a saved Publisher.

        Args:
            data: What `save` returned.
            framework: "torch" to have `replica` give torch tensors. By default it gives NumPy's.
            threads: As for `pack`.

        Returns:
            A Publisher that goes on exactly as the saved one would have.

        Raises:
            CorruptPacket: The bytes are cut short or damaged, or are not a saved Publisher.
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
