"""With no budget, every strategy that Flower ships gives the same bits wrapped as unwrapped."""

import gc
import inspect
import json
import random

import numpy as np
import pytest
from flwr import client as legacy_client
from flwr import common
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import mod as legacy_mods
from flwr.clientapp import ClientApp
from flwr.clientapp import mod as mods
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as current

from federation import Network, manager_of
from shoestring.flower import Compressed, compression_mod

NODES, ROUNDS = 4, 3
# Flower's own sums meet the observers' infinities, and some of its strategies are deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def _quick_collection(monkeypatch):
    monkeypatch.setattr(
        gc, "collect", lambda: 0
    )  # Flower calls it for each record that it empties.


def floats():
    random = np.random.default_rng(0)
    embedding = random.standard_normal((6, 5)).astype("f4")
    return {
        "embedding": embedding,
        "precise": random.standard_normal(7),
        "half": random.standard_normal(3).astype("f2"),
        "bn.running_var": np.ones(4, "f4"),
        "head": embedding,
    }


def with_a_counter():
    return floats() | {"bn.num_batches_tracked": np.array(0)}


def everything():
    return with_a_counter() | {
        "mask": np.ones((3, 4), "i8"),
        "chosen": np.zeros(5, "u1"),
        "used.min_val": np.array(np.inf, "f4"),
        "unused.max_val": np.full(2, -np.inf, "f4"),
    }


def with_bools_and_empties():
    return everything() | {"keep": np.ones(4, bool), "channels.min_val": np.zeros(0, "f4")}


MODELS = (floats, with_a_counter, everything, with_bools_and_empties)


def step(start, received, node):
    """Loads the model into the dtypes that it started with, as torch does, and trains it."""
    random, model = np.random.default_rng(node), {}
    for (name, first), values in zip(start.items(), received, strict=True):
        if name in ("mask", "chosen", "keep"):
            values = random.random(first.shape) < 0.5
        elif name.endswith("min_val"):
            values = -random.random(first.shape if first.size else 3)
        elif name == "head":
            values = model["embedding"]
        elif name == "bn.running_var":
            values = np.full(4, 0.01 * node)
        elif name == "bn.num_batches_tracked":
            values = values + node
        elif name != "unused.max_val":
            values = values + random.standard_normal(first.shape) / 3
        model[name] = np.asarray(values).astype(first.dtype)
    return model


def trees(count, node=0):
    model = {
        "gbtree_model_param": {"num_trees": str(count), "num_parallel_tree": "1"},
        "iteration_indptr": list(range(count + 1)),
        "trees": [{"id": 0, "node": node}] * count,
        "tree_info": [0] * count,
    }
    return json.dumps({"learner": {"gradient_booster": {"model": model}}}).encode()


def strategies_in(module):
    kinds = {name: getattr(module, name) for name in module.__all__}
    return [n for n, k in kinds.items() if hasattr(k, "aggregate_evaluate") and n != "Strategy"]


def build(module, name, **given):
    """Gives each argument that the strategy needs, and some that make it do more than FedAvg."""
    kind = getattr(module, name)
    takes = inspect.signature(kind).parameters
    settings = given | {
        "noise_multiplier": 0.1,
        "clipping_norm": 1.0,
        "clip_norm": 1.0,
        "num_sampled_clients": NODES,
        "client_learning_rate": 0.1,
        "proximal_mu": 0.1,
        "server_momentum": 0.9,
        "beta": 0.25,
        "num_nodes_to_select": 2,
    }
    if "strategy" in takes:
        settings["strategy"] = build(module, "FedAvg", **given)
    return kind(
        **(given if "kwargs" in takes else {k: settings[k] for k in settings.keys() & takes})
    )


def clipping_for(name, module):
    if "ClientSide" not in name:
        return []
    return [module.adaptiveclipping_mod if "Adaptive" in name else module.fixedclipping_mod]


def described(record):
    return type(record), [(k, a.dtype, a.shape, a.stype, a.data) for k, a in record.items()]


def without_traffic(metrics):
    return repr({k: v for k, v in (metrics or {}).items() if not k.startswith("shoestring/")})


