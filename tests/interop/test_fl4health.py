"""FL4Health's own servers, strategies and clients, over gRPC on loopback."""

import os

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import flwr
import numpy as np
import pytest
import torch
from fl4health.client_managers.poisson_sampling_manager import PoissonSamplingClientManager
from fl4health.clients.basic_client import BasicClient
from fl4health.clients.clipping_client import NumpyClippingClient
from fl4health.clients.fed_prox_client import FedProxClient
from fl4health.clients.partial_weight_exchange_client import PartialWeightExchangeClient
from fl4health.clients.scaffold_client import ScaffoldClient
from fl4health.parameter_exchange import parameter_selection_criteria as criteria
from fl4health.parameter_exchange.layer_exchanger import DynamicLayerExchanger
from fl4health.parameter_exchange.sparse_coo_parameter_exchanger import SparseCooParameterExchanger
from fl4health.servers.adaptive_constraint_servers.fedprox_server import FedProxServer
from fl4health.servers.base_server import FlServer
from fl4health.servers.client_level_dp_fed_avg_server import ClientLevelDPFedAvgServer
from fl4health.servers.scaffold_server import ScaffoldServer
from fl4health.strategies.basic_fedavg import BasicFedAvg
from fl4health.strategies.client_dp_fedavgm import ClientLevelDPFedAvgM
from fl4health.strategies.fedavg_dynamic_layer import FedAvgDynamicLayer
from fl4health.strategies.fedavg_sparse_coo_tensor import FedAvgSparseCooTensor
from fl4health.strategies.fedavg_with_adaptive_constraint import FedAvgWithAdaptiveConstraint
from fl4health.strategies.flash import Flash
from fl4health.strategies.scaffold import Scaffold
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig, SimpleClientManager
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shoestring.flower import Compressed, CompressedClient
from shoestring.flower._server.packed_reply import PackedReply

ROUNDS, RATIO = 6, 20
MODEL_BYTES = 4 * (100 * 128 + 128 + 128 * 4 + 4)


def make_model():
    model = nn.Sequential(nn.Linear(100, 128), nn.ReLU(), nn.Linear(128, 4))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.1, generator=generator)
    return model


def initial():
    return ndarrays_to_parameters([p.detach().numpy() for p in make_model().parameters()])


def config_for(server_round):
    return {"current_server_round": server_round, "local_epochs": 1, "adaptive_clipping": True}


def client_of(kind, seed, exchanger):
    class Client(kind):
        def get_model(self, config):
            return make_model()

        def get_data_loaders(self, config):
            inputs = torch.randn(640, 100, generator=torch.Generator().manual_seed(seed))
            loader = DataLoader(TensorDataset(inputs, inputs[:, :4].argmax(dim=1)), 32)
            return loader, loader

        def get_optimizer(self, config):
            return torch.optim.SGD(self.model.parameters(), lr=0.05)

        def get_criterion(self, config):
            return nn.CrossEntropyLoss()

        def get_parameter_exchanger(self, config):
            return exchanger() if exchanger else super().get_parameter_exchanger(config)

    more = {"store_initial_model": True} if exchanger else {}
    return Client(Path(), [], torch.device("cpu"), **more)


def train(strategy, server, client, exchanger=None, manager=SimpleClientManager, *, ratio):
    """Gives the history, with packets unless the ratio is 0."""
    strategy = strategy(on_fit_config_fn=config_for, on_evaluate_config_fn=config_for)
    clients = [client_of(client, seed, exchanger).to_client() for seed in (1, 2)]
    if ratio != 0:
        strategy = Compressed(strategy, uplink_ratio=ratio, downlink_ratio=ratio)
        clients = map(CompressedClient, clients)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"127.0.0.1:{port}"

    def join(client):
        while True:  # A client that finds no server gives up.
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.05)
        flwr.client.start_client(server_address=address, client=client)

    server = server(client_manager=manager(), fl_config={}, strategy=strategy)
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(join, client) for client in clients]
        config = ServerConfig(ROUNDS, round_timeout=60)
        try:
            history = flwr.server.start_server(server_address=address, server=server, config=config)
        finally:
            server.disconnect_all_clients(timeout=5)
        for run in runs:
            run.result()
    return history


def layers():
    selection = criteria.LayerSelectionFunctionConstructor(1, 0.75, normalize=False)
    return DynamicLayerExchanger(selection.select_by_percentage())


def starting(strategy, **settings):
    return lambda **more: strategy(initial_parameters=initial(), **settings, **more)


def scaffold(warm_start):
    server = partial(ScaffoldServer, warm_start=warm_start)
    strategy = starting(Scaffold, model=make_model())
    return strategy, server, ScaffoldClient, None, PoissonSamplingClientManager


METHODS = {
    "FedAvg": (starting(BasicFedAvg), FlServer, BasicClient),
    "SCAFFOLD": scaffold(warm_start=False),
    "SCAFFOLD, warm": scaffold(warm_start=True),
    "FedProx": (
        starting(FedAvgWithAdaptiveConstraint, adapt_loss_weight=True, loss_weight_patience=2),
        FedProxServer,
        FedProxClient,
    ),
    "clipping": (
        starting(
            ClientLevelDPFedAvgM,
            adaptive_clipping=True,
            initial_clipping_bound=0.3,
            weight_noise_multiplier=1e-6,
            clipping_noise_multiplier=1e-3,
            beta=0.0,
        ),
        partial(ClientLevelDPFedAvgServer, server_noise_multiplier=1.0, num_server_rounds=ROUNDS),
        NumpyClippingClient,
        None,
        PoissonSamplingClientManager,
    ),
    "layers": (starting(FedAvgDynamicLayer), FlServer, PartialWeightExchangeClient, layers),
    "sparse": (
        starting(FedAvgSparseCooTensor),
        FlServer,
        PartialWeightExchangeClient,
        partial(SparseCooParameterExchanger, 0.5, criteria.largest_final_magnitude_scores),
    ),
}


@pytest.mark.parametrize("name", METHODS)
def test_a_method_learns_as_it_does_without_packets(name, monkeypatch):
    def losses(history):
        return np.array([loss for _, loss in history.losses_distributed])

    plain = losses(train(*METHODS[name], ratio=0))
    if name == "FedAvg":
        monkeypatch.delattr(PackedReply, "_unpack_lossy")  # No reply is decoded on its own.
    assert len(plain) == ROUNDS
    assert np.ptp(plain) > 0.04
    assert losses(train(*METHODS[name], ratio=None)) == pytest.approx(plain, rel=1e-3)

    history = train(*METHODS[name], ratio=RATIO)
    assert losses(history)[-1] == pytest.approx(plain[-1], rel=0.05)
    _, sent = history.metrics_distributed_fit["shoestring/bytes-up"][-1]
    _, received = history.metrics_distributed["shoestring/bytes-down"][-1]
    # Sparse tensors travel exactly. SCAFFOLD has a variate beside each weight.
    models = {"sparse": 0.6, "SCAFFOLD": 2 / RATIO}.get(name.split(",")[0], 1 / RATIO)
    assert sent / 2 < models * MODEL_BYTES + 200
    assert received / 2 < (1 if name == "sparse" else models) * MODEL_BYTES + 400


def test_flash_learns_though_a_budget_leaves_weights_unchanged():
    history = train(starting(Flash, eta=0.003, tau=1e-3), FlServer, BasicClient, ratio=100)
    losses = [loss for _, loss in history.losses_distributed]
    assert len(losses) == ROUNDS
    assert losses[-1] < losses[0]
