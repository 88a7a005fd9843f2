"""Runs under a budget that error feedback would take to the wrong place."""

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg

from federation import Network, client_app, final_model
from shoestring.flower import Compressed


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("uplink_ratio", [None, 50])
def test_nodes_that_converge_in_each_round_do_not_make_the_model_swing(uplink_ratio):
    goal = normal(0, 80, 80)

    def train(model, node):
        return {"w": model["w"] + 0.6 * (goal + 0.02 * normal(node, 80, 80) - model["w"])}

    strategy = Compressed(
        FedAvg(fraction_evaluate=0.0), uplink_ratio=uplink_ratio, downlink_ratio=60
    )
    model, _ = final_model(strategy, Network(client_app(train=train)), 50, {"w": 0 * goal})
    assert np.linalg.norm(model["w"] - goal) < 0.1 * np.linalg.norm(goal)


def test_a_second_moment_stays_above_zero_when_the_replica_lags():
    rows, turns = np.exp(2 * normal(0, 80, 1)), iter(range(1, 1000))

    def train(model, _node):
        gradient = rows * normal(next(turns), 80, 80)
        return {"w": model["w"] + gradient, "exp_avg_sq": (model["exp_avg_sq"] + gradient**2) / 2}

    first = {"w": normal(0, 80, 80), "exp_avg_sq": np.ones((80, 80), np.float32) * rows**2}
    strategy = Compressed(FedAvg(fraction_evaluate=0.0), downlink_ratio=100)
    model, _ = final_model(strategy, Network(client_app(train=train)), 8, first)
    assert (model["exp_avg_sq"] / rows**2).min() > 0.05
