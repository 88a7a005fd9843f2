"""A `NumPyClient` and Flower's legacy `Server`, on the network of `federation`."""

from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import Server

from federation import Network, initial_model, manager_of, trained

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


def serve(strategy, network, rounds=4):
    server = Server(client_manager=manager_of(network), strategy=strategy)
    history, _ = server.fit(rounds, timeout=None)
    return dict(zip(NAMES, parameters_to_ndarrays(server.parameters), strict=True)), history
