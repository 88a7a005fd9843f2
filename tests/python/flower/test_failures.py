"""Nodes that lag, forget or misbehave, and halves that are missing."""

import json

import numpy as np
import pytest
from flwr.app import Array
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg

import shoestring
from federation import (
    Network,
    blank_context,
    client_app,
    final_model,
    gap,
    initial_model,
    optimum,
    trained,
)
from shoestring.flower import Compressed, compression_mod, to_record


def fedavg(**more):
    return FedAvg(min_train_nodes=1, min_evaluate_nodes=1, min_available_nodes=1, **more)


def compressed(**more):
    return Compressed(fedavg(**more), uplink_ratio=20, downlink_ratio=20)


def assert_alike(seen):
    assert len({shoestring.fingerprint(model) for _, model in seen}) == 1


def test_a_node_that_was_away_gets_the_patches_and_a_new_one_the_model():
    seen = []
    network = Network(client_app(seen=seen))

    def schedule(server_round, _arrays):
        network.offline = {0: {3}, 1: {2, 3}, 2: {2, 3}}.get(server_round, set())

    final_model(compressed(), network, 4, evaluate_fn=schedule)
    assert_alike([each for each in seen[-3:] if each[0] != 3])
    assert 2500 < network.sizes(network.sent, "train", 2)[1] < 5000
    assert 4000 < network.sizes(network.sent, "train", 3)[0] < 6000
    assert not any(reply.has_error() for reply in network.replies)


def test_a_node_that_was_away_while_a_tensor_changed_its_dtype_gets_the_patches():
    def train(model, node):
        counter = np.array(int(model["bn.num_batches_tracked"]) + node)
        return trained(model, node) | {"bn.num_batches_tracked": counter}

    network = Network(client_app(train=train))

    def schedule(server_round, _arrays):
        network.offline = {3} if server_round in (1, 2, 3) else set()

    model, _ = final_model(compressed(fraction_evaluate=0.0), network, 5, evaluate_fn=schedule)
    assert model["bn.num_batches_tracked"].dtype == np.float64
    assert network.sizes(network.sent, "train", 3)[1] < 4 * 2500
    assert not any(reply.has_error() for reply in network.replies)


@pytest.mark.parametrize("damage", ["restart", "corrupt"])
def test_a_node_without_its_state_catches_up_in_the_same_round(damage):
    seen = []
    network = Network(client_app(seen=seen))

    def crash(server_round, _arrays):
        if server_round == 2 and damage == "restart":
            network.contexts[2] = blank_context(2)
        elif server_round == 2:
            state = network.contexts[2].state["shoestring"]
            state.update({name: data[:-1] for name, data in state.items()})

    final_model(compressed(), network, 3, evaluate_fn=crash)
    assert len(seen) == 3 * 2 * 3
    assert_alike(seen[-3:])


def with_packets(reply, packet=b"", exact=b"", rest=b"", **fields):
    data = packet + exact + rest
    (array,) = reply.content["arrays"].values()
    reply.content["arrays"]["shoestring"] = Array("uint8", (len(data),), array.stype, data)
    return noting(sizes=[len(packet), len(exact), len(rest)], **fields)(reply)


