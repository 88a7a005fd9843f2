"""Words that add up to the weighted mean."""

import numpy as np
import pytest

import shoestring
from shoestring.summable import SumPlanner, make_summand

SHAPES = {"fc": (60, 90), "conv": (12, 4, 3, 3), "bias": (60,), "scale": (), "none": (0, 3)}


def update_of(seed, size=0.01):
    random = np.random.default_rng(seed)
    return {n: np.asarray(size * random.standard_normal(s), "f4") for n, s in SHAPES.items()}


def flat(tensors):
    return np.concatenate([np.ravel(values) for values in tensors.values()]).astype(float)


def add_up(summands):
    return np.sum([summand.words for summand in summands], axis=0, dtype=np.uint64)


@pytest.mark.parametrize("max_words", [None, 400, 3000])
@pytest.mark.parametrize(("senders", "max_word"), [(4, 2**22), (4, 2**32 - 1), (3000, 2**20)])
def test_the_mean_is_that_of_the_updates_less_what_is_unsent(max_words, senders, max_word):
    planner, weights = SumPlanner(update_of(0), max_words=max_words), [0.1, 1, 7]
    for number in range(4):
        plan = planner.plan(senders, max_word)
        updates = [update_of(10 * number + sender) for sender in range(3)]
        summands = [make_summand(plan, *each) for each in zip(updates, weights, strict=True)]
        decoded = planner.finish(add_up(summands))
        sent = [flat(u) - flat(s.unsent) for u, s in zip(updates, summands, strict=True)]
        assert flat(decoded.mean) == pytest.approx(np.average(sent, 0, weights), abs=1e-7)
        assert decoded.senders == 3
        assert all(s.words.max() <= max_word for s in summands)
        assert len(summands[0].words) <= (max_words or 6000)
        if max_words is None:
            assert np.abs(flat(summands[1].unsent)).max() < 3e-4


def test_plans_find_the_directions_that_the_senders_share():
    random = np.random.default_rng(0)
    update = {"w": np.float32(random.standard_normal((200, 2)) @ random.standard_normal((2, 300)))}
    planner, errors = SumPlanner(update, max_words=1500), []
    for _ in range(4):
        mean = planner.finish(make_summand(planner.plan(8), update).words).mean
        errors.append(np.linalg.norm(mean["w"] - update["w"]) / np.linalg.norm(update["w"]))
    assert errors[0] > 0.9
    assert errors[-1] < 0.25


def test_a_sudden_large_update_is_cut_off_reported_and_kept_and_the_range_follows():
    planner, shares = SumPlanner(update_of(0), max_words=5000), []
    for size in (1e-3, 1e-3, 1, 1, 1, 1):
        update = update_of(1, size)
        plan = planner.plan(2)
        summands = [make_summand(plan, update)] * 2
        decoded = planner.finish(add_up(summands))
        whole = flat(decoded.mean) + flat(summands[0].unsent)
        assert whole == pytest.approx(flat(update), abs=1e-5)
        shares.append(decoded.clipped)
    assert shares[1] == shares[-1] == 0
    assert shares[2] > 0.9


def test_integers_and_running_statistics_are_sent_finely():
    model = {"bn.running_var": np.ones(2, "f4"), "steps": np.array(0), "w": np.ones((50, 50), "f4")}
    update = {name: np.zeros_like(values, "f4") for name, values in model.items()}
    update["bn.running_var"][:], update["steps"][...] = (1e-5, 3000), 40
    planner = SumPlanner(model, max_words=100)
    for _ in range(2):
        mean = planner.finish(make_summand(planner.plan(5), update).words).mean
    assert mean["bn.running_var"] == pytest.approx([1e-5, 3000], rel=1e-2)
    assert mean["steps"] == pytest.approx(40, abs=1e-6)
    assert not mean["w"].any()


def test_a_private_plan_depends_only_on_what_is_observed_and_no_norm_grows():
    plans = []
    for size in (1e-5, 30):
        planner = SumPlanner(update_of(0), max_words=5000, is_private=True)
        for _ in range(3):
            plan = planner.plan(2)
            mean = planner.finish(make_summand(plan, update_of(1, size)).words).mean
            assert 0 < np.linalg.norm(flat(mean)) <= np.linalg.norm(flat(update_of(1, size)))
            planner.observe(update_of(2))
        plans.append(plan)
    assert plans[0] == plans[1]


def test_what_is_no_sum_for_this_plan_is_refused_and_the_round_stays_open():
    planner = SumPlanner(update_of(0), max_words=400)
    stale = make_summand(planner.plan(2), update_of(1)).words
    words = make_summand(planner.plan(2), update_of(1)).words.astype(np.int64)
    wrapped = np.concatenate([words[:-1], [2**31]])
    for bad in (stale, 3 * words, words[:-1], 0 * words, -words, wrapped):
        with pytest.raises(shoestring.CorruptPacket):
            planner.finish(bad)
    assert planner.finish(2 * words).senders == 2
    with pytest.raises(shoestring.Error, match="no round is open"):
        planner.finish(words)


def test_bad_arguments_are_named():
    update, planner = update_of(0), SumPlanner(update_of(0))
    plan = planner.plan(2)
    for change, cause in [
        ({"bias": np.full(60, np.nan, "f4")}, "'bias' holds a NaN"),
        ({"bias": np.zeros(60)}, "'bias' must be dense float32"),
        ({"bias": np.zeros(61, "f4")}, "names and shapes"),
    ]:
        with pytest.raises(shoestring.Error, match=cause):
            make_summand(plan, update | change)
    for weight in (-1, np.nan, 5000):
        with pytest.raises(shoestring.Error, match="weight"):
            make_summand(plan, update, weight)
    with pytest.raises(shoestring.Error, match="total weight is zero"):
        planner.finish(make_summand(plan, update, 0).words)
    with pytest.raises(shoestring.BudgetTooSmall) as caught:
        SumPlanner(update, max_words=10).plan(2)
    assert SumPlanner(update, max_words=caught.value.minimum).plan(2)


def test_no_change_to_a_plans_table_does_worse_than_raise():
    update = update_of(0)
    table, *bases = shoestring.unpack(SumPlanner(update, max_words=400).plan(2))
    refused = 0
    for place in range(len(table)):
        for value in (-(2**63), -800, -1, 0, 1, 2, 5, 255, 800, 2**24, 2**62):
            changed = table.copy()
            changed[place] = value
            try:
                assert len(make_summand(shoestring.pack([changed, *bases]), update).words) < 12_000
            except shoestring.Error:
                refused += 1
    assert refused > 5 * len(table)
