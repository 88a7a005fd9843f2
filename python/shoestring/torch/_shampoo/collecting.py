"""Bringing all ranks' state to the one that a host has save it.

Hugging Face's Trainer calls `state_dict` on its first rank alone, while the others train on. So
each rank has a thread that sends its state when asked.
"""

import io
import itertools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from shoestring import Error
from shoestring.torch._sync.gloo import GlooChannel

_HOSTS = ("accelerate.optimizer", "lightning.pytorch.strategies", "pytorch_lightning.strategies")
_POLL_SECONDS = 0.05
_LINGER_SECONDS = 30  # that a rank which has ended waits for the first, as that may yet save
_ANSWER_SECONDS = 300


def host_call() -> str | None:
    """Gives the name of a calling function of a host that saves one rank's state dict, if any."""
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
        if str(frame.f_globals.get("__name__")).startswith(_HOSTS):
            return frame.f_code.co_name
    return None


class Collector:
    """Sends this rank's state to any rank that asks, for as long as `owner` lives.

    Args:
        read: Gives the state. It must not refer to `owner`.
        lock: Is held while a step changes the state.
    """

    def __init__(
        self, owner: object, channel: GlooChannel, read: Callable[[], Any], lock: Any
    ) -> None:
        self._owner, self._channel, self._read, self._lock = weakref.ref(owner), channel, read, lock
        threading.Thread(target=self._serve, name="shoestring-shampoo").start()

    @property
    def is_saver(self) -> bool:
        """Whether a host may write this rank's state dict: the first on each machine."""
        return self._channel.rank == 0 or os.environ.get("LOCAL_RANK") == "0"

    def collect(self) -> list[Any]:
        """Gives the other ranks' states, in host memory."""
        channel, states = self._channel, []
        for rank in sorted({*range(channel.ranks)} - {channel.rank}):
            key = f"collect/{rank}/{channel.store.add(f'collect/{rank}', 1)}"
            channel.store.set(key, str(channel.rank))
            deadline = time.monotonic() + _ANSWER_SECONDS
            while not channel.store.check([f"{key}/size"]):
                if channel.store.check([f"ended/{rank}"]) or time.monotonic() > deadline:
                    raise Error(f"rank {rank} is gone, and with it a part of the optimizer's state")
                time.sleep(_POLL_SECONDS)
            data = channel.receive_from(rank, int(channel.store.get(f"{key}/size")))
            states.append(torch.load(io.BytesIO(data), "cpu", weights_only=True))
        return states

    def _serve(self) -> None:
        channel, deadline = self._channel, float("inf")
        with suppress(RuntimeError):  # The store has ended with the first rank.
            for request in itertools.count(1):
                key = f"collect/{channel.rank}/{request}"
                while not channel.store.check([key]):
                    if self._owner() is None or not threading.main_thread().is_alive():
                        deadline = min(deadline, time.monotonic() + _LINGER_SECONDS)
                        if self._may_end() or time.monotonic() > deadline:
                            channel.store.set(f"ended/{channel.rank}", "")
                            return
                    time.sleep(_POLL_SECONDS)
                with self._lock:
                    torch.save(self._read(), file := io.BytesIO())
                channel.store.set(f"{key}/size", str(file.tell()))
                channel.send_to(int(channel.store.get(key)), file.getbuffer())

    def _may_end(self) -> bool:
        has_failed = hasattr(sys, "last_value")
        return has_failed or self._channel.rank == 0 or self._channel.store.check(["ended/0"])
