"""Whatever goes wrong, a worker is exact or gets an error, and a later fetch heals it."""

import itertools
import os
import random
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from shoestring import Error, Publisher, StoreError, Subscriber, WrongBase
from shoestring._store.downloads import Downloads
from shoestring._store.files import Folder
from training import (
    Engine,
    blank,
    files_in,
    full_copies_in,
    is_at,
    masters,
    start,
    system_of,
    train,
)


@pytest.mark.parametrize("way", ["tensors", "changes"])
@pytest.mark.parametrize("items_read", [0, 1])
def test_an_update_that_was_not_taken_to_its_end_comes_again(folder, way, items_read):
    publisher, engine = start(folder), Engine(folder, way)
    engine.fetch()
    publisher.publish(masters(1) | {"frozen": masters(1)["frozen"] * 2}, step=1)
    broken = engine.subscriber.fetch()
    list(itertools.islice(getattr(broken, way)(), items_read))
    assert "frozen" in engine.subscriber.fetch().names
    with pytest.raises(Error, match="a newer update has taken the place"):
        list(getattr(broken, way)())
    assert engine.subscriber.fetch() is None  # That one has been ignored, and not broken off.

    publisher.publish({"count": np.array(2)}, step=2)
    engine.fetch()
    assert is_at(engine.model | {"frozen": engine.model["frozen"] / 2, "count": np.array(1)}, 1)


def test_reset_restores_an_engine_that_has_lost_its_weights(folder, way):
    start(folder, 2)
    engine = Engine(folder, way)
    engine.fetch()
    engine.model["frozen"][...] = 0
    engine.subscriber.reset()
    assert "frozen" in engine.fetch().names
    assert engine.is_exact()


@pytest.mark.parametrize("name", ["embedding", "frozen"])
@pytest.mark.parametrize("is_after_the_fetch", [False, True])
def test_a_model_that_someone_else_has_changed_is_mended(folder, name, is_after_the_fetch):
    publisher, engine = start(folder), Engine(folder, "apply")
    engine.fetch()
    train(publisher, 1, 1)
    update = engine.subscriber.fetch() if is_after_the_fetch else None
    engine.model[name].view(np.uint16).reshape(-1)[5] ^= 1
    if update:
        with pytest.raises(WrongBase, match=f"'{name}' has been changed by someone else"):
            update.apply()
    assert name in engine.fetch().names
    assert engine.is_exact()


def test_a_model_may_move_between_calls_but_not_change_its_layout(folder):
    publisher, engine = start(folder), Engine(folder, "apply")
    engine.fetch()
    train(publisher, 1, 1)
    update, bias = engine.subscriber.fetch(), engine.model["layers.0.bias"]
    engine.model["layers.0.bias"] = bias[:3]
    with pytest.raises(WrongBase, match=r"layers\.0\.bias"):
        update.apply()
    engine.model["layers.0.bias"] = bias.copy()
    assert is_at(engine.model, 0)
    assert engine.fetch().step == 1
    assert engine.is_exact()


def test_shared_memory_is_never_given_two_values_in_silence(folder):
    Publisher({"a": np.ones(4), "b": np.arange(4.0)}, store=folder)
    memory = np.zeros(6)
    with pytest.raises(Error, match="one tensor in the model, but are published with different"):
        Subscriber(folder, model={"a": memory[:4], "b": memory[:4]}).fetch()
    assert not memory.any()
    with pytest.raises(Error, match="shares memory"):
        Subscriber(folder, model={"a": memory[:4], "b": memory[2:]}).fetch().apply()


def test_of_two_publishers_one_gets_an_error(store):
    first, engine = start(store, 1), Engine(store, "apply")
    second = start(store)
    for last in (2, 20):  # In the end, the record that it would write has been pruned.
        train(second, 2, last)
        with pytest.raises(Error, match="another publisher is writing"):
            first.publish(masters(50), step=50)
        assert engine.fetch().step == last
        assert engine.is_exact()


