"""A node's files last as long as its run."""

import numpy as np
import pytest
from flwr.app import ConfigRecord
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import Server
from flwr.server import strategy as legacy
from flwr.serverapp.strategy import FedAvg

import shoestring
from federation import (
    Network,
    blank_context,
    client_app,
    final_model,
    initial_model,
    manager_of,
    trained,
)
from shoestring.flower import Compressed, compression_mod, to_record


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state"


def compressed(**more):
    inner = FedAvg(min_train_nodes=1, min_evaluate_nodes=1, min_available_nodes=1, **more)
    return Compressed(inner, uplink_ratio=20, downlink_ratio=20)


def network_of(folder, run=1, nodes=2, train=trained):
    network = Network(client_app([compression_mod(state_dir=folder)], train), nodes)
    network.contexts = {node: blank_context(node, run) for node in network.apps}
    return network


def runs_in(folder):
    return {path.name.partition("-")[0] for path in folder.iterdir()}


class Rounds:
    """A loop that never says that it is over, like a server that is killed."""

    def __init__(self, network):
        self.network, self._strategy = network, compressed()
        self._arrays, self._round = to_record(initial_model()), 0

    def go(self, rounds=1):
        for _ in range(rounds):
            self._round += 1
            strategy, network = self._strategy, self.network
            messages = strategy.configure_train(self._round, self._arrays, ConfigRecord(), network)
            replies = network.send_and_receive(messages)
            self._arrays, _ = strategy.aggregate_train(self._round, replies)


def test_state_on_disk_outlives_the_context(folder):
    def run(network, forgets):
        def crash(_round, _arrays):
            if forgets:
                assert not network.contexts[1].state.get("shoestring")
                network.contexts[1] = blank_context(1)

        return shoestring.fingerprint(final_model(compressed(), network, 4, evaluate_fn=crash)[0])

    assert run(network_of(folder, nodes=1), True) == run(network_of(None, nodes=1), False)


def test_large_state_goes_to_disk_by_itself_until_the_run_ends(tmp_path, monkeypatch):
    monkeypatch.setattr("shoestring.flower._client.storage._MAX_BYTES_IN_CONTEXT", 1000)
    network, counts = Network(nodes=1), []

    def count(*_):
        assert sum(map(len, network.contexts[1].state.get("shoestring", {}).values())) < 1000
        counts.append(len(list(tmp_path.rglob("replica"))))

    final_model(compressed(), network, 2, evaluate_fn=count)
    assert counts == [0, 1, 1]
    assert not any(reply.has_error() for reply in network.replies)
    assert not runs_in(tmp_path / "flwr" / "shoestring")


def test_a_node_without_files_is_sent_no_more_messages():
    network = Network()
    final_model(compressed(), network, 2)
    assert len(network.sent) == 2 * 2 * 3


def test_a_node_that_only_evaluates_removes_its_files(folder):
    final_model(compressed(fraction_train=0.0), network_of(folder), 2)
    assert not runs_in(folder)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_files_go_when_the_server_raises(folder, error):
    def fail(server_round, _arrays):
        if server_round == 2:
            assert runs_in(folder)
            raise error

    with pytest.raises(error):
        final_model(compressed(), network_of(folder), 3, evaluate_fn=fail)
    assert not runs_in(folder)


def test_files_go_when_training_has_always_failed(folder):
    network = network_of(folder, train=lambda *_: 1 / 0)
    final_model(compressed(fraction_evaluate=0.0), network, 2)
    assert not runs_in(folder)


def test_files_go_when_a_legacy_server_disconnects(folder):
    class Client(NumPyClient):
        def fit(self, parameters, config):
            return [parameters[0] + 1], 1, {}

        def evaluate(self, parameters, config):
            return 0.0, 1, {}

    def check(metrics):
        assert [own for _, own in metrics] == [{}] * 3
        return {}

    app = ClientApp(lambda context: Client().to_client(), [compression_mod(state_dir=folder)])
    start = ndarrays_to_parameters([np.zeros(1000, "f4")])
    inner = legacy.FedAvg(initial_parameters=start, evaluate_metrics_aggregation_fn=check)
    server = Server(client_manager=manager_of(Network(app)), strategy=Compressed(inner))
    server.fit(2, None)
    assert runs_in(folder)
    server.disconnect_all_clients(None)
    assert not runs_in(folder)


def test_the_next_run_removes_the_files_of_one_that_was_killed(folder):
    Rounds(network_of(folder, run=1, nodes=3)).go(2)
    Rounds(network_of(folder, run=2)).go(2)
    assert runs_in(folder) == {"2"}
    final_model(compressed(), network_of(folder, run=3), 1)
    assert not runs_in(folder)


def test_runs_that_take_turns_keep_their_files(folder):
    runs = [Rounds(network_of(folder, run)) for run in (1, 2)]
    for run in runs * 4:
        run.go()
    assert runs_in(folder) == {"1", "2"}
    assert not any(reply.has_error() for run in runs for reply in run.network.replies)


def test_a_run_keeps_its_files_while_it_trains(folder):
    def train(model, node):
        final_model(compressed(), network_of(folder, run=2), 2)
        return trained(model, node)

    slow = Rounds(network_of(folder, run=1, nodes=1, train=train))
    slow.go(2)
    assert not any(reply.has_error() for reply in slow.network.replies)


def test_other_files_in_the_folder_stay(folder):
    notes = folder / "2026-10" / "notes.txt"
    notes.parent.mkdir(parents=True)
    notes.write_text("mine")
    final_model(compressed(), network_of(folder), 2)
    assert list(folder.rglob("*")) == [notes.parent, notes]
