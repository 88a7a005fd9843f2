"""Every strategy of the message API gives through packets what it gives without."""

import copy

import ml_dtypes
import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord
from flwr.clientapp.mod import adaptiveclipping_mod, fixedclipping_mod
from flwr.serverapp import strategy as flower

import shoestring
from federation import Network, blank_context, client_app, final_model, gap, initial_model, trained
from shoestring.flower import Compressed, compression_mod, from_record, to_record
from shoestring.flower._updates import Update

MEANS = {
    "FedAvg": flower.FedAvg,
    "FedProx": lambda: flower.FedProx(proximal_mu=0.1),
    "FedAvgM": lambda: flower.FedAvgM(server_momentum=0.3),
    "FedAdam": lambda: flower.FedAdam(tau=0.1),
    "FedYogi": lambda: flower.FedYogi(eta=0.3, tau=0.1),
    "FedAdagrad": lambda: flower.FedAdagrad(eta=0.5, tau=0.1),
    "client clipping": lambda: flower.DifferentialPrivacyClientSideFixedClipping(
        flower.FedAvg(), 0, 50.0, 7
    ),
}
OTHERS = {
    "FedMedian": flower.FedMedian,
    "FedTrimmedAvg": flower.FedTrimmedAvg,
    "MultiKrum": lambda: flower.MultiKrum(num_malicious_nodes=1, num_nodes_to_select=7),
    "server clipping": lambda: flower.DifferentialPrivacyServerSideFixedClipping(
        flower.FedAvg(), 0, 50.0, 7
    ),
}


def floats():
    """Flower's clipping and some of its strategies cannot take an integer."""
    return {name: values for name, values in initial_model().items() if values.ndim}


@pytest.mark.parametrize("name", [*MEANS, *OTHERS])
@pytest.mark.parametrize(("ratio", "tolerance"), [(None, 1e-4), (10, 0.1)])
def test_a_strategy_ends_where_it_would_without_packets(name, ratio, tolerance, monkeypatch):
    make = {**MEANS, **OTHERS}[name]
    mods = [fixedclipping_mod] if name == "client clipping" else []
    plain, _ = final_model(make(), Network(client_app(mods), 7), 4, floats())

    if name in MEANS:
        monkeypatch.delattr(Update, "arrays")  # No reply is decoded on its own.
    strategy = Compressed(make(), uplink_ratio=ratio, downlink_ratio=ratio)
    network = Network(client_app([compression_mod(), *mods]), 7)
    packed, _ = final_model(strategy, network, 4, floats())
    assert list(packed) == list(plain)
    assert gap(packed, plain) < tolerance


def test_traffic_is_within_the_budgets_and_reported():
    network, size = Network(), sum(values.nbytes for values in initial_model().values())
    strategy = Compressed(flower.FedAvg(), uplink_ratio=30, downlink_bytes=2500)
    model, result = final_model(strategy, network, 4)

    first, *later = network.sizes(network.sent, "train", 1)
    assert first > size / 2
    assert later == [0, 0, 0]  # Evaluation has brought the model.
    assert all(0 < sent <= 2500 for sent in network.sizes(network.sent, "evaluate", 1))
    assert all(0 < sent <= size / 30 for sent in network.sizes(network.replies, "train", 1))
    assert all(len(message.content["arrays"]) == 1 for message in network.sent)
    assert model["bn.num_batches_tracked"] == 20
    assert model["bn.running_var"].min() > 0

    up, down = result.train_metrics_clientapp[4], result.evaluate_metrics_clientapp[4]
    assert up["loss"] == pytest.approx(1)
    assert (
        0
        < up["shoestring/bytes-up"]
        - sum(network.sizes(network.replies, "train", n)[3] for n in (1, 2, 3))
        < 400
    )
    assert 2000 * 3 < down["shoestring/bytes-down"] < 2800 * 3
    assert 0 < up["shoestring/error-up"] < 1
    assert 0 < down["shoestring/error-down"] < 1


def test_budgets_may_differ_by_node():
    plain, _ = final_model(flower.FedAvg(), Network(client_app([])), 8)
    network = Network()
    budgets = {1: 1500, 2: 4000, 3: None}
    strategy = Compressed(flower.FedAvg(), uplink_bytes=budgets.get, downlink_bytes=budgets.get)
    model, _ = final_model(strategy, network, 8)
    for messages, kind in [(network.sent, "evaluate"), (network.replies, "train")]:
        small, middling, whole = (max(network.sizes(messages, kind, node)) for node in budgets)
        assert small <= 1500 < middling <= 4000 < whole
    assert gap(model, plain) < 0.15


