"""A strategy of the user's own gets replies that are decoded as it reads them."""

import copy
import dataclasses
import pickle
import tracemalloc

import numpy as np
import pytest
from flwr.app import Array, ConfigRecord
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as current

from federation import Network, client_app, final_model, initial_model
from legacy_federation import network_of, serve, start
from shoestring.flower import Compressed, compression_mod, to_record
from shoestring.flower._server.packed_reply import PackedReply


def looking(look):
    """Gives a strategy that calls `look` with each reply's record before it averages them."""

    class Looking(current.FedAvg):
        def aggregate_train(self, server_round, replies):
            assert type(self) is Looking
            for reply in replies:
                look(reply.content["arrays"])
            return super().aggregate_train(server_round, replies)

    return Looking()


def looking_legacy(look):
    """Gives a strategy that calls `look` with each result's tensors before it averages them."""

    class Looking(legacy.FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            assert type(self) is Looking
            for _, result in results:
                look(result.parameters.tensors)
            return super().aggregate_fit(server_round, results, failures)

    return Looking(initial_parameters=start())


@pytest.fixture
def decoded(monkeypatch):
    """Lists a reply each time that it is decoded."""
    replies, decode = [], PackedReply.decode

    def counting(reply, **options):
        replies.append(reply)
        return decode(reply, **options)

    monkeypatch.setattr(PackedReply, "decode", counting)
    return replies


@pytest.mark.parametrize("uplink_ratio", [None, 20])
def test_a_subclass_that_calls_super_holds_one_decoded_reply_at_a_time(uplink_ratio):
    model = {"weight": np.zeros((500, 500), np.float32)}
    network = Network(client_app(train=lambda m, node: {"weight": m["weight"] + node}), nodes=20)
    strategy = Compressed(looking(len), uplink_ratio=uplink_ratio)
    messages = strategy.configure_train(1, to_record(model), ConfigRecord(), network)
    replies = network.send_and_receive(messages)
    tracemalloc.start()
    try:
        strategy.aggregate_train(1, replies)
        assert tracemalloc.get_traced_memory()[1] < 6 * model["weight"].nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("reads", "times"), [(0, 1), (1, 2), (5, 2)])
def test_a_reply_is_decoded_at_most_twice(reads, times, decoded):
    def read_arrays(record):
        for array in record.values():
            for _ in range(reads):
                assert array.numpy().shape == array.shape

    final_model(Compressed(looking(read_arrays), uplink_ratio=10), Network(), 1)
    assert len(decoded) == 3 * times

    decoded.clear()
    strategy = looking_legacy(lambda tensors: [list(tensors) for _ in range(reads)])
    serve(Compressed(strategy, uplink_ratio=10), network_of(compression_mod()), 1)
    assert len(decoded) == 3 * times


def test_a_change_to_a_reply_counts():
    sevens = Array(np.full(120, 7, np.float32)).data

    def change_array(record):
        record.to_numpy_ndarrays()
        record["fc.bias"].data = sevens

    def change_list(tensors):
        list(tensors)
        tensors[1] = sevens

    model, _ = final_model(Compressed(looking(change_array), uplink_ratio=10), Network(), 1)
    assert model["fc.bias"] == pytest.approx(7)
    strategy = Compressed(looking_legacy(change_list), uplink_ratio=10)
    assert serve(strategy, network_of(compression_mod()), 1)[0]["fc.bias"] == pytest.approx(7)


def test_a_change_in_the_check_of_replies_counts():
    class Checking(current.FedAvg):
        def _check_and_log_replies(self, replies, is_train):
            for reply in replies if is_train else ():
                record = reply.content["arrays"]
                record["fc.bias"] = record["bn.running_var"]
            return super()._check_and_log_replies(replies, is_train)

    model, _ = final_model(Compressed(Checking(), uplink_ratio=10), Network(), 1)
    assert np.array_equal(model["fc.bias"], model["bn.running_var"])


def test_a_mixin_between_an_optimizer_and_fedavg_sees_every_reply():
    seen = []

    class Counting(current.FedAvg):
        def aggregate_train(self, server_round, replies):
            seen.extend(reply.content["arrays"].count_bytes() for reply in replies)
            return super().aggregate_train(server_round, replies)

    class Both(current.FedAdam, Counting):
        pass

    final_model(Compressed(Both(), uplink_ratio=10), Network(), 1)
    assert seen == [to_record(initial_model()).count_bytes()] * 3


@pytest.mark.parametrize(
    "touch",
    [copy.copy, copy.deepcopy, dataclasses.replace, lambda a: pickle.loads(pickle.dumps(a))],
)
def test_a_copy_of_an_array_is_ordinary(touch):
    def look(record):
        copied = touch(record["fc.bias"])
        assert type(copied) is Array
        assert copied == record["fc.bias"]
        assert record["fc.weight"].object_id == copy.copy(record["fc.weight"]).object_id

    final_model(Compressed(looking(look), uplink_ratio=10), Network(), 1)


def test_a_results_tensors_pass_for_a_list():
    def look(tensors):
        assert isinstance(tensors, list)
        assert len(tensors) == 4
        for made in (copy.copy(tensors), copy.deepcopy(tensors), tensors[:], tensors.copy()):
            assert type(made) is list
            assert made == tensors

    serve(Compressed(looking_legacy(look), uplink_ratio=10), network_of(compression_mod()), 1)


def test_an_optimizers_metrics_function_is_called_once_with_every_result():
    calls = []

    def count(metrics):
        calls.append(sorted(examples for examples, _ in metrics))
        return {"results": len(metrics)}

    inner = legacy.FedAdam(initial_parameters=start(), fit_metrics_aggregation_fn=count)
    _, history = serve(Compressed(inner, uplink_ratio=10), network_of(compression_mod()), 1)
    assert calls == [[10, 20, 30]]
    assert history.metrics_distributed_fit["results"] == [(1, 3)]