def flipped(reply):
    array = reply.content["arrays"]["shoestring"]
    data = bytearray(array.data)
    data[len(data) // 2] ^= 1
    array.data = bytes(data)
    return reply


def infinite(reply):
    model = initial_model()
    model["fc.bias"][0] = np.inf
    return with_packets(reply, exact=shoestring.pack(model, initial_model()), lossy="0")


def lossy_and_infinite(reply):
    base = {name: values for name, values in initial_model().items() if values.ndim}
    model = base | {"fc.bias": np.full(120, np.inf, "f4")}
    return with_packets(reply, shoestring.pack(model, base), twins="7")


def foreign(reply):
    return with_packets(reply, shoestring.pack(optimum(1), optimum(2), ratio=20))


def baseless(reply):
    return with_packets(reply, shoestring.pack({"fc.bias": np.zeros(10**6, "f4")}))


def inflating(reply):
    rest = shoestring.pack({"x": np.broadcast_to(np.int64(0), 10**7)})
    return with_packets(reply, rest=rest, twins="0", lossy="0")


def garbled(reply):
    reply.content["shoestring"]["shoestring"] = "{"
    return reply


def noting(**fields):
    def meddle(reply):
        note = json.loads(reply.content["shoestring"]["shoestring"])
        reply.content["shoestring"]["shoestring"] = json.dumps(note | fields)
        return reply

    return meddle


def weighing(weight):
    def meddle(reply):
        reply.content["metrics"]["num-examples"] = weight
        return reply

    return meddle


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (flipped, "CorruptPacket"),
        (infinite, "NonFinite"),
        (lossy_and_infinite, "NonFinite"),
        (foreign, "WrongBase"),
        (garbled, "header beside the packets is damaged"),
        (baseless, "not a difference"),
        (inflating, "over the limit"),
        (noting(error=10**400), "header beside the packets is damaged"),
        (noting(picks=0), "header beside the packets is damaged"),
        (noting(picks=[0]), "header leaves out"),
        (noting(lossy="all"), "header beside the packets is damaged"),
        (noting(lossy="f"), "does not fit the server's model"),
        (noting(dtypes={"object": "1"}), "not one of numbers"),
        (noting(version=1), "same release"),
        (weighing(-1), "weight is -1"),
        (weighing(float("nan")), "weight is nan"),
    ],
)
def test_a_bad_reply_is_that_nodes_failure(spoil, cause, caplog):
    def run(meddle):
        network = Network(meddle=lambda r, _: meddle(r) if r.metadata.src_node_id == 2 else r)
        return final_model(Compressed(fedavg(), uplink_ratio=20), network, 1)[0]

    assert gap(run(spoil), run(lambda _: None)) < 1e-6
    assert any("node 2 has failed" in line and cause in line for line in caplog.messages)


def test_a_node_that_diverges_fails_and_recovers(caplog):
    calls = []

    def train(model, node):
        calls.append(node)
        return {
            **trained(model, node),
            **({"fc.bias": np.full(120, np.nan, "f4")} if len(calls) == 2 else {}),
        }

    model, result = final_model(compressed(), Network(client_app(train=train), 1), 8)
    assert "NonFinite" in caplog.text
    assert "loss" not in result.train_metrics_clientapp[2]
    assert gap(model, optimum(1)) < 0.05


@pytest.mark.parametrize("fate", [lambda _: None, flipped])
@pytest.mark.parametrize("misses", [1, 2, 5])
def test_an_update_that_did_not_count_is_sent_until_it_does(fate, misses):
    steps = iter([1] + [0] * (misses + 1))

    def train(model, node):
        return trained(model, node) if next(steps) else model

    network = Network(client_app(train=train), 1, lambda r, n: fate(r) if n <= misses else r)
    model, _ = final_model(compressed(fraction_evaluate=0.0), network, misses + 2)
    assert gap(model, trained(initial_model(), 1)) < 0.05


def test_unlike_updates_that_did_not_count_all_arrive():
    steps = [optimum(seed)["fc.weight"] - initial_model()["fc.weight"] for seed in (1, 2, 3)]
    goal = initial_model() | {"fc.weight": initial_model()["fc.weight"] + sum(steps)}

    def train(model, _):
        return model | {"fc.weight": model["fc.weight"] + (steps.pop() if steps else 0)}

    network = Network(client_app(train=train), 1, lambda reply, n: reply if n > 3 else None)
    model, _ = final_model(compressed(fraction_evaluate=0.0), network, 8)
    assert gap(model, goal) < 0.05


def test_with_no_budget_a_lost_reply_is_lost_as_in_flower():
    def run(strategy, mods):
        network = Network(client_app(mods), 1, lambda reply, n: reply if n != 2 else None)
        return shoestring.fingerprint(final_model(strategy, network, 3)[0])

    assert run(Compressed(fedavg()), None) == run(fedavg(), [])


def test_the_residual_is_sent_when_a_budget_is_lifted():
    caps, steps = iter([400, None]), iter([1, 0])
    network = Network(client_app(train=lambda m, n: trained(m, n) if next(steps) else m), 1)
    model, _ = final_model(Compressed(fedavg(), uplink_bytes=lambda _: next(caps)), network, 2)
    assert gap(model, trained(initial_model(), 1)) < 1e-5