def test_each_node_may_have_a_model_of_its_own():
    class Personal(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            messages = super().configure_train(server_round, arrays, config, grid)
            for message in messages:
                model = trained(from_record(arrays), message.metadata.dst_node_id)
                message.content = type(message.content)(
                    {"arrays": to_record(model), "config": config}
                )
            return messages

    plain, _ = final_model(Personal(), Network(client_app([])), 3)
    network = Network()
    packed, _ = final_model(Compressed(Personal(), uplink_ratio=8, downlink_ratio=8), network, 3)
    assert gap(packed, plain) < 0.05
    for kind in ("train", "evaluate"):  # One is the node's own model, and one the common one.
        assert max(network.sizes(network.sent, kind, 1)[1:]) < 50_000 / 8


def test_a_strategy_may_have_a_loop_of_its_own():
    class Looping(flower.FedAvg):
        _strategy = "its own"

        def start(self, grid, arrays, rounds, label):
            assert self._strategy == "its own"
            for server_round in range(1, rounds + 1):
                network.contexts[1] = blank_context(1)
                arrays = self._train(grid, arrays, server_round)
            return arrays

        def _train(self, grid, arrays, server_round):
            messages = self.configure_train(server_round, arrays, ConfigRecord(), grid)
            return self.aggregate_train(server_round, grid.send_and_receive(messages))[0]

    class Timed(Network):
        def send_and_receive(self, messages, *, timeout=1):
            assert timeout > 0
            return super().send_and_receive(messages)

    plain, _ = final_model(flower.FedAvg(), Network(client_app([])), 2)
    network = Timed()
    arrays = Compressed(Looping()).start(network, to_record(initial_model()), 2, "a label")
    assert gap(from_record(arrays), plain) < 1e-5


def test_an_apps_own_clipping_norm_is_no_bound_on_updates():
    plain, _ = final_model(flower.FedAvg(), Network(client_app([])), 1)
    config = ConfigRecord({"clipping_norm": 1.0})
    packed, _ = final_model(Compressed(flower.FedAvg()), Network(), 1, train_config=config)
    assert gap(packed, plain) < 1e-5


def test_a_strategy_that_drops_a_reply_gets_the_mean_of_the_rest():
    class Picky(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            kept = [reply for reply in replies if reply.metadata.src_node_id != 2]
            return super().aggregate_train(server_round, kept)

    plain, _ = final_model(Picky(), Network(client_app([])), 2)
    strategy = Picky()
    assert gap(final_model(Compressed(strategy), Network(), 2)[0], plain) < 1e-5
    assert type(strategy) is Picky


@pytest.mark.parametrize("mod", [fixedclipping_mod, adaptiveclipping_mod])
def test_a_clipped_update_stays_within_its_bound(mod):
    inner = flower.FedAvg(min_train_nodes=1, min_evaluate_nodes=1, min_available_nodes=1)
    if mod is fixedclipping_mod:
        private = flower.DifferentialPrivacyClientSideFixedClipping(inner, 0, 1.0, 1)
    else:
        private = flower.DifferentialPrivacyClientSideAdaptiveClipping(inner, 0, 1, 1.0)
    models, bounds = [], []

    def record(_round, arrays):
        models.append(np.concatenate([a.ravel() for a in arrays.to_numpy_ndarrays()]))
        bounds.append(private.clipping_norm)

    network = Network(client_app([compression_mod(), mod]), 1)
    strategy = Compressed(private, uplink_ratio=100, downlink_ratio=50)
    final_model(strategy, network, 8, floats(), evaluate_fn=record)
    steps = np.linalg.norm(np.diff(models, axis=0), axis=1) / bounds[:-1]
    assert 0.9 < steps.max() < 1.001


@pytest.mark.parametrize("make", [flower.FedAvg, flower.FedAdam, flower.FedMedian])
def test_bfloat16_models_train(make):
    seen = []
    plain, _ = final_model(make(), Network(client_app([])), 4)
    strategy = Compressed(make(), uplink_ratio=4, downlink_ratio=4)
    start = initial_model(ml_dtypes.bfloat16)
    model, _ = final_model(strategy, Network(client_app(seen=seen)), 4, start)
    assert {model["fc.weight"].dtype.name for _, model in seen} == {"bfloat16"}
    assert gap(model, plain) < 0.3


def test_records_hold_any_state_dict():
    state = (
        torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).bfloat16().state_dict()
    )
    back = from_record(to_record(state), framework="torch")
    assert list(back) == list(state)
    assert all(back[k].dtype == v.dtype and torch.equal(back[k], v) for k, v in state.items())
    assert to_record({"0": np.arange(3.0)}) == ArrayRecord([np.arange(3.0)])


def test_the_wrapper_passes_for_its_strategy():
    inner = flower.FedAdam()
    strategy = Compressed(inner, uplink_ratio=10)
    strategy.eta = 0.5
    assert (inner.eta, strategy.tau) == (0.5, inner.tau)
    assert isinstance(strategy, flower.FedAdam)
    assert isinstance(strategy, Compressed)
    assert not hasattr(strategy, "aggregate_fit")
    assert copy.copy(strategy).eta == 0.5


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"uplink_ratio": 10, "uplink_bytes": 10}, "not both"),
        ({"downlink_ratio": -1}, "downlink_ratio"),
        ({"uplink_bytes": "many"}, "uplink_bytes"),
        ({"effort": "some"}, "effort"),
        ({"strategy": flower.FedAvg}, "an instance of a Flower strategy"),
        ({"strategy": Compressed(flower.FedAvg())}, "already"),
    ],
)
def test_bad_settings_are_refused_at_once(arguments, cause):
    with pytest.raises(shoestring.Error, match=cause):
        Compressed(**{"strategy": flower.FedAvg(), **arguments})
