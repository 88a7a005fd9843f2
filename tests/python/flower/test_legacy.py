"""Flower's legacy API: `NumPyClient`, and `Server` or the default workflow."""

import numpy as np
import pytest
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext, Server, ServerConfig, SimpleClientManager
from flwr.server import strategy as flower
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.workflow import default_workflows

import shoestring
from federation import Network, blank_context, gap, initial_model, trained
from shoestring.flower import Compressed, compression_mod
from shoestring.flower._updates import Update

NAMES = list(initial_model())


class Client(NumPyClient):
    def __init__(self, node):
        self.node = node

    def fit(self, parameters, config):
        assert "shoestring" not in config
        model = trained(dict(zip(NAMES, parameters, strict=True)), self.node)
        return list(model.values()), 10 * self.node, {"loss": 1.0}

    def evaluate(self, parameters, config):
        return float(parameters[1].sum()), 1, {}


def network_of(*mods):
    return Network(ClientApp(lambda context: Client(context.node_id).to_client(), list(mods)))


def start():
    return ndarrays_to_parameters(list(initial_model().values()))


def manager_of(network):
    manager = SimpleClientManager()
    for node in network.apps:
        manager.register(GridClientProxy(node, network, 1))
    return manager


def serve(strategy, network, rounds=4):
    server = Server(client_manager=manager_of(network), strategy=strategy)
    history, _ = server.fit(rounds, timeout=None)
    return dict(zip(NAMES, parameters_to_ndarrays(server.parameters), strict=True)), history


@pytest.mark.parametrize(
    ("make", "is_mean"),
    [
        (lambda: flower.FedAvg(initial_parameters=start(), inplace=False), True),
        (lambda: flower.FedProx(initial_parameters=start(), proximal_mu=0.1), True),
        (lambda: flower.FedAdam(initial_parameters=start(), tau=0.1), True),
        (lambda: flower.FedMedian(initial_parameters=start()), False),
    ],
)
@pytest.mark.parametrize(("ratio", "tolerance"), [(None, 1e-4), (10, 0.1)])
def test_a_strategy_ends_where_it_would_without_packets(
    make, is_mean, ratio, tolerance, monkeypatch
):
    plain, _ = serve(make(), network_of())
    if is_mean:
        monkeypatch.delattr(Update, "arrays")
    strategy = Compressed(make(), uplink_ratio=ratio, downlink_ratio=ratio)
    packed, history = serve(strategy, network_of(compression_mod()))
    assert gap(packed, plain) < tolerance
    assert len(history.losses_distributed) == 4
    assert (
        history.metrics_distributed_fit["shoestring/bytes-up"][-1][1]
        < 3 * 50_000 / (ratio or 1) + 500
    )


def test_only_a_wrappers_clipping_norm_bounds_an_update():
    class Exact(NumPyClient):
        def fit(self, parameters, config):
            return [parameters[0] + 1], 1, {}

    def step(wrap):
        inner = flower.FedAvg(
            initial_parameters=ndarrays_to_parameters([np.zeros(100, np.float32)]),
            fraction_evaluate=0.0,
            on_fit_config_fn=lambda _: {"clipping_norm": 2.0},
        )
        network = Network(ClientApp(lambda context: Exact().to_client(), [compression_mod()]))
        server = Server(client_manager=manager_of(network), strategy=Compressed(wrap(inner)))
        server.fit(1, timeout=None)
        return np.linalg.norm(parameters_to_ndarrays(server.parameters)[0])

    def in_a_wrapper(strategy):
        outer = flower.FedAvg(initial_parameters=strategy.initialize_parameters(None))
        outer.held, outer.configure_fit = strategy, strategy.configure_fit
        outer.fraction_evaluate = 0.0
        return outer

    private = flower.DifferentialPrivacyClientSideFixedClipping
    assert step(lambda inner: inner) == pytest.approx(10)
    assert step(lambda inner: private(inner, 0, 2.0, 3)) == pytest.approx(2)
    assert step(lambda inner: in_a_wrapper(private(inner, 0, 2.0, 3))) == pytest.approx(2)


def test_counters_average_as_integers():
    model, _ = serve(
        Compressed(flower.FedAvg(initial_parameters=start())), network_of(compression_mod())
    )
    assert (model["bn.num_batches_tracked"].dtype, model["bn.num_batches_tracked"]) == (
        np.int64,
        20,
    )


def test_a_restarted_client_catches_up_in_the_same_round():
    network, counts = network_of(compression_mod()), []

    def crash(server_round, _parameters, _config):
        network.contexts[2] = blank_context(2)

    def count(metrics):
        counts.append(len(metrics))
        assert all(list(own) == ["loss"] for _, own in metrics)
        return {}

    inner = flower.FedAvg(
        initial_parameters=start(), evaluate_fn=crash, fit_metrics_aggregation_fn=count
    )
    inner.fraction_evaluate = 0.0
    serve(Compressed(inner, uplink_ratio=10, downlink_ratio=10), network)
    assert counts == [3, 3, 3, 3]


def test_the_default_workflow_trains_and_a_restarted_client_misses_one_round(monkeypatch):
    network, counts = network_of(compression_mod()), []

    def count(metrics):
        counts.append(len(metrics))
        if len(counts) == 1:
            network.contexts[2] = blank_context(2)
        return {}

    inner = flower.FedAvg(
        initial_parameters=start(), fraction_evaluate=0.0, fit_metrics_aggregation_fn=count
    )
    strategy = Compressed(inner, uplink_ratio=10, downlink_ratio=10)
    context = LegacyContext(blank_context(0), ServerConfig(3), strategy, manager_of(network))
    context.state["config"] = default_workflows.ConfigRecord({"current_round": 0})
    default_workflows.default_init_params_workflow(network, context)
    for server_round in (1, 2, 3):
        context.state["config"]["current_round"] = server_round
        default_workflows.default_fit_workflow(network, context)
    assert counts == [3, 2, 3]


def test_a_missing_half_is_named():
    with pytest.raises(shoestring.Error, match=r"compression_mod\(\)"):
        serve(Compressed(flower.FedAvg(initial_parameters=start())), network_of())
    network = network_of(compression_mod())
    serve(flower.FedAvg(initial_parameters=start()), network, 1)
    assert "shoestring.flower.Compressed" in network.replies[0].error.reason
