"""Flower's legacy API: `NumPyClient`, and `Server` or the default workflow."""

import copy
import pickle
from dataclasses import replace

import pytest
from flwr.common import Parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as flower
from flwr.server.workflow import default_workflows

import shoestring
from federation import blank_context, gap, manager_of
from legacy_federation import NAMES, network_of, serve, start
from shoestring.flower import Compressed, compression_mod
from shoestring.flower._server.packed_reply import PackedReply


def adam():
    return flower.FedAdam(initial_parameters=start(), tau=0.1)


@pytest.mark.parametrize(
    ("make", "is_mean"),
    [
        (lambda: flower.FedAvg(initial_parameters=start(), inplace=False), True),
        (lambda: flower.FedProx(initial_parameters=start(), proximal_mu=0.1), True),
        (adam, True),
        (lambda: flower.DifferentialPrivacyClientSideFixedClipping(adam(), 0, 50.0, 3), True),
        (lambda: flower.FedMedian(initial_parameters=start()), False),
    ],
)
def test_a_strategy_ends_near_where_it_would_without_packets(make, is_mean, monkeypatch):
    plain, _ = serve(make(), network_of())
    if is_mean:
        monkeypatch.delattr(PackedReply, "_unpack_lossy")
    strategy = Compressed(make(), uplink_ratio=10, downlink_ratio=10)
    packed, history = serve(strategy, network_of(compression_mod()))
    assert gap(packed, plain) < 0.1
    assert len(history.losses_distributed) == 4
    assert history.metrics_distributed_fit["shoestring/bytes-up"][-1][1] < 3 * 50_000 / 10 + 500


@pytest.mark.parametrize("inplace", [True, False])
def test_under_a_budget_integers_average_as_flower_has_them(inplace):
    def counter(wrap, *mods):
        strategy = wrap(flower.FedAvg(initial_parameters=start(), inplace=inplace))
        values = serve(strategy, network_of(*mods), 1)[0]["bn.num_batches_tracked"]
        return values.dtype, values.item()

    packed = counter(lambda inner: Compressed(inner, uplink_ratio=10), compression_mod())
    assert packed == counter(lambda inner: inner)


@pytest.mark.parametrize(
    "touch", [copy.copy, copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p)), replace]
)
def test_a_results_parameters_are_plain_to_a_strategy_that_copies_them(touch):
    class Keeping(flower.FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            self.kept = [(touch(result.parameters), result.parameters) for _, result in results]
            return super().aggregate_fit(server_round, results, failures)

    strategy = Compressed(Keeping(initial_parameters=start()), uplink_ratio=10)
    serve(strategy, network_of(compression_mod()), 1)
    for copied, own in strategy.kept:
        assert type(copied) is type(own) is Parameters
        assert copied == own
        assert len(copied.tensors) == len(NAMES)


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


def test_the_default_workflow_catches_a_restarted_client_up_in_the_same_round():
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
    assert counts == [3, 3, 3]


def test_a_missing_half_is_named():
    with pytest.raises(shoestring.Error, match=r"compression_mod\(\)"):
        serve(Compressed(flower.FedAvg(initial_parameters=start())), network_of())
    network = network_of(compression_mod())
    serve(flower.FedAvg(initial_parameters=start()), network, 1)
    assert "shoestring.flower.Compressed" in network.replies[0].error.reason
