"""Blocks, their owners, and `shoestring place`."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest

import shoestring
from shoestring import placement


def random_shapes(seed, count=12, longest=90):
    random = np.random.default_rng(seed)
    return [tuple(random.integers(0, longest, random.integers(4)).tolist()) for _ in range(count)]


@pytest.mark.parametrize("seed", range(30))
def test_blocks_cover_each_parameter_once_and_loads_add_up(seed):
    shapes, ranks = random_shapes(seed), 1 + seed % 7
    options = {"limit": 20 + seed, "even": seed % 2, "min_axes": 1 + seed % 3}
    found = placement.place(shapes, ranks, **options)
    assert found == placement.place(shapes, ranks, **options)

    covers, loads = [np.zeros(shape, int) for shape in found.merged], np.zeros((ranks, 3), int)
    for parameter, offsets, shape, owner in found.blocks:
        covers[parameter][tuple(map(slice, offsets, np.add(offsets, shape)))] += 1
        count, lengths = math.prod(shape), np.array(shape)
        loads[owner] += -(-count // 16) * 64, sum(lengths**3), 8 * (sum(lengths**2) + count)
        assert 0 < min(shape) <= max(shape) <= found.limit
    assert [cover.size for cover in covers] == [math.prod(shape) for shape in shapes]
    assert all((cover == 1).all() for cover in covers)
    assert loads.tolist() == [list(load) for load in found.loads]
    assert min(found.excess) >= 1


@pytest.mark.parametrize("seed", range(10))
def test_the_exact_search_equals_trying_all(seed):
    costs = np.random.default_rng(seed).integers(0, 50, 7)

    def largest(owners):
        return np.bincount(owners, costs).max()

    best = min(map(largest, itertools.product(range(3), repeat=7)))
    assert largest(placement.assign(costs, 3, method="exact")) == best


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("method", ["balanced", "greedy"])
def test_a_budget_picks_the_largest_limit_that_fits(seed, method):
    def place(budget, limit=96):
        shapes = [shape[:2] for shape in random_shapes(seed, longest=200)]
        return placement.place(shapes, 3, budget=budget, limit=limit, method=method, even=seed % 2)

    with pytest.raises(shoestring.BudgetTooSmall) as refusal:
        place(0)
    least, roomy = refusal.value.minimum, place(None).largest.state
    with pytest.raises(shoestring.BudgetTooSmall):
        place(least - 1)
    for budget in (least, (least + max(roomy, least)) // 2):
        found = place(budget)
        assert found.largest.state <= budget
        assert found.limit == 96 or place(None, found.limit + 1).largest.state > 0.97 * budget
    assert place("1GB").limit == 96


def test_even_cuts_leave_no_slivers_and_a_small_matrix_may_stay_one():
    assert [shape for _, shape in placement.cut((1025, 3), 1024, even=True)] == [(513, 3), (512, 3)]
    assert placement.merge_axes((8, 768), 8192) == (6144,)
    assert placement.merge_axes((8, 768), 8192, min_axes=2) == (8, 768)


def test_blocks_are_views():
    array = np.zeros((5, 7)).T
    for number, block in enumerate(placement.split(array, 4)):
        block += number
    assert array[[0, 0, 6, 6], [0, 4, 0, 4]].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: placement.place([(3, -1)], 2), "each number in a shape"),
        (lambda: placement.place([3], 2), "a shape must be a list"),
        (lambda: placement.place([(3,)], 0), "at least one rank"),
        (lambda: placement.place([(3,)], 10**9), "the most ranks"),
        (lambda: placement.place([(3,)], 2, limit=0), "limit"),
        (lambda: placement.place([(3,)], 2, method="best"), "balanced"),
        (lambda: placement.place([(3,)], 2, copies=[1, 2]), "copies has 2"),
        (lambda: placement.place([(3,)] * 21, 2, method="exact"), "at most 20"),
        (lambda: placement.place([(10**9, 10**9)], 2), "more than 2097152 blocks"),
        (lambda: placement.place([(2**40, 2**40)], 2), "beyond any memory"),
        (lambda: placement.aligned_slots([-100]), "sizes"),
        (lambda: placement.aligned_slots([1, -1]), "sizes"),
        (lambda: placement.assign([2**63] * 3, 2), "add up"),
        (lambda: placement.place([(4,)], 1, dtype="uint4"), "unknown dtype"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, cause):
    with pytest.raises(shoestring.Error, match=cause):
        call()


def test_the_command_shows_each_rank_beside_the_greedy(run):
    np.savez("model.npz", a=np.zeros((64, 96), "f4"), b=np.zeros(64, "f2"), steps=np.array(3))
    lines = run("place model.npz --ranks 2 --block-limit 64 --all-sides -o loads.svg").splitlines()
    assert lines[0] == "2 tensors in 3 blocks, at a limit of 64"
    assert "greedy state" in lines[1]
    assert lines[-2].split()[:6] == ["largest", "12.5", "kB", "6.35e+05", "109", "kB"]
    assert "work of a refresh" in Path("loads.svg").read_text()

    assert "at a limit of 63" in run("place model.npz --ranks 2 --all-sides --budget 90 kB")
    assert "the least that works" in run("place model.npz --ranks 2 --budget 1kB", fails=True)
    np.savez("counters.npz", steps=np.array(3))
    assert "no tensor of floats" in run("place counters.npz --ranks 2", fails=True)


def test_the_command_leaves_out_an_optimizers_state(run):
    names = "model/w", "optimizer/state/0/exp_avg", "optimizer/state/0/exp_avg_sq"
    np.savez("checkpoint.npz", **dict.fromkeys(names, np.zeros((8, 8), "f4")))
    assert run("place checkpoint.npz --ranks 2").startswith("1 tensors in")
    assert f"left out as an optimizer's state: {names[1]}" in run.notes
