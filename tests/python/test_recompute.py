"""The planner of recomputation."""

import dataclasses
import itertools
import math
import pickle

import numpy as np
import pytest

import shoestring
from shoestring.recompute import Chain, Schedule, plan, simulate, tradeoff


def random_chain(stages, seed, scale=6):
    random = np.random.default_rng(seed)
    x = random.integers(0, scale, stages + 1)
    spikes = random.integers(0, 4 * scale, stages) * (random.random(stages) < 0.3)
    times = random.integers(0, 9, stages), random.integers(0, 9, stages + 1)
    xbar, btmp = (x + random.integers(0, k * scale, stages + 1) for k in (3, 1))
    return Chain(*times, x, xbar, spikes, btmp)


def least_budget(chain, **options):
    with pytest.raises(shoestring.BudgetTooSmall) as refusal:
        plan(chain, 0, **options)
    return refusal.value.minimum


def all_schedules(first, last, loss):
    """Every persistent one, whatever its memory."""
    if first == last:
        return ["L" if last == loss else f"Fe_{last} B_{last}"]
    found = [f"Fe_{first} {rest} B_{first}" for rest in all_schedules(first + 1, last, loss)]
    for split in range(first + 1, last + 1):
        lead = " ".join([f"CF_{first}", *(f"Fn_{stage}" for stage in range(first + 1, split))])
        halves = all_schedules(split, last, loss), all_schedules(first, split - 1, loss)
        found += [f"{lead} {late} {early}" for late, early in itertools.product(*halves)]
    return found


@pytest.mark.parametrize("seed", range(60))
def test_the_planner_equals_exhaustive_search(seed):
    stages = 1 + seed % 5
    chain = random_chain(stages, seed)
    replays = [simulate(chain, text)[:2] for text in all_schedules(0, stages, stages)]
    least, most = min(replays)[0], max(replays)[0]
    assert least_budget(chain) == least_budget(chain, mode="fast") == least
    curve = []
    for budget in range(least, most + 1):
        best = min(time for peak, time in replays if peak <= budget)
        assert plan(chain, budget).time == best
        assert plan(chain, budget, mode="fast").peak <= budget
        curve += [(budget, best)] if not curve or best < curve[-1][1] else []
    assert tradeoff(chain) == curve


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("mode", ["exact", "fast"])
def test_no_plan_overruns_and_the_least_budget_works(seed, mode):
    chain = random_chain(3 * seed + 1, seed, scale=10**9)
    least, roomy = least_budget(chain), plan(chain, 2**62)
    assert roomy.overhead == 0 == plan(chain, roomy.peak, mode=mode).overhead
    with pytest.raises(shoestring.BudgetTooSmall):
        plan(chain, least - 1, mode=mode)
    for budget in [least, least + 1, *np.geomspace(least, roomy.peak, 6).astype(int) + 1]:
        for slots in (1, 7, 500):
            found = plan(chain, budget, mode=mode, slots=slots)
            assert simulate(chain, found.schedule)[:2] == (found.peak, found.time)
            assert found.peak <= budget
            assert found.mode == mode


def test_rounding_costs_little_even_at_the_least_budget():
    for seed in range(10):
        chain = random_chain(30, seed)
        sizes = {n: np.array(getattr(chain, n)) * 1_000_003 for n in ("x", "xbar", "ftmp", "btmp")}
        large = dataclasses.replace(chain, **sizes)
        for budget in least_budget(chain) + np.array([0, 3, 30]):
            assert plan(large, budget * 1_000_003).time <= 1.1 * plan(chain, budget).time


def test_the_fast_mode_is_near_the_exact_one():
    chain = random_chain(120, 0, scale=10**7)
    roomy = plan(chain, "1TB").peak
    for share, slack in [(0.5, 1.005), (0.2, 1.005), (0.045, 1.5)]:
        fast, exact = (plan(chain, int(share * roomy), mode=mode) for mode in ("fast", "exact"))
        assert fast.time <= slack * exact.time


def test_a_long_chain_takes_the_fast_mode_at_any_budget():
    chain = random_chain(1000, 0, scale=10**6)
    roomy, least = plan(chain, "1TB").peak, least_budget(chain)
    plans = [plan(chain, budget) for budget in (roomy // 4, 2 * least, least)]
    assert [found.mode for found in plans] == ["fast"] * 3
    assert 0 < plans[0].overhead < 0.5 < plans[1].overhead < plans[2].overhead


def test_schedules_nest_shift_and_pickle():
    schedule = Schedule(["WM_0", Schedule("F_0->2 [L]"), [], "B_1"])
    assert repr(schedule.shifted(2)) == "Schedule('WM_2 [F_2->4 [L]] [] B_3')"
    assert list(schedule) == ["WM_0", "F_0->2", "L", "B_1"]
    assert pickle.loads(pickle.dumps(schedule)) == schedule != Schedule(str(schedule))


CHAIN = Chain([1, 1], [2, 2, 0], [1, 1, 1], [1, 3, 3], [0, 0], [1, 1, 1])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: dataclasses.replace(CHAIN, ftime=[1, -1]), r"ftime\[1\] is -1"),
        (lambda: dataclasses.replace(CHAIN, btime=[1, math.nan, 0]), r"btime\[1\] is nan"),
        (lambda: dataclasses.replace(CHAIN, btime=[1, math.inf, 0]), r"btime\[1\] is inf"),
        (lambda: dataclasses.replace(CHAIN, x=[1, -1, 1]), r"x\[1\] is -1"),
        (lambda: dataclasses.replace(CHAIN, x=[1, 0.5, 1]), "whole number of bytes"),
        (lambda: dataclasses.replace(CHAIN, x=[1, 4, 1]), r"xbar\[1\] is less than x\[1\]"),
        (lambda: dataclasses.replace(CHAIN, ftmp=[2**50, 0]), "past the limit"),
        (lambda: dataclasses.replace(CHAIN, ftmp="12"), "list of numbers"),
        (lambda: dataclasses.replace(CHAIN, ftmp=[0]), "ftmp has 1 values"),
        (lambda: random_chain(4001, 0), "limit of 4000"),
        (lambda: plan(random_chain(2000, 0, 10**6), "100MB", mode="exact"), "fast mode"),
        (lambda: plan(CHAIN, "lots"), "budget: 'lots' is not a size"),
        (lambda: plan(CHAIN, -1), "budget"),
        (lambda: plan(CHAIN, 9, slots=0), "slots"),
        (lambda: plan(CHAIN, 9, mode="slow"), "unknown mode"),
        (lambda: Schedule("Fe_0 Fe_x"), "'Fe_x' is no operation"),
        (lambda: Schedule("F_3->1"), "is no operation"),
        (lambda: Schedule("[L"), "brackets"),
        (lambda: Schedule("B_0").shifted(-1), "cannot be shifted"),
        (lambda: Schedule("B_2").makespan(CHAIN), "no stage for B_2"),
        (lambda: simulate(CHAIN, "Fe_0 L"), "operation 2, L, cannot run"),
        (lambda: simulate(CHAIN, "CF_0 Fe_1 L B_1 B_0"), "no Fe has kept"),
        (lambda: simulate(CHAIN, "Fe_0 Fe_1 L B_1"), "does not end"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, cause):
    with pytest.raises(shoestring.Error, match=cause):
        call()
