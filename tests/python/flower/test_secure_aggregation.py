"""Summable replies under Flower's own SecAgg+."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from flwr import server
from flwr.client.mod import fixedclipping_mod, secaggplus_mod
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.strategy import DifferentialPrivacyClientSideFixedClipping, FedAvg, FedAvgM
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import strategy as message_api

import legacy_federation
import shoestring
from federation import blank_context, gap, initial_model, trained
from legacy_federation import NAMES, network_of, start
from shoestring.flower import Compressed, compression_mod


def fedavg():
    return FedAvg(initial_parameters=start(), fraction_evaluate=0, min_available_clients=3)


def secure_network(*more):
    return network_of(secaggplus_mod, compression_mod(), *more)


def run(strategy, network, rounds, *, is_secure=True, **settings):
    network.run = SimpleNamespace(run_id=1)
    context = server.LegacyContext(blank_context(0), server.ServerConfig(rounds), strategy)
    DefaultWorkflow(SecAggPlusWorkflow(3, 2, **settings) if is_secure else None)(network, context)
    arrays = context.state.array_records["parameters"].to_numpy_ndarrays()
    model = dict(zip(NAMES, arrays, strict=True))
    return model, context.history.metrics_distributed_fit


def exact(rounds, nodes=(1, 2, 3)):
    model = initial_model()
    for _ in range(rounds):
        replies = [trained(model, node) for node in nodes]
        model = {name: np.average([r[name] for r in replies], 0, nodes) for name in model}
    return model


def masked_replies(network):
    configs = [r.content["secaggplus_configs"] for r in network.replies if r.has_content()]
    return [sum(map(len, c["masked_params"])) for c in configs if "masked_params" in c]


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_weight": 8.0, "clipping_range": 0.01}, {"modulus_range": 2**23, "max_weight": 50.0}],
)
def test_the_strategy_gets_the_weighted_mean_whatever_flower_would_clip(settings):
    model, metrics = run(Compressed(fedavg(), summable=True), secure_network(), 3, **settings)
    assert gap(model, exact(3)) < 0.03
    assert model["bn.num_batches_tracked"] == pytest.approx(15, abs=1e-3)
    assert model["bn.running_var"] == pytest.approx(exact(3)["bn.running_var"], rel=1e-3)
    assert metrics["shoestring/clipped-up"][-1][1] == 0


def test_replies_keep_their_ratio_and_say_nothing_in_the_clear():
    network = secure_network()
    model, _ = run(Compressed(fedavg(), uplink_ratio=10, summable=True), network, 10)
    assert gap(model, exact(10)) < 0.2
    assert len(masked_replies(network)) == 30
    assert max(masked_replies(network)) <= 8 * 12_241 / 10 + 300
    for content in (r.content for r in network.replies if "fitres.metrics" in r.content):
        assert not content["fitres.parameters"]
        header = json.loads(content["fitres.metrics"]["shoestring"])
        assert header.keys() <= {"version", "serial", "sizes", "form", "examples", "is_new"}


def test_a_client_drops_out_with_its_cause_named(monkeypatch, caplog):
    def diverge(model, node):
        return trained(model, node) | ({"fc.bias": np.full(120, np.nan)} if node == 2 else {})

    monkeypatch.setattr(legacy_federation, "trained", diverge)
    model, _ = run(Compressed(fedavg(), summable=True), secure_network(), 2)
    assert gap(model, exact(2, (1, 3))) < 0.01
    assert any("node 2 has failed" in line and "NaN" in line for line in caplog.messages)


@pytest.mark.parametrize("forgetful", [(1, 2, 3), (2,)])
def test_clients_with_no_state_miss_no_round(forgetful):
    network, strategy = secure_network(), fedavg()

    def forget(*_):
        network.contexts |= {node: blank_context(node) for node in forgetful}

    strategy.evaluate_fn = forget
    model, _ = run(Compressed(strategy, downlink_ratio=6, summable=True), network, 4)
    assert len(masked_replies(network)) == 12
    assert gap(model, exact(4)) < 0.1


def test_clients_that_all_restart_lose_one_round():
    network, strategy = secure_network(), fedavg()

    def restart(server_round, *_):
        if server_round == 3:
            network.contexts = {node: blank_context(node) for node in network.contexts}

    strategy.evaluate_fn = restart
    model, _ = run(Compressed(strategy, summable=True), network, 5)
    assert gap(model, exact(4)) < 0.01


def test_under_central_privacy_no_round_moves_the_model_past_the_bound():
    models, strategy = [], fedavg()
    strategy.evaluate_fn = lambda _, arrays, __: models.append(
        np.hstack([*map(np.ravel, arrays[:3])])
    )
    private = DifferentialPrivacyClientSideFixedClipping(strategy, 0.0, 2.0, 3)
    network = secure_network(fixedclipping_mod)
    with pytest.MonkeyPatch.context() as patch:  # Flower clips neither integers nor scalars.
        floats = {name: np.float32(values) for name, values in initial_model().items()}
        patch.setattr(legacy_federation, "initial_model", lambda: floats)
        strategy.initial_parameters = start()
        _, metrics = run(Compressed(private, uplink_ratio=10, summable=True), network, 4)
    assert "shoestring/clipped-up" not in metrics
    steps = np.linalg.norm(np.diff(models, axis=0), axis=1)
    assert steps.max() <= 2.001
    assert steps[-1] > 0.5
    assert not any("sender" in context.state["shoestring"] for context in network.contexts.values())


@pytest.mark.parametrize("way", ["momentum", "updates"])
def test_what_is_sent_late_does_not_make_the_model_swing(way, monkeypatch):
    strategy, roles = FedAvgM(initial_parameters=start(), fraction_evaluate=0), None
    if way == "momentum":
        strategy.server_momentum, strategy.server_opt = 0.7, True
    else:
        roles, models = {"0": "gradient"}, [initial_model()["fc.weight"]]

        def train(model, node):
            new = trained(model, node)
            return new | {"fc.weight": new["fc.weight"] - model["fc.weight"]}

        def add_up(*arguments, aggregate=strategy.aggregate_fit):
            update, *rest = parameters_to_ndarrays(aggregate(*arguments)[0])
            models.append(models[-1] + update)
            return ndarrays_to_parameters([models[-1], *rest]), {}

        monkeypatch.setattr(legacy_federation, "trained", train)
        strategy.aggregate_fit = add_up
    model, _ = run(
        Compressed(strategy, uplink_ratio=5, summable=True, roles=roles), secure_network(), 30
    )
    assert gap(model, exact(30)) < 0.5


def test_each_missing_half_is_named():
    with pytest.raises(shoestring.Error, match="summable=True"):
        run(Compressed(fedavg(), uplink_ratio=10), secure_network(), 1)
    with pytest.raises(shoestring.Error, match="SecAggPlusWorkflow"):
        run(Compressed(fedavg(), summable=True), secure_network(), 1, is_secure=False)
    with pytest.raises(shoestring.Error, match="legacy strategy"):
        Compressed(message_api.FedAvg(), summable=True)
    with pytest.raises(shoestring.BudgetTooSmall, match="a ratio of"):
        run(Compressed(fedavg(), uplink_ratio=500, summable=True), secure_network(), 1)
    network = network_of(compression_mod(), secaggplus_mod)
    run(Compressed(fedavg(), summable=True), network, 1)
    assert "in that order" in network.replies[-1].error.reason
