"""Observers, variances, masks and probabilities under a budget."""

import warnings

import numpy as np
import pytest
import torch
from flwr.serverapp.strategy import FedAvg, FedAvgM
from torch import nn
from torch.ao import quantization

from federation import Network, client_app, final_model
from shoestring.flower import Compressed, from_record


def quantization_aware(backend):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(200, 64), nn.ReLU(), nn.Linear(64, 4))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.qconfig = quantization.get_default_qat_qconfig(backend)
        model = quantization.prepare_qat(model)
        model[1].unused = quantization.MinMaxObserver()  # It stays infinite.
    return model


def as_list(model):
    return {str(place): values for place, values in enumerate(model.values())}


@pytest.mark.parametrize("backend", ["qnnpack", "fbgemm"])  # per tensor, and per channel
@pytest.mark.parametrize("form", [dict, as_list])
@pytest.mark.parametrize(
    "budgets",
    [
        {},
        {"uplink_ratio": 15, "downlink_ratio": 15},
        {"uplink_bytes": 4000, "downlink_bytes": 4000},
    ],
)
def test_a_quantization_aware_model_trains(backend, form, budgets):
    inputs = torch.randn(64, 200, generator=torch.Generator().manual_seed(1))

    def loaded(arrays):
        model = quantization_aware(backend)
        tensors = map(torch.from_numpy, arrays.values())
        model.load_state_dict(dict(zip(model.state_dict(), tensors, strict=True)))
        return model

    def loss_of(model):
        return (model(inputs) - inputs[:, :4]).square().mean()

    def train(arrays, node):
        model = loaded(arrays)
        for _ in range(node + 1):
            model.zero_grad()
            loss_of(model).backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
        return form(model.state_dict())

    def run(strategy, mods):
        network = Network(client_app(mods, train), 2)
        model, _ = final_model(strategy, network, 4, start)
        assert not any(reply.has_error() for reply in network.replies)
        return loss_of(loaded(model)).item(), network

    start = form(quantization_aware(backend).state_dict())
    plain, _ = run(FedAvg(fraction_evaluate=0.0), [])
    packed, network = run(Compressed(FedAvg(fraction_evaluate=0.0), **budgets), None)
    assert plain < 0.6 * loss_of(quantization_aware(backend)).item()
    assert packed == pytest.approx(plain, rel=0.1 if budgets else 0)
    if budgets:
        assert max(network.sizes(network.replies, "train", 1)) < 6000
        assert max(network.sizes(network.sent, "train", 1)[1:]) < 6000


@pytest.mark.parametrize("form", [dict, as_list])
def test_server_momentum_takes_no_variance_below_zero(form):
    def norm(weight, mean, variance, count):
        vectors = {
            "running_mean": np.full(64, mean, "f4"),
            "running_var": np.full(64, variance, "f4"),
        }
        return form({"weight": weight, **vectors, "num_batches_tracked": np.array(count)})

    def train(model, _):
        return norm(next(iter(model.values())) + np.float32(0.1), -1, 0.01, 5)

    models = []
    strategy = Compressed(FedAvgM(fraction_evaluate=0.0, server_momentum=0.9), uplink_ratio=20)
    final_model(
        strategy,
        Network(client_app(train=train)),
        4,
        norm(np.zeros((100, 100), "f4"), 0, 1, 0),
        evaluate_fn=lambda _, arrays: models.append(arrays.to_numpy_ndarrays()),
    )
    assert min(variance.min() for _, _, variance, _ in models) > 0
    assert models[2][1].max() < -1  # The mean overshoots as it does in Flower.


def test_a_norms_weight_before_a_counter_in_a_list_is_trained():
    def train(model, _):
        weight, scale, bias, count = model.values()
        step = np.float32(1e-3)
        return as_list({1: weight + step, 2: scale + step, 3: bias - step, 4: count + 1})

    start = {1: np.zeros((100, 100), "f4"), 2: np.ones(256, "f4"), 3: np.zeros(256, "f4")}
    strategy = Compressed(FedAvg(fraction_evaluate=0.0), uplink_ratio=100, downlink_ratio=100)
    network = Network(client_app(train=train), 2)
    model, _ = final_model(strategy, network, 10, as_list(start | {4: np.array(0)}))
    assert model["1"] == pytest.approx(1.01, abs=2e-3)
    assert model["2"] == pytest.approx(-0.01, abs=2e-3)


@pytest.mark.parametrize(
    ("dtype", "uplink"), [("i8", None), ("i8", 30), (bool, 30), ("u1", None), ("f4", None)]
)
def test_masks_arrive_as_they_are_and_probabilities_stay_within_one(dtype, uplink):
    random, seen, drawn, arrived = np.random.default_rng(0), [], [], []

    class Reading(FedAvg):
        def aggregate_train(self, server_round, replies):
            arrived.extend(from_record(reply.content["arrays"])["p"] for reply in replies)
            return super().aggregate_train(server_round, replies)

    def train(model, _):
        drawn.append((random.random((60, 60)) < model["p"]).astype(dtype))
        return {"p": drawn[-1]}

    strategy = Compressed(Reading(fraction_evaluate=0.0), uplink_ratio=uplink, downlink_ratio=40)
    network = Network(client_app(train=train, seen=seen))
    final_model(strategy, network, 4, {"p": np.full((60, 60), 0.8, "f4")})
    assert [(m.dtype, m.tobytes()) for m in arrived] == [(m.dtype, m.tobytes()) for m in drawn]
    assert all(0 <= model["p"].min() <= model["p"].max() <= 1 for _, model in seen)
