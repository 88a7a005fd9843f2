"""Seeded trials in which processes are killed, or run out of disk. Usage: FOLDER KIND FIRST END"""

import errno
import os
import random
import resource
import signal
import sys
import time
from pathlib import Path

from safetensors import safe_open

import shoestring
from shoestring._checkpoint.mirror import Mirror
from shoestring._checkpoint.model.reading import read_model
from training import Engine, is_at, start, train


def forked(work, *arguments):
    if (child := os.fork()) == 0:
        try:
            work(*arguments)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(1)
    return child


def kill(child):
    os.kill(child, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


def publish_for_ever(store, first):
    train(start(store, copy_every=3), first, 10**6)


def follow_for_ever(store, folder):
    mirror = Mirror(store, folder, 1)
    while True:
        mirror.refresh(waits=True)


def check_folder(folder):
    """Gives its step, if it has any."""
    if not (folder / "model.safetensors").exists():
        return None
    with safe_open(folder / "model.safetensors", "np") as file:
        step = int(file.metadata()["shoestring.step"])
    assert is_at(read_model(folder), step)
    return step


def kill_both_sides(store, engines, chance):
    """The engines fetch all the while, and must never get an error."""
    folder = Path(f"{store}-followed")
    for first in (1, chance.randrange(1, 50)):
        children = [forked(publish_for_ever, store, first), forked(follow_for_ever, store, folder)]
        chance.shuffle(children)
        for child in children:
            end = time.monotonic() + chance.uniform(0, 0.06)
            while time.monotonic() < end:
                engine = chance.choice(engines)
                assert engine.fetch() is None or engine.is_exact()
                time.sleep(0.002)
            kill(child)
        check_folder(folder)
    train(start(store), 60, 60)
    Mirror(store, folder, 1).refresh(waits=False)
    assert check_folder(folder) == 60
    assert [*Path(store).glob("*/.shoestring-*")] == []


def fill_the_disk(store, engines, chance):
    """Under a limit on the size of files, writes are cut short and then fail, as on a full disk."""
    publisher, folder = start(store, copy_every=3), Path(f"{store}-followed")
    mirror, (_, hard) = Mirror(store, folder, 1), resource.getrlimit(resource.RLIMIT_FSIZE)
    for step in range(1, 13):
        limit = chance.choice([0, 60, 200, 30_000, hard])
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
        for write in (lambda: train(publisher, step, step), lambda: mirror.refresh(waits=False)):  # noqa: B023
            try:
                write()
            except shoestring.Error as error:
                assert os.strerror(errno.EFBIG) in str(error) or "no version" in str(error)  # noqa: PT017
        resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
        engine = chance.choice(engines)
        assert engine.fetch() is None or engine.is_exact()
        check_folder(folder)
    train(publisher, 60, 60)
    mirror.refresh(waits=False)
    assert check_folder(folder) == 60


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[3:])):
        print(f"seed {seed}", flush=True)
        store = f"{sys.argv[1]}/{seed}"
        engines = [Engine(store, way) for way in Engine.WAYS]
        {"kill": kill_both_sides, "disk": fill_the_disk}[sys.argv[2]](
            store, engines, random.Random(seed)
        )
        for engine in engines:
            assert engine.fetch().step == 60
            assert engine.is_exact()