def run_messages(name, start, is_wrapped, log):
    def reply(message, context, **records):
        log.append(("node", context.node_id, described(message.content["arrays"])))
        log.append(dict(message.content["config"]))
        metrics = MetricRecord({"num-examples": context.node_id, "train_loss": 0.5})
        return Message(RecordDict({**records, "metrics": metrics}), reply_to=message)

    app = ClientApp(mods=[compression_mod()] * is_wrapped)
    app.evaluate()(reply)

    @app.train(mods=clipping_for(name, mods))
    def _(message, context):
        if "Xgb" in name:
            model = {"0": np.frombuffer(trees(1, context.node_id), "u1")}
        else:
            model = step(start, message.content["arrays"].to_numpy_ndarrays(), context.node_id)
        if context.node_id == 2 and name in ("FedAvg", "FedAdam", "FedMedian"):
            model = dict(reversed(model.items()))
        return reply(message, context, arrays=ArrayRecord({k: Array(v) for k, v in model.items()}))

    strategy = build(current, name)
    result = (Compressed(strategy) if is_wrapped else strategy).start(
        Network(app, NODES),
        ArrayRecord({key: Array(values) for key, values in start.items()}),
        ROUNDS,
        evaluate_fn=lambda _, arrays: log.append(("model", described(arrays))),
    )
    log += (without_traffic(result.train_metrics_clientapp.get(turn + 1)) for turn in range(ROUNDS))
    return len(result.arrays)


def run_legacy(name, start, is_wrapped, log):
    """Flower's server takes the results in the order of its threads, so this one has none."""
    done = common.Status(common.Code.OK, "")

    def parameters_of(model, node):
        if "Xgb" in name:
            return common.Parameters([trees(1, node)], "")
        if "Android" in name:
            return common.Parameters([np.float32([node, 1]).tobytes()], "numpy.nda")
        return common.ndarrays_to_parameters(list(model().values()))

    class Client(legacy_client.Client):
        def __init__(self, node):
            self.node = node

        def fit(self, ins):
            def model():
                return step(start, common.parameters_to_ndarrays(ins.parameters), self.node)

            log.append(("node", self.node, ins))
            metrics = {"dpfedavg_norm_bit": True}
            return common.FitRes(done, parameters_of(model, self.node), self.node, metrics)

        def evaluate(self, ins):
            log.append(("node", self.node, ins))
            return common.EvaluateRes(done, 0.5, self.node, {})

    own_mods = [compression_mod()] * is_wrapped + clipping_for(name, legacy_mods)
    manager = manager_of(
        Network(ClientApp(lambda context: Client(context.node_id), own_mods), NODES)
    )
    parameters = parameters_of(lambda: start, 0)
    given = {"initial_parameters": parameters, "evaluate_fn": lambda *_: (0.5, {})}
    strategy = legacy.Bulyan(to_keep=0) if name == "Bulyan" else build(legacy, name, **given)
    strategy = Compressed(strategy) if is_wrapped else strategy
    for turn in range(1, ROUNDS + 1):
        pairs = strategy.configure_fit(turn, parameters, manager)
        results = [(proxy, proxy.fit(ins, None, turn)) for proxy, ins in pairs]
        parameters, metrics = strategy.aggregate_fit(turn, results, [])
        pairs = strategy.configure_evaluate(turn, parameters, manager)
        results = [(proxy, proxy.evaluate(ins, None, turn)) for proxy, ins in pairs]
        loss, _ = strategy.aggregate_evaluate(turn, results, [])
        log.append((type(parameters), parameters, without_traffic(metrics), loss))
    return len(parameters.tensors)


def compare(run, name):
    """Where Flower cannot take a model, it must fail alike. It must take one of them."""
    outcomes = []
    for model in MODELS[:1] if "Xgb" in name or "Android" in name else MODELS:
        start = {"0": np.frombuffer(trees(1), "u1")} if "Xgb" in name else model()
        plain, wrapped = [], []
        for is_wrapped, log in enumerate([plain, wrapped]):
            random.seed(0)
            np.random.seed(0)
            try:
                log.append(run(name, start, is_wrapped, log))
            except Exception as error:
                log.append(type(error))
        assert wrapped == plain
        outcomes.append(plain[-1])
    assert any(isinstance(outcome, int) and outcome > 0 for outcome in outcomes), outcomes


@pytest.mark.parametrize("name", strategies_in(current))
def test_a_strategy_of_the_message_api(name):
    compare(run_messages, name)


# FedXgbNnAvg takes objects in place of Parameters, which Flower cannot send.
@pytest.mark.parametrize("name", [n for n in strategies_in(legacy) if n != "FedXgbNnAvg"])
def test_a_strategy_of_the_legacy_api(name):
    compare(run_legacy, name)


@pytest.mark.parametrize("model", MODELS)
def test_a_strategy_reads_the_very_replies(model, monkeypatch):
    seen, own = [], current.FedAvg.aggregate_train

    class Reading(current.FedAvg):
        def aggregate_train(self, server_round, replies):
            for content in (reply.content for reply in replies):
                content["arrays"].values()
                seen.append((list(content), described(content["arrays"]), content["metrics"]))
            return own(self, server_round, replies)

    monkeypatch.setattr(current, "Reading", Reading, raising=False)
    for is_wrapped in (False, True):
        random.seed(0)
        run_messages("Reading", model(), is_wrapped, [])
    assert len(seen) == 2 * NODES * ROUNDS
    assert seen[NODES * ROUNDS :] == seen[: NODES * ROUNDS]
