"""Under a budget, a strategy of the message API gives nearly what it gives without packets."""

import copy
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from flwr.clientapp.mod import fixedclipping_mod
from flwr.serverapp import strategy as flower

import shoestring
from federation import Network, blank_context, client_app, final_model, gap, initial_model, trained
from shoestring.flower import Compressed, compression_mod, from_record, to_record
from shoestring.flower._server.packed_reply import PackedReply

MEANS = {
    "FedAvg": flower.FedAvg,
    "FedProx": lambda: flower.FedProx(proximal_mu=0.1),
    "FedAvgM": lambda: flower.FedAvgM(server_momentum=0.3),
    "FedAdam": lambda: flower.FedAdam(tau=0.1),
    "FedYogi": lambda: flower.FedYogi(eta=0.3, tau=0.1),
    "FedAdagrad": lambda: flower.FedAdagrad(eta=0.5, tau=0.1),
    "a subclass": lambda: type("Own", (flower.FedAdam,), {})(tau=0.1),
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
def test_a_strategy_ends_near_where_it_would_without_packets(name, monkeypatch):
    make = {**MEANS, **OTHERS}[name]
    mods = [fixedclipping_mod] if name == "client clipping" else []
    plain, _ = final_model(make(), Network(client_app(mods), 7), 4, floats())

    if name in MEANS:
        monkeypatch.delattr(PackedReply, "_unpack_lossy")  # No reply is decoded on its own.
    strategy = Compressed(make(), uplink_ratio=10, downlink_ratio=10)
    network = Network(client_app([compression_mod(), *mods]), 7)
    packed, _ = final_model(strategy, network, 4, floats())
    assert list(packed) == list(plain)
    assert gap(packed, plain) < 0.1


def test_traffic_is_within_the_budgets_and_reported():
    network, size = Network(), sum(values.nbytes for values in initial_model().values())
    strategy = Compressed(flower.FedAvg(), uplink_ratio=30, downlink_bytes=2500)
    model, result = final_model(strategy, network, 4)

    first, *later = network.sizes(network.sent, "train", 1)
    assert size / 12 < first < size / 5
    assert later == [0, 0, 0]  # Evaluation has brought the model.
    assert all(0 < sent <= 2500 for sent in network.sizes(network.sent, "evaluate", 1))
    assert all(0 < sent <= size / 30 for sent in network.sizes(network.replies, "train", 1))
    assert all(len(message.content["arrays"]) == 1 for message in network.sent)
    assert model["bn.num_batches_tracked"] == pytest.approx(20)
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


def test_a_strategy_that_drops_a_reply_gets_the_mean_of_the_rest():
    class Picky(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            kept = [reply for reply in replies if reply.metadata.src_node_id != 2]
            return super().aggregate_train(server_round, kept)

    plain, _ = final_model(Picky(), Network(client_app([])), 2)
    strategy = Picky()
    assert gap(final_model(Compressed(strategy, uplink_ratio=4), Network(), 2)[0], plain) < 0.01
    assert type(strategy) is Picky


@pytest.mark.parametrize(
    "touch", [copy.copy, copy.deepcopy, lambda r: pickle.loads(pickle.dumps(r)), lambda r: r.copy()]
)
def test_a_reply_is_plain_to_a_strategy_that_copies_it(touch):
    class Keeping(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            self.kept = [(touch(r.content["arrays"]), r.content["arrays"]) for r in replies]
            self.whole = copy.deepcopy(replies)
            return super().aggregate_train(server_round, replies)

    strategy = Compressed(Keeping(), uplink_ratio=10)
    final_model(strategy, Network(), 1)
    for copied, own in strategy.kept:
        assert type(copied) is type(own) is ArrayRecord
        assert copied == own
        assert {type(array) for array in (*copied.values(), *own.values())} == {Array}
        assert list(from_record(copied)) == list(initial_model())


def test_a_strategy_may_read_one_reply_on_several_threads(monkeypatch):
    decode, decoded = PackedReply.decode, []

    def slow_decode(reply, **options):
        decoded.append(reply)
        time.sleep(0.02)  # so that the other threads get there meanwhile
        return decode(reply, **options)

    class Reading(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            arrays = [replies[0].content["arrays"]["fc.weight"]] * 6
            with ThreadPoolExecutor(6) as pool:
                self.read = set(pool.map(lambda array: array.data, arrays))
            self.decodings = len(decoded)
            return super().aggregate_train(server_round, replies)

    monkeypatch.setattr(PackedReply, "decode", slow_decode)
    strategy = Compressed(Reading(), uplink_ratio=10)
    final_model(strategy, Network(), 1)
    assert len(strategy.read) == 1
    assert strategy.decodings <= 2


def test_a_metrics_function_may_read_the_replies():
    def biases(contents, _key):
        return MetricRecord({"bias": [float(c["arrays"]["fc.bias"].numpy()[0]) for c in contents]})

    def run(wrap, mods):
        strategy = wrap(flower.FedAvg(train_metrics_aggr_fn=biases))
        _, result = final_model(strategy, Network(client_app(mods)), 1)
        return sorted(result.train_metrics_clientapp[1]["bias"])

    packed = run(lambda inner: Compressed(inner, uplink_ratio=4), None)
    assert packed == pytest.approx(run(lambda inner: inner, []), abs=0.02)


@pytest.mark.parametrize("make", [MEANS["FedAvgM"], OTHERS["server clipping"]])
def test_under_a_budget_a_reply_comes_in_the_models_order(make):
    plain, _ = final_model(make(), Network(client_app([])), 2, floats())
    network = Network(client_app(train=lambda m, node: dict(reversed(trained(m, node).items()))))
    packed, _ = final_model(Compressed(make(), uplink_ratio=10), network, 2, floats())
    assert list(packed) == list(plain)
    assert gap(packed, plain) < 0.1


def test_under_a_budget_nodes_and_the_strategy_get_the_dtypes_that_flower_gives():
    def dtypes(wrap, mods):
        seen = []
        model, _ = final_model(wrap(flower.FedAdam()), Network(client_app(mods, seen=seen)), 3)
        return [[values.dtype for values in each.values()] for _, each in [*seen, (0, model)]]

    packed = dtypes(lambda inner: Compressed(inner, uplink_ratio=10, downlink_ratio=10), None)
    assert packed == dtypes(lambda inner: inner, [])


@pytest.mark.parametrize("uplink", [None, 10])
def test_replies_that_are_updates_need_no_role(uplink):
    class Adding(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            self.model = from_record(arrays)
            return super().configure_train(server_round, arrays, config, grid)

        def aggregate_train(self, server_round, replies):
            mean = from_record(super().aggregate_train(server_round, replies)[0])
            return to_record({name: self.model[name] + mean[name] for name in mean}), None

    def step(model, node):
        return {name: (goal - model[name]) / 5 for name, goal in trained(model, node).items()}

    plain, _ = final_model(Adding(), Network(client_app([], step)), 6, floats())
    strategy = Compressed(Adding(), uplink_ratio=uplink, downlink_ratio=10)
    packed, _ = final_model(strategy, Network(client_app(train=step)), 6, floats())
    assert gap(packed, plain) < 0.05


def test_a_model_to_train_and_another_to_evaluate_are_not_blurred():
    other = {name: -values for name, values in floats().items()}

    class TwoModels(flower.FedAvg):
        def configure_evaluate(self, server_round, arrays, config, grid):
            return super().configure_evaluate(server_round, to_record(other), config, grid)

    seen = []
    strategy = Compressed(TwoModels(), downlink_ratio=30)
    final_model(strategy, Network(client_app(seen=seen)), 4, floats())
    assert np.abs(seen[-1][1]["fc.weight"] - other["fc.weight"]).max() < 0.1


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
