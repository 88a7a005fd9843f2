"""Nodes that train different ranks of one adapter."""

import json

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg

import shoestring
from federation import Network, client_app, final_model
from shoestring.flower import Compressed, from_record

RANKS = {1: 2, 2: 4, 3: 12}


def adapter():
    down = np.random.default_rng(0).standard_normal((16, 400), np.float32)
    return {"lora_A": down, "lora_B": np.zeros((300, 16), np.float32)}


def train(model, node):
    rank = RANKS[node]
    step = np.float32(node / 10)
    return {"lora_A": model["lora_A"][:rank] + step, "lora_B": model["lora_B"][:, :rank] - step}


@pytest.mark.parametrize("is_list", [False, True])
def test_each_row_is_the_mean_of_the_nodes_that_trained_it(is_list):
    def renamed(model, node):
        named = dict(zip(adapter(), model.values(), strict=True))
        return dict(zip(model, train(named, node).values(), strict=True))

    network = Network(client_app(train=renamed))
    strategy = Compressed(FedAvg(fraction_evaluate=0), uplink_ratio=8, downlink_ratio=20)
    model, _ = final_model(strategy, network, 2, [*adapter().values()] if is_list else adapter())
    down, up = model.values()
    steps = 2 * np.repeat([14 / 60, 13 / 50, 0.3, 0], [2, 2, 8, 4])
    assert (down - adapter()["lora_A"]).mean(axis=1) == pytest.approx(steps, abs=2e-3)
    assert up.mean(axis=0) == pytest.approx(-steps, abs=2e-3)
    assert np.array_equal(down[12:], adapter()["lora_A"][12:])
    for node, rank in RANKS.items():
        assert max(network.sizes(network.replies, "train", node)) <= rank * 700 * 4 / 8


def test_a_strategy_of_ones_own_sees_the_shapes_that_the_nodes_gave():
    shapes = {}

    class Padding(FedAvg):
        def aggregate_train(self, server_round, replies):
            for reply in replies:
                arrays = from_record(reply.content["arrays"])
                shapes[reply.metadata.src_node_id] = arrays["lora_B"].shape
            return None, None

    strategy = Compressed(Padding(fraction_evaluate=0), uplink_ratio=8)
    final_model(strategy, Network(client_app(train=train)), 1, adapter())
    assert shapes == {node: (300, rank) for node, rank in RANKS.items()}


def test_a_strategy_that_cannot_take_unlike_shapes_is_told_why():
    with pytest.raises(shoestring.Error, match="under an uplink budget"):
        final_model(Compressed(FedAvg()), Network(client_app(train=train)), 1, adapter())


def test_fewer_rows_that_are_not_the_first_ones_travel_exactly():
    network = Network(client_app(train=lambda model, _: {"lora_A": model["lora_A"][5:9]}))
    strategy = Compressed(FedAvg(fraction_evaluate=0), uplink_ratio=8)
    model, _ = final_model(strategy, network, 1, adapter())
    assert model["lora_A"] == pytest.approx(adapter()["lora_A"][5:9], rel=1e-6)


@pytest.mark.parametrize("crop", ["0:0", "0:17", "2:1", "rows", "0:16"])
def test_a_crop_that_does_not_fit_is_that_nodes_failure(crop, caplog):
    def spoil(reply, _round):
        if reply.metadata.src_node_id == 1:
            record = reply.content["shoestring"]
            record["shoestring"] = json.dumps(
                json.loads(record["shoestring"]) | {"crops": {crop: "1"}}
            )
        return reply

    strategy = Compressed(FedAvg(fraction_evaluate=0), uplink_ratio=8)
    final_model(strategy, Network(client_app(train=train), meddle=spoil), 1, adapter())
    assert any("node 1 has failed" in line and "not fit" in line for line in caplog.messages)