def test_of_two_publishers_that_race_for_a_version_one_gets_an_error(store, monkeypatch):
    first, second = start(store), start(store)
    commit = first._writer.commit
    monkeypatch.setattr(first._writer, "commit", lambda *x: (train(second, 1, 1), commit(*x)))
    with pytest.raises(Error, match="another publisher is writing"):
        first.publish(masters(50), step=50)
    engine = Engine(store, "tensors")
    assert engine.fetch().step == 1
    assert engine.is_exact()


def test_a_folder_refuses_a_second_process_at_once(folder):
    start(folder)
    publisher = start(folder)
    publisher = start(folder)  # while the one before still lives
    code = f"import training; training.start({folder!r})"
    options = {"cwd": Path(__file__).parent, "capture_output": True, "text": True}
    assert "another publisher" in subprocess.run([sys.executable, "-c", code], **options).stderr
    publisher.close()
    subprocess.run([sys.executable, "-c", code], check=True, **options)
    with pytest.raises(Error, match="has been closed"):
        train(publisher, 1, 1)


def test_files_may_be_pruned_under_a_worker(store, way, monkeypatch):
    publisher, engine = start(store, 3, copy_every=2), Engine(store, way)
    fetch = Downloads._fetch

    def fetch_late(downloads, hop):
        monkeypatch.setattr(Downloads, "_fetch", fetch)
        train(publisher, 4, 9)
        return fetch(downloads, hop)

    monkeypatch.setattr(Downloads, "_fetch", fetch_late)
    assert engine.fetch().step == 9
    assert engine.is_exact()


def test_a_store_may_be_emptied_and_used_again(folder, way):
    engine = Engine(folder, way)
    start(folder, 9).close()
    engine.fetch()
    system_of(folder).rm(folder, recursive=True)
    assert engine.fetch() is None
    start(folder, 2)
    assert engine.fetch().step == 2
    assert engine.is_exact()


def test_a_bucket_that_is_missing_is_not_made(s3):
    with pytest.raises(StoreError, match=r"cannot write s3://typo/run/.*bucket does not exist"):
        start("s3://typo/run")


def damage(system, path, kind, chance):
    """Gives the file's true bytes."""
    data = system.cat_file(path)
    place = chance.randrange(len(data))
    if kind in ("missing", "late"):
        system.rm_file(path)
    elif kind == "cut":
        system.pipe_file(path, data[:place])
    else:
        system.pipe_file(path, data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :])
    return data


def fetch_or_fail(engine):
    step = engine.step
    try:
        engine.fetch()
    except StoreError as error:
        assert "missing" in str(error) or "damaged" in str(error)  # noqa: PT017
        assert engine.step == step
    assert engine.step is None or engine.is_exact()


def run_trial(store, seed):
    chance, system = random.Random(seed), system_of(store)
    last = chance.randrange(1, 7)
    publisher = start(store, copy_every=chance.choice([None, 3]))
    engines = [Engine(store, way) for way in Engine.WAYS]
    for step in range(1, last + 1):
        for engine in engines:
            if chance.random() < 0.4:
                engine.fetch()
        train(publisher, step, step)

    kind = chance.choice(["missing", "late", "cut", "flipped"])
    path = chance.choice([*files_in(store), [*files_in(store, "versions")][-1]])
    data = damage(system, path, kind, chance)
    for engine in engines:
        fetch_or_fail(engine)
    if kind == "late":
        system.pipe_file(path, data)
    else:
        if chance.random() < 0.3:
            publisher = start(store)
        last += 1
        train(publisher, last, last)
    for engine in (*engines, Engine(store, "tensors")):
        engine.fetch()
        assert engine.step == last
        assert engine.is_exact()


@pytest.mark.parametrize("seed", range(200))
def test_a_damaged_missing_or_late_file_in_a_folder(folder, seed):
    run_trial(folder, seed)


@pytest.mark.parametrize("seed", range(8))
def test_a_damaged_missing_or_late_file_in_a_bucket(bucket, seed):
    run_trial(bucket, seed)


def test_a_packet_under_another_name_is_not_taken(folder):
    publisher, subscriber = start(folder), Subscriber(folder, model=blank())
    subscriber.fetch().apply()
    train(publisher, 1, 2)
    _, first, second = map(Path, files_in(folder))
    first.write_bytes(second.read_bytes())
    with pytest.raises(StoreError, match="another packet than its name says"):
        subscriber.fetch()