def test_the_residual_outlasts_a_tensor_that_changes_its_shape():
    rounds = iter(range(9))

    def train(model, node):
        turn = next(rounds)
        head = np.full(8 if turn < 1 else 16, turn, "f4")
        own = {name: values for name, values in model.items() if name != "head"}
        return (own if turn else trained(own, node)) | {"head": head}

    caps = iter([500, 500, 20_000])
    strategy = Compressed(fedavg(), uplink_bytes=lambda _: next(caps))
    start = initial_model() | {"head": np.ones(8, "f4")}
    model, _ = final_model(strategy, Network(client_app(train=train), 1), 3, start)
    assert gap(model, trained(initial_model(), 1)) < 0.01


def test_a_round_that_the_strategy_refuses_is_sent_again():
    class Refusing(FedAvg):
        def aggregate_train(self, server_round, replies):
            return super().aggregate_train(server_round, replies if server_round > 1 else [])

    steps = iter([1, 1, 0, 0])
    network = Network(client_app(train=lambda m, _: trained(m, 1) if next(steps) else m), 2)
    model, _ = final_model(Compressed(Refusing(), uplink_ratio=10), network, 2)
    assert gap(model, trained(initial_model(), 1)) < 0.05


def test_a_missing_mod_is_named(caplog):
    with pytest.raises(shoestring.Error, match=r"compression_mod\(\)"):
        final_model(compressed(), Network(client_app([])), 1)

    network = Network()
    network.apps[2] = client_app([])
    assert final_model(compressed(), network, 2)[0]
    assert any("node 2 has failed" in m and "compression_mod()" in m for m in caplog.messages)


def test_a_missing_or_inner_wrapper_is_named():
    network = Network()
    assert not final_model(fedavg(), network, 1)[0]
    assert "shoestring.flower.Compressed" in network.replies[0].error.reason

    inside_out = DifferentialPrivacyServerSideFixedClipping(compressed(), 0, 1, 3)
    with pytest.raises(TypeError, match="must be the outermost strategy"):
        final_model(inside_out, Network(), 1)


def test_a_budget_that_is_too_small_says_what_would_do():
    network = Network()
    final_model(Compressed(fedavg(), uplink_bytes="10B"), network, 1)
    assert "BudgetTooSmall: the uplink" in network.replies[0].error.reason
    with pytest.raises(shoestring.BudgetTooSmall, match="the downlink"):
        final_model(Compressed(fedavg(), downlink_bytes=10), Network(), 1)


@pytest.mark.parametrize("misses", [3, 8])
def test_updates_that_did_not_count_do_not_pile_up(misses):
    network = Network(nodes=1, meddle=lambda reply, n: reply if n > misses else None)
    model, _ = final_model(compressed(fraction_evaluate=0.0), network, misses + 1)
    assert gap(model, trained(initial_model(), 1)) < 0.1


def test_a_ratio_spares_a_reply_of_integers():
    network = Network(client_app(train=lambda m, _: {"trees": m["trees"] + 1}), 1)
    start = {"trees": np.arange(100, dtype=np.uint8)}
    model, _ = final_model(
        Compressed(fedavg(fraction_evaluate=0.0), uplink_ratio=100), network, 1, start
    )
    assert (model["trees"] == start["trees"] + 1).all()


def test_a_reply_that_escapes_the_ratio_is_warned_of(caplog):
    network = Network(client_app(train=lambda m, _: {f"module.{k}": v for k, v in m.items()}), 1)
    final_model(compressed(fraction_evaluate=0.0), network, 1)
    assert "travels exactly, whatever the ratio" in caplog.text


def test_the_largest_record_of_a_reply_is_packed_under_any_key():
    def rename(message, context, call_next):
        reply = call_next(message, context)
        reply.content["model"] = reply.content.pop("arrays")
        reply.content["counts"] = to_record({"classes": np.arange(10)})
        return reply

    class First(FedAvg):
        def aggregate_train(self, server_round, replies):
            return replies[0].content["model"], None

    network = Network(client_app([compression_mod(), rename], lambda m, _: trained(m, 1)))
    model, _ = final_model(Compressed(First(fraction_evaluate=0.0), uplink_ratio=10), network, 1)
    assert gap(model, trained(initial_model(), 1)) < 0.05
    assert network.sizes(network.replies, "train", 1)[0] < 5200
