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
    dtype_name,
    pack_options,
    thread_count,
    to_bytes,
    to_extras,
)
from shoestring._arrays import (
    Arrays,
    Destination,
    Framework,
    check_framework,
    named_items,
    stand_ins,
    to_core,
)
from shoestring._errors import Error, Unsupported
from shoestring._modules import config_of, state_of
from shoestring._patterns import Patterns, Selection
from shoestring._policy import Policy, policy_to_core
from shoestring._store.files import Location, open_files
from shoestring._store.layout import check_extras
from shoestring._store.shelf import Shelf
from shoestring._store.writer import Writer

_State: TypeAlias = tuple[bytes, dict[str, Any], Framework | None, int | None]


class Publisher:
    """Makes the patches that keep many receivers on one version of a model.

    It holds a copy of what every receiver has, called the replica. Each patch is a packet whose
    base is the replica. With a store, receivers get them through a `Subscriber`. Otherwise you send
    them, and they take each with `apply` or `unpack`. With no budget and no policy, patches are
    exact. A Publisher with no store pickles.

    Args:
        initial: The first replica, which is copied: a torch module, a state dict or a list. It
            fixes the names, dtypes and shapes.
        store: A folder, or a URL that fsspec knows, such as "s3://bucket/run". An empty store gets
            `initial` as step 0. With any other, the replica becomes the store's newest version, and
            the next `publish` goes on from there.
        dtype: bfloat16, float16 or float32, in which to publish the floating-point tensors. They
            are cast as they are read. Quantized weights and their scales stay as they are.
        uncast: Further tensors that `dtype` leaves alone: names, patterns such as "*.bias", or a
            function that tells of each name.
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
        history: The most patches that are kept for `catch_up`: by default 64, or none with a
            store. Old ones are also dropped once together they outweigh the model.
        copy_every: The number of versions between the full copies in a store. By default there is
            one whenever a new worker would otherwise take too long.
        storage_options: For fsspec, such as `{"endpoint_url": ...}`.
        threads: As for `pack`.

    Examples:
        >>> import numpy as np, shoestring
        >>> publisher = shoestring.Publisher({"w": np.zeros(3)})
        >>> (full_copy,) = publisher.catch_up(None)
        >>> weights = shoestring.unpack(full_copy)  # on a new receiver
        >>> shoestring.apply(publisher.publish({"w": np.ones(3)}), weights)
        ['w']
        >>> shoestring.fingerprint(weights) == publisher.fingerprint, publisher.error
        (True, 0.0)
        >>> shoestring.Publisher.load(publisher.save()).replica
        {'w': array([1., 1., 1.])}

        With a store:

        >>> publisher = shoestring.Publisher({"w": np.zeros(3)}, store="run", dtype="bfloat16")
        >>> patch = publisher.publish({"w": np.ones(3)}, step=1)
        >>> publisher.close()
    """

    def __init__(
        self,
        initial: Arrays | Any,
        *,
        store: Location | None = None,
        dtype: Any = None,
        uncast: Patterns = (),
        max_bytes: int | str | None = None,
        ratio: float | None = None,
        bits: float | None = None,
        snr: float | None = None,
        effort: Effort = "best",
        policy: Policy | str | None = None,
        roles: Roles | None = None,
        error_feedback: bool | None = None,
        history: int | None = None,
        copy_every: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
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
        cast_to = None if dtype is None else dtype_name(dtype)
        if cast_to is not None and not _core.is_dtype(cast_to):
            raise Error(f"dtype must be bfloat16, float16 or float32, not {cast_to!r}")
        if copy_every is not None and (store is None or count("copy_every", copy_every) < 1):
            raise Error("copy_every needs a store, and must be at least 1")
        files = None if store is None else open_files(store, storage_options)
        state = state_of(initial)
        self._threads = threads
        self._publisher = _core.Publisher(
            to_core(state, "initial", dense=True),
            options,
            None if error_feedback is None else bool(error_feedback),
            (0 if files else 64) if history is None else count("history", history),
            cast_to,
            Selection("uncast", uncast).of([name for name, _ in named_items(state, "initial")]),
        )
        self._like = stand_ins(state)
        self._framework: Framework | None = None
        self._writer: Writer | None = None
        if files:
            is_exact = all(x is None for x in (max_bytes, ratio, bits, snr, policy))
            shelf = Shelf(
                files, self._publisher, is_exact=is_exact, copy_every=copy_every, threads=threads
            )
            self._writer = Writer(files, self._publisher, shelf)
            self._writer.start(_extra_state_of(state), config_of(initial, cast_to))

    def publish(
        self,
        model: Arrays | Any,
        *,
        step: int | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> bytes:
        """Makes the next patch, and applies it to the replica as a receiver would.

        With a store, workers can fetch the new version once this returns.

        Args:
            model: The new tensors, or a module. A tensor that is left out stays as it is, or
                follows one that it was tied to in `initial`. It counts towards no ratio.
            step: The trainer's step, which travels as the extra "step". In a store, it is by
                default one more than the last.
            extras: As for `pack`.

        Returns:
            A patch that moves the replica towards `model`, or with no budget onto it.

        Raises:
            WrongBase: The replica has no tensor with the name, dtype and shape of one in `model`.
            NonFinite: With error feedback, a value that has changed is NaN or infinite.
            BudgetTooSmall: The headers and the tensors that must be exact exceed the cap.
            StoreError: The store cannot be written. The patch will go with the next one.
            Error: Another publisher has written to the store. Or the last few models show that
                `error_feedback` is set wrongly for them.
        """
        state, named = state_of(model), to_extras(extras)
        tensors = to_core(state, "model", dense=True)
        if step is not None and named.setdefault("step", count("step", step)) != step:
            raise Error(f"step is {step}, but the extra of that name is {named['step']!r}")
        if self._writer is None:
            return self._publisher.publish(tensors, named)
        check_extras(named)
        with self._writer.next_version():
            named["step"] = count("step", named.get("step", self._writer.step + 1))
            patch = self._publisher.publish(tensors, named)
            self._writer.commit(patch, named, _extra_state_of(state))
        return patch

    def close(self) -> None:
        """Waits for any work on the store, and lets another process's publisher have it.

        A program that ends does both by itself.
        """
        if self._writer:
            self._writer.close()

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
            Bytes for `load`, which every later release will read. They say nothing of a store.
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
        if self._writer:
            raise Unsupported(
                "a store has one Publisher; to restart, give a new one the same store"
            )
        return self.save(), self._like, self._framework, self._threads

    def __setstate__(self, state: _State) -> None:
        saved, self._like, self._framework, self._threads = state
        self._publisher = _core.Publisher.load(saved, thread_count(self._threads))
        self._writer = None


def _extra_state_of(state: Arrays) -> dict[str, Any]:
    return {name: x for name, x in named_items(state, "model") if _core.is_extra_state(name)}
