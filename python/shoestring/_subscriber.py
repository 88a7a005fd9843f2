"""Following the model that a Publisher keeps in a store."""

import logging
import math
import time
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

from shoestring._arguments import count, real, unpack_options
from shoestring._arrays import Framework, check_framework
from shoestring._errors import StoreError
from shoestring._modules import is_module
from shoestring._patterns import Patterns, Selection
from shoestring._store.files import Location, open_files
from shoestring._store.follower import Background, Follower, Stage, pause_after
from shoestring._store.replicas import ModelReplica, OwnReplica
from shoestring._update import Update

_LOG = logging.getLogger("shoestring")
_DEFAULT_LIMIT = "2TiB"


class Subscriber:
    """Follows the weights that a `Publisher` writes to a store. It only reads from that.

    It may start at any time, even before the publisher, and may skip any number of steps. Without
    `model`, it holds one copy of the weights in host memory.

    Args:
        store: A folder, or a URL that fsspec knows, such as "s3://bucket/run".
        framework: "torch" to get torch tensors. By default you get NumPy's.
        model: A torch module, or a dict of writable arrays, for `Update.apply` to patch in place.
            Its tensors must have the published names, dtypes and shapes. It may lack some of them
            or have others. If it does both, give `only`.
        only: The tensors to follow: names, patterns such as "layers.0.*", or a function that tells
            of each published name. By default it follows all.
        background: Give True to have a thread fetch and decode. `fetch` then returns at once.
        storage_options: For fsspec, such as `{"endpoint_url": ...}`.
        max_decoded_bytes: The most that a full copy may unpack to, in bytes or like "1GB". The
            default is 2 TiB.
        threads: As for `pack`.

    Examples:
        >>> import numpy as np, shoestring
        >>> publisher = shoestring.Publisher({"w": np.zeros(3)}, store="run")
        >>> patch = publisher.publish({"w": np.ones(3)}, step=1)
        >>> weights = {"w": np.full(3, 7.0)}
        >>> subscriber = shoestring.Subscriber("run", model=weights)
        >>> subscriber.wait(step=1).apply(), weights, subscriber.fetch()
        (['w'], {'w': array([1., 1., 1.])}, None)
        >>> subscriber.bytes_fetched < 200
        True
        >>> weights["w"][0] = 0
        >>> subscriber.reset()
        >>> subscriber.fetch().apply(), weights
        (['w'], {'w': array([1., 1., 1.])})
        >>> subscriber.close()
    """

    def __init__(
        self,
        store: Location,
        *,
        framework: Framework | None = None,
        model: Any = None,
        only: Patterns | None = None,
        background: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        max_decoded_bytes: int | str | None = None,
        threads: int | None = None,
    ) -> None:
        check_framework(framework)
        self._framework = "torch" if is_module(model) else framework
        limit = _DEFAULT_LIMIT if max_decoded_bytes is None else max_decoded_bytes
        options = unpack_options(limit, threads)
        chosen = None if only is None else Selection("only", only)
        own = partial(OwnReplica, chosen, options)
        make_replica = own if model is None else partial(ModelReplica, model, chosen, options)
        self._follower = Follower(open_files(store, storage_options), make_replica)
        self._background = Background(self._follower) if background else None
        if self._background:
            weakref.finalize(self, self._background.stop)

    def fetch(self) -> Update | None:
        """Gets the newest version, by the cheapest route from the last one.

        Returns:
            The update, or None if there is nothing new. An update that you began to take and did
            not finish counts as new.

        Raises:
            StoreError: The store cannot be read, or a file is missing or damaged and there is no
                way round it. The weights are as they were, and a later call may succeed.
            WrongBase: `model` does not fit the published tensors.
        """
        follower, background = self._follower, self._background
        is_in_hand = follower.stage in (Stage.OFFERED, Stage.BEGUN)
        if background is None or not background.is_alive() or is_in_hand:
            return self._fetch(-math.inf)
        background.is_wanted = True
        if not follower.lock.acquire(blocking=False):
            return None
        try:
            update, failure = self._offer(), background.failure
        finally:
            background.is_wanted = False
            follower.lock.release()
        if update is None and failure:
            background.failure = None
            raise failure
        return update

    def wait(self, step: int | None = None, *, timeout: float | None = None) -> Update:
        """As `fetch`, but waits for an update. It logs a `StoreError` and goes on trying.

        Args:
            step: The least step to wait for. If you have that already, the update may be empty. By
                default it waits for anything new.
            timeout: In seconds. By default there is none.

        Returns:
            The update.

        Raises:
            TimeoutError: The time has run out. The message says what the store holds.
        """
        least = -math.inf if step is None else count("step", step)
        start, limit = time.monotonic(), math.inf if timeout is None else real("timeout", timeout)
        cause = ""
        while True:
            try:
                if update := self._fetch(least):
                    return update
                cause = ""
            except StoreError as error:
                if cause != (cause := str(error)):
                    _LOG.warning("still waiting: %s", cause)
            if not (left := limit - (time.monotonic() - start)) > 0:
                wanted = "a new version" if step is None else f"step {step}"
                cause = cause or self._follower.describe_store()
                raise TimeoutError(f"{wanted} has not come within {limit:g} s: {cause}")
            time.sleep(min(pause_after(start), left))

    def reset(self) -> None:
        """Has the next update hold every tensor, for an engine that has lost its weights.

        They come from the subscriber's copy. With `model`, the next update instead checks the
        model, and mends it from a full copy if it has changed.
        """
        follower = self._follower
        with follower.lock:
            record = follower.record
            follower.start_over()
            if isinstance(follower.replica, OwnReplica):
                follower.replica.core.mark_all_changed()
                follower.record = record

    @property
    def bytes_fetched(self) -> int:
        """The size of all patches and full copies that it has read."""
        return self._follower.downloads.nbytes

    def close(self) -> None:
        """Stops the thread of `background`. Later calls fetch by themselves."""
        if self._background:
            self._background.stop()
        self._background = None

    def _fetch(self, least: float) -> Update | None:
        follower = self._follower
        with follower.lock:
            if (record := follower.newer()) and record.step >= least:
                follower.advance(record)
            elif record or follower.record is None or follower.record.step < least:
                return None
            return self._offer(again=least > -math.inf)

    def _offer(self, *, again: bool = False) -> Update | None:
        follower = self._follower
        if follower.record is None:
            return None
        if follower.stage in (Stage.OFFERED, Stage.TAKEN) and not again:
            return None
        follower.forget_what_was_taken()
        follower.stage, follower.offer = Stage.OFFERED, follower.offer + 1
        return Update(follower, follower.record, self._framework)
