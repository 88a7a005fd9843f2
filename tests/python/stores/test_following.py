"""A Publisher and its Subscribers, while nothing goes wrong."""

import pickle
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import shoestring
from shoestring import Error, Publisher, Subscriber, WrongBase
from training import (
    Engine,
    blank,
    files_in,
    full_copies_in,
    is_at,
    masters,
    start,
    train,
    weights,
)


def test_a_worker_that_keeps_up_fetches_one_patch_a_step(store, way):
    engine = Engine(store, way)
    assert engine.fetch() is None
    publisher = start(store)
    assert engine.fetch().step == 0
    assert engine.is_exact()
    for step in range(1, 6):
        before = engine.subscriber.bytes_fetched
        patch = publisher.publish(masters(step), step=step, extras={"reward": step / 2})
        update = engine.fetch()
        assert engine.is_exact()
        assert engine.subscriber.bytes_fetched - before == len(patch)
        assert update.extras == {"step": step, "reward": step / 2}
        assert update.fingerprint == publisher.fingerprint
        assert "frozen" not in update.names
        assert {"embedding", "head", "count"} <= {*update.names}
        assert engine.fetch() is None


def test_no_gap_costs_much_more_than_a_full_copy(folder, way):
    publisher = start(folder)
    engines = {gap: Engine(folder, way) for gap in (2, 3, 7, 11, 40, 97, 290)}
    for step in range(1, 301):
        train(publisher, step, step)
        copies = full_copies_in(folder)
        copy = max(copies.values())
        assert len(copies) <= 2
        assert sum(files_in(folder).values()) <= 3.5 * copy
        late = [Engine(folder, way)] if step % 13 == 0 else []
        for engine in late + [engines[gap] for gap in engines if step % gap == 1]:
            before = engine.subscriber.bytes_fetched
            assert engine.fetch().step == step
            assert engine.is_exact()
            assert engine.subscriber.bytes_fetched - before <= 1.5 * copy
    assert len(files_in(folder, "versions")) == 8


def test_patches_merge(store):
    publisher, engine = start(store), Engine(store, "tensors")
    engine.fetch()
    before, patches = engine.subscriber.bytes_fetched, train(publisher, 1, 16)
    engine.fetch()
    direct = shoestring.pack(weights(16), base=weights(0))
    assert engine.is_exact()
    assert engine.subscriber.bytes_fetched - before < 1.03 * len(direct)
    assert len(direct) < 0.6 * sum(map(len, patches))


def test_copy_every_sets_the_distance_between_full_copies(folder):
    start(folder, 11, copy_every=5)
    assert [int(path.rpartition("/")[2][:12]) for path in full_copies_in(folder)] == [5, 10]


def test_changes_are_just_the_elements_that_differ(folder):
    random = np.random.default_rng(0)
    old = {
        "wide": random.standard_normal((600, 4500)).astype(
            np.float16
        ),  # Its tiles lie side by side.
        "complex": (random.standard_normal((40, 30)) + 1j).astype(np.complex64),
        "integers": random.integers(100, size=1000),
        "flags": np.zeros((3, 7), bool),
        "scalar": np.array(1.0),
        "empty": np.zeros((0, 3)),
    }
    new = {name: array.copy() for name, array in old.items()}
    for array in new.values():
        array[random.random(array.shape) < 0.3 / max(array.ndim * 10 - 5, 0.1)] += True
    publisher, subscriber = Publisher(old, store=folder), Subscriber(folder)
    assert [len(change.indices) for change in subscriber.fetch().changes()] == [
        array.size for array in old.values()
    ]
    publisher.publish(new)
    changes = {change.name: change for change in subscriber.fetch().changes()}
    for name, array in new.items():
        expected = np.flatnonzero(array != old[name])
        assert (name in changes) == bool(expected.size)
        if expected.size:
            assert changes[name].indices.dtype == np.int32
            np.testing.assert_array_equal(changes[name].indices, expected)
            np.testing.assert_array_equal(changes[name].values, array.reshape(-1)[expected])


