"""Under differential privacy, the bound holds for what leaves a node, and that is one round's."""

from pathlib import Path

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client import mod as legacy_mods
from flwr.clientapp import ClientApp
from flwr.clientapp import mod as mods
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import Server
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as current

import shoestring
from federation import Network, client_app, final_model, gap, initial_model, manager_of, trained
from shoestring.flower import Compressed, compression_mod, from_record, to_record

BOUND, ROUNDS, SHAPE = 1.0, 4, (60, 50)
ALONE = {"min_train_nodes": 1, "min_evaluate_nodes": 1, "min_available_nodes": 1}


def data_of(turn):
    """Each round's update is far over the bound, and has rows of its own."""
    update = np.zeros(SHAPE, "f4")
    update[turn - 1 :: ROUNDS] = np.random.default_rng(turn).standard_normal(update[::ROUNDS].shape)
    return update


def privacy(kind, strategies, own_mods, inner):
    """Gives the strategy and the mod. There is no noise, so that the updates show."""
    if kind == "local":
        return inner, [own_mods.LocalDpMod(BOUND, 0.0, 1.0, 0.1)]
    side = "Server" if kind.startswith("server") else "Client"
    if kind.endswith("adaptive"):
        wrapper = getattr(strategies, f"DifferentialPrivacy{side}SideAdaptiveClipping")
        strategy, mod = wrapper(inner, 0, 1, BOUND, 1.0, 1e-9), own_mods.adaptiveclipping_mod
    else:
        wrapper = getattr(strategies, f"DifferentialPrivacy{side}SideFixedClipping")
        strategy, mod = wrapper(inner, 0, BOUND, 1), own_mods.fixedclipping_mod
    return strategy, [mod] if side == "Client" else []


def run_messages(kind, budgets, *, is_mod_first=True, lost=()):
    """Gives the model after each round, and the network."""
    strategy, private = privacy(kind, current, mods, current.FedAvg(**ALONE))
    app, models = ClientApp(mods=[compression_mod()] if is_mod_first else []), []

    @app.train(mods=private if is_mod_first else [*private, compression_mod()])
    def _(message, context):
        assert is_mod_first
        (weight,) = from_record(message.content["arrays"]).values()
        arrays = to_record({"w": weight + data_of(message.content["config"]["server-round"])})
        metrics = MetricRecord({"num-examples": 1})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def _(message, context):
        return Message(RecordDict({"m": MetricRecord({"num-examples": 1})}), reply_to=message)

    network = Network(app, 1, lambda reply, turn: None if turn in lost else reply)
    final_model(
        Compressed(strategy, **budgets),
        network,
        ROUNDS,
        {"w": np.zeros(SHAPE, "f4")},
        evaluate_fn=lambda _, arrays: models.append(arrays["w"].numpy()),
    )
    return models, network


def run_legacy(kind, budgets, *, is_mod_first=True):
    class Client(NumPyClient):
        def fit(self, parameters, config):
            assert is_mod_first
            return [parameters[0] + data_of(config["round"])], 1, {}

        def evaluate(self, parameters, config):
            return 0.0, 1, {}

    models = []
    inner = legacy.FedAvg(
        min_fit_clients=1,
        min_evaluate_clients=1,
        min_available_clients=1,
        initial_parameters=ndarrays_to_parameters([np.zeros(SHAPE, "f4")]),
        on_fit_config_fn=lambda turn: {"round": turn},
        evaluate_fn=lambda _, arrays, __: models.append(arrays[0]),
    )
    strategy, private = privacy(kind, legacy, legacy_mods, inner)
    chain = [compression_mod(), *private] if is_mod_first else [*private, compression_mod()]
    network = Network(ClientApp(lambda context: Client().to_client(), chain), 1)
    server = Server(client_manager=manager_of(network), strategy=Compressed(strategy, **budgets))
    server.fit(ROUNDS, None)
    assert np.array_equal(parameters_to_ndarrays(server.parameters)[0], models[-1])
    return models, network


@pytest.mark.parametrize("run", [run_messages, run_legacy])
@pytest.mark.parametrize(
    "kind", ["client", "client adaptive", "server", "server adaptive", "local"]
)
@pytest.mark.parametrize("ratio", [12, 40])
def test_an_update_is_within_the_bound_and_of_one_round(run, kind, ratio):
    models, network = run(kind, {"uplink_ratio": ratio, "downlink_ratio": 40})
    assert not any(reply.has_error() for reply in network.replies)
    for turn, update in enumerate(np.diff(np.float64(models), axis=0), start=1):
        assert 0.3 * BOUND < np.linalg.norm(update) <= BOUND * (1 + 1e-6)
        assert np.linalg.norm(update[data_of(turn) == 0]) < 0.02 * BOUND
    assert "sender" not in network.contexts[1].state["shoestring"]


@pytest.mark.parametrize("kind", ["client", "server", "local"])
def test_a_reply_that_did_not_count_is_not_sent_again(kind):
    models, _ = run_messages(kind, {"uplink_ratio": 12}, lost=(1, 2, 3))
    assert 0.9 * BOUND < np.linalg.norm(models[-1]) <= BOUND * (1 + 1e-6)
    assert np.linalg.norm(models[-1][data_of(ROUNDS) == 0]) < 0.02 * BOUND


@pytest.mark.parametrize("run", [run_messages, run_legacy])
@pytest.mark.parametrize("kind", ["client", "client adaptive", "local"])
def test_a_privacy_mod_before_ours_is_refused_before_any_training(run, kind, caplog):
    with pytest.raises(shoestring.Error, match=r"compression_mod\(\) first"):
        run(kind, {"uplink_ratio": 12}, is_mod_first=False)
    assert "AssertionError" not in caplog.text


def test_the_manuals_recipe_trains_and_evaluates():
    page = (Path(__file__).parents[3] / "docs/guides/flower.md").read_text()
    (recipe,) = [block for block in page.split("```python\n")[1:] if "fixedclipping_mod" in block]

    def reply(message, **records):
        metrics = MetricRecord({"num-examples": 1, "loss": 1.0})
        return Message(RecordDict({**records, "metrics": metrics}), reply_to=message)

    def train_locally(message, context):
        model = trained(from_record(message.content["arrays"]), context.node_id)
        return reply(message, arrays=to_record(model))

    names = {"shoestring": shoestring, "ClientApp": ClientApp, "FedAvg": current.FedAvg}
    exec(recipe.partition("```")[0], names := names | {"train_locally": train_locally})
    names["app"].evaluate()(lambda message, context: reply(message))
    network = Network(names["app"], 20)
    model, result = final_model(names["strategy"], network, 2)
    assert not any(each.has_error() for each in network.replies)
    assert result.evaluate_metrics_clientapp[2]["loss"] == pytest.approx(1)
    assert model["bn.num_batches_tracked"] % 1 != 0  # It has had its noise.


def test_an_apps_own_clipping_norm_leaves_error_feedback_on():
    steps = iter([1, 0, 0, 0])
    network = Network(client_app(train=lambda m, n: trained(m, n) if next(steps) else m), 1)
    strategy = Compressed(current.FedAvg(**ALONE), uplink_ratio=60)
    model, _ = final_model(strategy, network, 4, train_config=ConfigRecord({"clipping_norm": 1.0}))
    assert gap(model, trained(initial_model(), 1)) < 0.02
