"""Moving a replica to a store's newest version, and keeping track of what its user has taken."""

import enum
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shoestring._errors import Error, WrongBase
from shoestring._store.downloads import Downloads
from shoestring._store.files import Files
from shoestring._store.layout import Record, read_newest
from shoestring._store.replicas import ModelReplica, OwnReplica

_LOG = logging.getLogger("shoestring")
_SECONDS_BEFORE_DOUBT = 30


class Stage(enum.Enum):
    """How far the decoded version has come on its way to the user."""

    READY = enum.auto()  # also again, after a failure
    OFFERED = enum.auto()
    BEGUN = enum.auto()
    TAKEN = enum.auto()


class Follower:
    """What has changed stays marked until an offer has been taken to its end.

    Attributes:
        store: As given.
        replica: From `make_replica`.
        downloads: Fetches the packets.
        lock: Guards all of it. `newer` alone needs none.
        record: The version that has been decoded, or None if the next fetch must start over.
        stage: That of this version.
        offer: Tells the update that is valid from all earlier ones.
    """

    def __init__(self, store: Files, make_replica: Callable[[], OwnReplica | ModelReplica]) -> None:
        self.store, self._make_replica = store, make_replica
        self.replica, self.downloads = make_replica(), Downloads(store)
        self.lock = threading.RLock()
        self.record: Record | None = None
        self.stage, self.offer = Stage.READY, 0
        self._doubt_at = time.monotonic() + _SECONDS_BEFORE_DOUBT
        _FOLLOWERS.add(self)

    def newer(self) -> Record | None:
        """Gives the store's newest version, unless that has been decoded or was before it."""
        held, newest = self.record, read_newest(self.store)
        if newest or time.monotonic() > self._doubt_at:
            if not newest:
                _LOG.warning("%s holds no version yet; is that the publisher's store?", self.store)
            self._doubt_at = float("inf")
        if held is None or newest is None or newest.publisher_id != held.publisher_id:
            return newest
        return newest if newest.version >= held.version and newest.packet != held.packet else None

    def after_fork(self) -> None:
        """Starts anew if another thread was at work, which the child does not have."""
        if self.lock.acquire(blocking=False):
            self.lock.release()
            return
        self.lock, self.downloads = threading.RLock(), Downloads(self.store)
        _ABANDONED.append(self.replica)
        self.replica = self._make_replica()
        self.start_over()

    def advance(self, record: Record) -> None:
        """Fetches and decodes that version, or a later one."""
        route = self.downloads.route_to(record, self.replica.fingerprint())
        self.forget_what_was_taken()
        self.start_over()
        try:
            self.replica.follow(route)
        except WrongBase:
            if route.names is not None or self.replica.fingerprint() is not None:
                raise
            route = self.downloads.route_to(record, None)  # Someone else has changed the model.
            self.replica.follow(route)
        if isinstance(self.replica, OwnReplica):
            self.downloads.keep(())
        self.record = route.record

    def forget_what_was_taken(self) -> None:
        """It stays marked until now, so that an update can be read twice."""
        if self.stage is Stage.TAKEN and isinstance(self.replica, OwnReplica):
            self.replica.core.mark_read()

    def describe_store(self) -> str:
        """Says how far it has come, for one who has waited in vain."""
        try:
            newest = read_newest(self.store)
        except Error as error:
            return str(error)
        return f"{self.store} " + (f"is at step {newest.step}" if newest else "holds no version")

    def start_over(self) -> None:
        """Withdraws any offer."""
        self.record, self.stage = None, Stage.READY
        self.offer += 1

    @contextmanager
    def reading(self, offer: int, stage: Stage) -> Iterator[None]:
        """Holds the replica still for one who has this offer, and moves on to `stage`."""
        with self.lock:
            if offer != self.offer:
                raise Error("a newer update has taken the place of this one; use that")
            self.stage = stage
            yield


_FOLLOWERS: "weakref.WeakSet[Follower]" = weakref.WeakSet()
_ABANDONED: list[object] = []  # in the middle of a change, and so not safe even to free


def _after_fork() -> None:
    for follower in _FOLLOWERS:
        follower.after_fork()


os.register_at_fork(after_in_child=_after_fork)


def pause_after(start: float) -> float:
    """Gives the seconds until the next look at a store, for one who has waited since `start`."""
    return min(max((time.monotonic() - start) / 16, 0.01), 1.0)


class Background:
    """A thread that advances a follower whenever its user has no update in hand.

    Attributes:
        failure: What its last try has raised.
        is_wanted: Set it to have the thread leave a ready version alone, so that it can be taken.
    """

    def __init__(self, follower: Follower) -> None:
        self._follower, self._stopped = follower, threading.Event()
        self.failure: Exception | None = None
        self.is_wanted = False
        self._thread = threading.Thread(target=self._run, name="shoestring-fetch", daemon=True)
        self._thread.start()

    def is_alive(self) -> bool:
        """It is not in a forked child, or once it has stopped."""
        return self._thread.is_alive()

    def stop(self) -> None:
        """Has it end after what it is doing."""
        self._stopped.set()

    def _run(self) -> None:
        follower, start = self._follower, time.monotonic()
        while not self._stopped.wait(pause_after(start)):
            try:
                offer = follower.offer
                if self._is_free() and (record := follower.newer()):
                    with follower.lock:
                        if self._is_free() and offer == follower.offer:
                            follower.advance(record)
                            start = time.monotonic()
                self.failure = None
            except Exception as error:
                self.failure = error
                self._stopped.wait(1)

    def _is_free(self) -> bool:
        follower = self._follower
        if follower.stage is Stage.READY:
            return follower.record is None or not self.is_wanted
        return follower.stage is Stage.TAKEN