@pytest.mark.parametrize(
    "options",
    [{}, {"ratio": 30}, {"ratio": 8, "effort": "fast"}, {"policy": "topk(0.01)+bf16"}],
    ids=str,
)
def test_workers_hold_the_replica_under_any_budget(folder, options):
    random = np.random.default_rng(0)
    model = {"wide": random.standard_normal((520, 4200), np.float32), "b": np.ones(9, np.float32)}
    publisher = Publisher(model, store=folder, copy_every=100, **options)
    live = {"wide": np.zeros((4200, 520), np.float32).T, "b": np.zeros(9, np.float32)}
    in_place, copying, held = Subscriber(folder, model=live), Subscriber(folder), {}
    for steps in (0, 1, 3):
        for _ in range(steps):
            factors = random.standard_normal((520, 2)) @ random.standard_normal((2, 4200))
            model["wide"] += 1e-3 * factors
            publisher.publish(model)
        in_place.fetch().apply()
        held |= dict(copying.fetch().tensors())
        assert shoestring.fingerprint(held) == shoestring.fingerprint(live) == publisher.fingerprint
    publisher.close()


def test_a_list_is_followed_by_its_positions(folder):
    arrays = [np.full(3, float(i)) for i in range(12)]
    publisher, live = Publisher(arrays, store=folder), [np.zeros(3) for _ in arrays]
    subscriber = Subscriber(folder, model=live)
    subscriber.fetch().apply()
    arrays[10] = np.ones(3)
    publisher.publish(arrays)
    assert subscriber.fetch().apply() == ["10"]
    np.testing.assert_array_equal(live, arrays)


def test_tensors_that_start_out_equal_can_come_apart(folder):
    model = {name: np.ones(100) for name in "abc"}
    publisher, subscriber = Publisher(model, store=folder), Subscriber(folder)
    held = dict(subscriber.fetch().tensors())
    model["b"][3] = model["c"][3] = 2
    publisher.publish(model)
    model["c"][4] = 3
    publisher.publish(model)
    update = subscriber.fetch()
    assert update.names == ["b", "c"]
    assert shoestring.fingerprint(held | dict(update.tensors())) == publisher.fingerprint


def test_tensors_that_were_handed_out_belong_to_the_worker(folder):
    publisher, subscriber = start(folder), Subscriber(folder)
    first = dict(subscriber.fetch().tensors())
    train(publisher, 1, 1)
    second = dict(subscriber.fetch().tensors())
    assert is_at(first, 0)
    second["embedding"][...] = 0
    train(publisher, 2, 2)
    assert is_at(first | dict(subscriber.fetch().tensors()), 2)


@pytest.mark.parametrize("only", [["layers.*"], lambda name: name.startswith("layers")])
def test_a_worker_may_follow_a_part_and_have_tensors_of_its_own(folder, only):
    publisher = start(folder)
    model = {name: x for name, x in blank().items() if "layers" in name} | {"cache": np.ones(4)}
    in_place, copying = Subscriber(folder, model=model, only=only), Subscriber(folder, only=only)
    for step in (1, 2):
        train(publisher, step, step)
        in_place.fetch().apply()
        assert {*dict(copying.fetch().tensors())} <= {"layers.0.weight", "layers.0.bias"}
        expected = {name: weights(step).get(name, np.ones(4)) for name in model}
        assert shoestring.fingerprint(model) == shoestring.fingerprint(expected)


def test_a_model_may_lack_tensors_or_have_more_but_a_renamed_one_is_refused(folder):
    start(folder, 1)
    fewer, more = blank(), blank() | {"cache": np.ones(4)}
    del fewer["frozen"]
    for model in (fewer, more):
        Subscriber(folder, model=model).fetch().apply()
    assert is_at(fewer | {"frozen": more["frozen"]}, 1)
    with pytest.raises(WrongBase, match=r"lacks the published tensor 'frozen' and has 'cold'"):
        Subscriber(folder, model=fewer | {"cold": more["frozen"]}).fetch()
    with pytest.raises(WrongBase, match=r"'embedding' .*float32"):
        Subscriber(folder, model=masters(0)).fetch()
    with pytest.raises(Error, match=r"only has 'layer\.\*', which matches no tensor"):
        Subscriber(folder, only="layer.*").fetch()


def test_a_model_that_holds_a_version_needs_no_full_copy(store):
    patches = train(start(store), 1, 3)
    for step in (2, 3):
        model = weights(step)
        subscriber = Subscriber(store, model=model)
        subscriber.fetch().apply()
        assert is_at(model, 3)
        assert subscriber.bytes_fetched == sum(map(len, patches[step:]))


def test_a_shard_is_found_in_a_whole_model(folder):
    whole = {"w": np.zeros((4, 6))}
    for rank, columns in enumerate(("0:3", "3:6")):
        Publisher({f"w[0:4/4,{columns}/6]": np.full((4, 3), rank + 1.0)}, store=f"{folder}/{rank}")
        Subscriber(f"{folder}/{rank}", model=whole).fetch().apply()
    np.testing.assert_array_equal(whole["w"], [[1, 1, 1, 2, 2, 2]] * 4)


