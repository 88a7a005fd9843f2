"""Nodes that keep no state or come seldom, and the base that they may hold."""

import numpy as np
import pytest
from flwr.server import strategy as legacy
from flwr.serverapp.strategy import FedAdam, FedAvg

import legacy_federation
import shoestring
from federation import (
    Network,
    array_bytes,
    blank_context,
    client_app,
    final_model,
    gap,
    initial_model,
    trained,
)
from shoestring.flower import Compressed, compression_mod

SIZE = sum(values.nbytes for values in initial_model().values())


class Forgetful(Network):
    def _deliver(self, message):
        node = message.metadata.dst_node_id
        self.contexts[node] = blank_context(node)
        return super()._deliver(message)


def fedavg(**more):
    return FedAvg(fraction_evaluate=0, **more)


def drift(model, _node):
    """The same small step from any model."""
    random = np.random.default_rng(1)
    step = 0.02 * np.outer(random.standard_normal(120), random.standard_normal(100))
    return model | {"fc.weight": model["fc.weight"] + np.float32(step)}


def after_drift(rounds):
    model = initial_model()
    for _ in range(rounds):
        model = drift(model, 0)
    return model


def failures(network):
    return sum(reply.has_error() for reply in network.replies)


@pytest.mark.parametrize(("ratio", "least", "most"), [(6, 6, 6.4), (100, 9, 13)])
def test_copies_hold_the_budget_or_say_by_how_much_they_cannot(ratio, least, most):
    network = Forgetful(client_app(train=drift))
    model, result = final_model(Compressed(fedavg(), downlink_ratio=ratio), network, 5)
    last = array_bytes(network.sent[-1])
    assert least <= SIZE / last < most
    over = result.train_metrics_clientapp[5]["shoestring/bytes-over"]
    assert over == 3 * max(last - SIZE // ratio, 0)
    assert gap(model, after_drift(5)) < 1e-4  # No copy's error has reached the model.
    assert failures(network) == 3  # All in the second round.


def test_what_a_few_nodes_have_shown_spares_the_others_a_second_try():
    network = Forgetful(client_app(train=drift), nodes=12)
    final_model(Compressed(fedavg(fraction_train=0.25)), network, 10)
    assert 1 <= failures(network) <= 3


def test_nodes_that_are_seldom_sampled_get_copies_from_the_start():
    network = Forgetful(client_app(train=drift), nodes=40)
    final_model(Compressed(fedavg(fraction_train=0.05), downlink_ratio=100), network, 8)
    assert max(map(array_bytes, network.sent)) < SIZE / 9
    assert not failures(network)


def test_a_late_node_that_stays_comes_to_get_patches():
    network = Network(client_app(train=drift))

    def schedule(server_round, _arrays):
        network.offline = {3} if server_round < 3 else set()

    final_model(Compressed(fedavg(), downlink_ratio=100), network, 10, evaluate_fn=schedule)
    sizes = network.sizes(network.sent, "train", 3)
    assert SIZE / 13 < sizes[0] < SIZE / 9
    assert sizes[-1] <= SIZE / 100
    assert not failures(network)


def test_copies_grow_finer_if_nodes_spend_their_training_on_undoing_the_error():
    goal = after_drift(1)

    def descend(model, _node):
        return model | {"fc.weight": 0.9 * model["fc.weight"] + 0.1 * goal["fc.weight"]}

    network = Forgetful(client_app(train=descend), nodes=2)
    final_model(Compressed(fedavg(), downlink_ratio=100), network, 8)
    sizes = network.sizes(network.sent, "train", 1)
    assert sizes[-1] > 1.5 * sizes[2]


def test_a_copy_keeps_masks_zeros_and_small_tensors():
    model, seen = initial_model(), []
    model["mask"] = np.float32(model["fc.weight"] > 0)
    model["fc.weight"] *= model["mask"]
    model["norm"] = np.linspace(0.01, 20, 100, dtype=np.float32)
    network = Forgetful(client_app(train=drift, seen=seen), nodes=2)
    final_model(Compressed(fedavg(), downlink_ratio=1000), network, 1, model)
    copy = seen[0][1]
    assert list(copy) == list(model)
    assert np.array_equal(copy["mask"], model["mask"])
    assert not copy["fc.weight"][model["mask"] == 0].any()
    assert copy["norm"] == pytest.approx(model["norm"], rel=1e-3)


@pytest.mark.parametrize("ratio", [30, None])
@pytest.mark.parametrize("kind", [Forgetful, Network])
def test_every_copy_is_a_difference_from_a_base_that_may_lack_some_tensors(kind, ratio):
    base = {"fc.bias": np.ones(7), "fc.weight": initial_model()["fc.weight"], "old": np.ones(2)}
    network = kind(client_app([compression_mod(base=lambda _: base)], drift))
    model, _ = final_model(Compressed(fedavg(), downlink_ratio=ratio, base=base), network, 4)
    assert gap(model, after_drift(4)) < 1e-4
    assert max(map(array_bytes, network.sent if ratio else network.sent[:3])) <= SIZE / 30


@pytest.mark.parametrize("own", [None, after_drift(1)])
@pytest.mark.parametrize("ratio", [30, None])
def test_a_node_without_the_base_gets_a_copy_that_needs_none(own, ratio, caplog):
    network = Network(client_app([compression_mod(base=initial_model())], drift))
    network.apps[2] = client_app([compression_mod(base=own)], drift)
    strategy = Compressed(fedavg(), downlink_ratio=ratio, base=initial_model())
    model, _ = final_model(strategy, network, 4)
    assert gap(model, after_drift(4)) < 1e-4
    assert failures(network) == 1
    assert any("node 2 lacks the base" in line for line in caplog.messages)


def test_a_base_serves_a_model_that_drifts_to_float64():
    network = Forgetful(client_app([compression_mod(base=initial_model())], drift))
    strategy = FedAdam(fraction_evaluate=0, eta=0.01)
    final_model(Compressed(strategy, downlink_ratio=20, base=initial_model()), network, 4)
    assert array_bytes(network.sent[-1]) <= SIZE / 20


def test_a_state_dict_is_the_base_of_a_legacy_list():
    network = legacy_federation.network_of(compression_mod(base=initial_model()))
    strategy = legacy.FedAvg(initial_parameters=legacy_federation.start())
    legacy_federation.serve(Compressed(strategy, downlink_ratio=20, base=initial_model()), network)
    assert max(map(array_bytes, network.sent)) <= SIZE / 20
    assert not failures(network)


def test_a_base_of_another_model_is_refused():
    with pytest.raises(shoestring.Error, match="no tensor of the base"):
        final_model(Compressed(fedavg(), base={"other": np.ones(3)}), Network(), 1)


def test_replies_with_no_residual_are_not_short_in_the_mean():
    step = np.random.default_rng(0).standard_normal((120, 100), np.float32)

    def train(model, node):
        noise = np.random.default_rng(node).standard_normal((120, 100), np.float32)
        return model | {"fc.weight": model["fc.weight"] + step + noise}

    models, network = [], Forgetful(client_app(train=train), nodes=8)
    strategy = Compressed(fedavg(), uplink_ratio=25)
    final_model(strategy, network, 3, evaluate_fn=lambda _, arrays: models.append(arrays))
    moves = np.diff([arrays["fc.weight"].numpy() for arrays in models], axis=0)
    first, _, last = (np.vdot(move, step) / np.vdot(step, step) for move in moves)
    assert first < 0.87
    assert last == pytest.approx(1, abs=0.03)


def test_a_node_trains_from_its_own_residual_and_the_strategy_sees_only_updates():
    seen, models = [], []
    network = Network(client_app(train=trained, seen=seen), nodes=2)
    strategy = Compressed(fedavg(), uplink_ratio=60)
    final_model(strategy, network, 2, evaluate_fn=lambda _, arrays: models.append(arrays))
    starts = {node: model["fc.weight"] for node, model in seen[2:]}
    first = {node: trained(initial_model(), node)["fc.weight"] for node in (1, 2)}
    assert np.abs(starts[1] - models[1]["fc.weight"].numpy()).max() > 0.02
    assert starts[1] + 2 * starts[2] == pytest.approx(first[1] + 2 * first[2], abs=1e-4)