@pytest.mark.parametrize("kind", ["kill", "disk"])
@pytest.mark.parametrize("first", range(0, 200, 50))
def test_killed_processes_and_full_disks(tmp_path, kind, first):
    script = Path(__file__).with_name("crashes.py")
    command = [sys.executable, script, tmp_path, kind, str(first), str(first + 50)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-20:] + result.stderr[-3000:]
    assert result.stdout.count("seed") == 50


def test_a_loader_that_never_reads_past_the_end_still_gets_new_versions(folder):
    publisher, subscriber = start(folder), Subscriber(folder, background=True)
    update = subscriber.wait(timeout=60)
    for step in (1, 2):
        list(itertools.islice(update.tensors(), len(update.names)))
        train(publisher, step, step)
        update = subscriber.fetch()
        assert update.step == step
    subscriber.close()


def test_a_nan_among_the_extras_does_not_make_a_version_new(folder):
    start(folder).publish({}, extras={"loss": float("nan")})
    subscriber = Subscriber(folder)
    assert subscriber.fetch().step == 1
    assert subscriber.fetch() is None


@pytest.mark.parametrize("quota", [2.7, 3.7])
def test_a_publisher_recovers_from_outages_within_a_quota(folder, monkeypatch, quota):
    publisher, write = start(folder), Folder.write
    (copy,), failures = full_copies_in(folder).values(), []

    def write_within_quota(store, name, data):
        nbytes = len(data) if isinstance(data, bytes) else os.fstat(data.fileno()).st_size
        if 30 <= step < 45 or sum(files_in(folder).values()) + nbytes > quota * copy:
            failures.append(step)
            raise StoreError("full")
        write(store, name, data)

    monkeypatch.setattr(Folder, "write", write_within_quota)
    published = []
    for step in range(1, 90):
        try:
            publisher.publish(masters(20 * step), step=20 * step)
        except StoreError:
            continue
        published.append(step)
        engine = Engine(folder, "tensors")
        assert engine.fetch().step == 20 * step
        assert engine.is_exact()
        assert engine.subscriber.bytes_fetched <= 1.7 * copy
    assert len(published) > 60
    assert published[-1] >= 88
    assert quota < 3.5 or failures == [*range(30, 45)]


def test_rot_is_fetched_once_and_mended_by_a_restart(folder):
    start(folder, 2).close()
    (path,) = map(Path, full_copies_in(folder))
    damage(system_of(folder), str(path), "flipped", random.Random(0))
    engine = Engine(folder, "tensors")
    for _ in range(3):
        with pytest.raises(StoreError, match=r"is damaged .* restart the publisher"):
            engine.fetch()
    assert engine.subscriber.bytes_fetched == path.stat().st_size
    train(start(folder), 3, 3)
    assert engine.fetch().step == 3
    assert engine.is_exact()


def test_a_damaged_record_does_not_let_another_model_in(folder):
    start(folder, 2).close()
    Path([*files_in(folder, "versions")][-1]).write_bytes(b"")
    with pytest.raises(WrongBase, match="holds another model"):
        Publisher({"other": np.ones(3)}, store=folder)


def test_a_store_may_be_put_back_from_a_backup(folder):
    start(folder, 2).close()
    system_of(folder).copy(folder, f"{folder}-backup", recursive=True)
    train(start(folder), 3, 9)
    engine = Engine(folder, "apply")
    engine.fetch()
    system_of(folder).rm(folder, recursive=True)
    Path(f"{folder}-backup").rename(folder)
    train(start(folder), 50, 50)
    assert engine.fetch().step == 50
    assert engine.is_exact()


def test_a_child_can_fetch_though_a_thread_was_at_work_when_it_was_forked(store):
    start(store, 1)
    code = f"""
        import os, threading, training
        engine = training.Engine({store!r}, "tensors")
        engine.fetch()
        holder = threading.Thread(target=engine.subscriber._follower.lock.acquire)
        holder.start(), holder.join()
        if os.fork() == 0:
            print(engine.fetch().step, engine.is_exact(), flush=True)
            os._exit(0)
        os.wait()
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    assert subprocess.check_output(command, cwd=Path(__file__).parent, timeout=100) == b"1 True\n"
