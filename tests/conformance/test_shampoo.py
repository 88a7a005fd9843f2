"""Meta's Distributed Shampoo: its blocks, its placement and its steps."""

from itertools import compress

import numpy as np
import pytest
import torch

import shoestring
from shoestring import _core, placement
from shoestring.torch import Shampoo
from vectors import each, recorded


@each("blocking", "merge")
def test_axes_merge_alike(case):
    ways = {"from_first": {"from_first": True}, "from_last": {}, "from_last_keep2": {"min_axes": 2}}
    for name, options in ways.items():
        assert list(placement.merge_axes(case["shape"], case["limit"], **options)) == case[name]


@each("blocking", "split")
def test_tensors_are_cut_alike(case):
    tiles = placement.cut(case["shape"], case["size"])
    assert [[list(offsets), list(shape)] for offsets, shape in tiles] == case["blocks"]


@each("blocking", "pairwise")
def test_ranges_follow_counts(case):
    assert [list(pair) for pair in _core.ranges_of(case["counts"])] == case["ranges"]


@each("blocking", "select")
def test_a_mask_selects(case):
    items, mask = case["items"], [*map(bool, case["mask"])]
    if case["kept"] is None:
        with pytest.raises(shoestring.Error, match="cannot select"):
            _core.selected(len(items), mask)
    else:
        assert [items[place] for place in _core.selected(len(items), mask)] == case["kept"]


def test_element_sizes():
    sizes = recorded("blocking")["dtype_bytes"]
    assert {name: _core.element_bytes(name) for name in sizes} == sizes


def check_assignments(costs, case):
    def largest(method):
        owners = placement.assign(costs, case["ranks"], method=method)
        assert len(owners) == len(costs)
        return max(sum(compress(costs, np.equal(owners, r))) for r in range(case["ranks"]))

    assert placement.assign(costs, case["ranks"], method="greedy") == case["greedy"]
    assert (case["optimal_max"] or 0) <= largest("balanced") <= largest("greedy")
    assert largest("greedy") == case["greedy_max"]
    if case["optimal_max"] is not None:
        assert largest("exact") == case["optimal_max"]


@each("placement", "bytes")
def test_bytes_are_assigned(case):
    aligned = [end - start for start, end in placement.aligned_slots(case["sizes"])]
    assert aligned == case["aligned"]
    check_assignments(aligned, case)


@each("placement", "cubic")
def test_cubic_costs_are_assigned(case):
    check_assignments([sum(n**3 for n in shape) for shape in case["shapes"]], case)


@each("placement", "models")
def test_real_models_are_within_a_tenth_of_both_bounds(case):
    shapes = [shape for shape, count in case["blocks"] for _ in range(count)]
    as_they_are = {"limit": case["limit"], "min_axes": 64}
    for result in case["results"]:
        greedy = placement.place(shapes, result["ranks"], method="greedy", **as_they_are)
        assert greedy.largest.nbytes == result["greedy_max_bytes"]
        largest = placement.place(shapes, result["ranks"], **as_they_are).largest
        assert 1 <= largest.nbytes / result["bytes_lower_bound"] <= 1.1
        assert 1 <= largest.work / result["cubic_lower_bound"] <= 1.1


@each("shampoo_steps", "runs")
def test_steps_match(case):
    steps, config = recorded("shampoo_steps"), dict(case["config"])
    renamed = {"epsilon": "eps", "graft_epsilon": "graft_eps", "max_dim": "block_limit"}
    betas = config.pop("beta1"), config.pop("beta2")
    options = {renamed.get(k, k): v for k, v in config.items() if v is not None or k == "grafting"}

    def tensors(values):
        pairs = zip(values, steps["shapes"], strict=True)
        return [torch.tensor(flat, dtype=torch.float64).view(shape) for flat, shape in pairs]

    weights = [tensor.requires_grad_() for tensor in tensors(steps["init"])]
    optimizer = Shampoo(
        weights, betas=betas, relative_eps=0, min_axes=1, even=False, all_sides=True, **options
    )
    assert [list(shape) for shape in optimizer.placement.merged] == steps["merged"]
    for gradients, after in zip(steps["grads"], case["after"], strict=True):
        for weight, gradient in zip(weights, tensors(gradients), strict=True):
            weight.grad = gradient
        optimizer.step()
        torch.testing.assert_close(weights, tensors(after), rtol=0, atol=1e-8)