@pytest.mark.parametrize("background", [False, True])
def test_waiting_for_a_step(store, way, background):
    engine = Engine(store, way, background=background)
    with pytest.raises(TimeoutError, match="holds no version"):
        engine.subscriber.wait(timeout=0.05)
    trainer = threading.Thread(target=start, args=(store, 6))
    trainer.start()
    for step in (2, 6, 6):
        assert engine.take(engine.subscriber.wait(step, timeout=60)).step >= step
        assert engine.is_exact()
    trainer.join()
    with pytest.raises(TimeoutError, match=r"step 7 has not come .* is at step 6"):
        engine.subscriber.wait(7, timeout=0)
    engine.subscriber.close()


def test_a_background_thread_fetches_while_the_model_stays_as_it_is(folder, way):
    publisher, engine = start(folder), Engine(folder, way, background=True)
    engine.take(engine.subscriber.wait(timeout=60))
    for step in range(1, 5):
        before = engine.subscriber.bytes_fetched
        train(publisher, step, step)
        deadline = time.monotonic() + 60
        while engine.subscriber.bytes_fetched == before and time.monotonic() < deadline:
            time.sleep(0.005)
        assert engine.subscriber.bytes_fetched > before
        assert engine.is_exact()
        while step % 2 == 0 and engine.step != step and time.monotonic() < deadline:
            engine.fetch()
    assert engine.step == 4
    assert engine.is_exact()
    engine.subscriber.close()


def test_a_publisher_that_restarts_goes_on_from_the_store(store):
    engine = Engine(store, "apply")
    start(store, 7).close()
    engine.fetch()
    copies, before = full_copies_in(store), engine.subscriber.bytes_fetched

    publisher = Publisher(masters(5), store=store, dtype="bfloat16")  # from an older checkpoint
    assert is_at(publisher.replica, 7)
    assert engine.fetch() is None
    patch = publisher.publish(masters(6), step=6)
    assert engine.fetch().step == 6
    assert engine.is_exact()
    assert engine.subscriber.bytes_fetched - before == len(patch)
    assert full_copies_in(store) == copies
    publisher.publish(masters(7))
    assert engine.fetch().step == 7


def test_a_store_of_another_model_is_left_as_it_is(folder):
    start(folder, 1)
    before = files_in(folder)
    fewer = {name: x for name, x in weights(0).items() if name != "frozen"}
    for model in (masters(0), fewer, weights(0) | {"more": np.ones(2)}):
        with pytest.raises(WrongBase, match=r"holds another model: .*; use a new store"):
            Publisher(model, store=folder)
    assert files_in(folder) == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda store: Subscriber(7), "a store is a path or a URL"),
        (
            lambda store: Subscriber("nosuch://user:secret@a/b"),
            "cannot open the store nosuch://a/b",
        ),
        (lambda store: Subscriber(store, only=3), "only must be names"),
        (lambda store: Subscriber(store, max_decoded_bytes=10).fetch(), "over the limit of 10"),
        (lambda store: Subscriber(store).fetch().apply(), "needs Subscriber.store, model="),
        (lambda store: Subscriber(store, model=blank()).fetch().tensors(), "call apply"),
        (lambda store: Subscriber(store).wait(step=-1), "step must be a whole number"),
        (lambda store: Publisher({}, copy_every=3), "copy_every needs a store"),
        (lambda store: pickle.dumps(start(store)), "a store has one Publisher"),
        (lambda store: start(store).publish({}, step=1.5), "step must be a whole number"),
        (lambda store: start(store).publish({}, step=1, extras={"step": 2}), "step is 1, but"),
        (lambda store: start(store).publish({}, extras={"shoestring.x": 2}), "may not start"),
    ],
)
def test_misuse_is_named(folder, call, message):
    start(folder)
    with pytest.raises(Error, match=message):
        call(folder)
    assert Subscriber(folder).fetch().step == 0


def test_a_store_that_was_once_written_opens_and_goes_on(folder, way):
    shutil.copytree(Path(__file__).parents[2] / "format" / "store", folder)
    engine = Engine(folder, way)
    update = engine.fetch()
    assert (update.step, update.extras) == (5, {"step": 5})
    assert engine.is_exact()
    train(start(folder), 6, 6)
    assert engine.fetch().step == 6
    assert engine.is_exact()
