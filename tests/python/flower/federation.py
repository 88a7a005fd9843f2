"""Flower's own apps and wire format in one process, with a network that tests can meddle in."""

import numpy as np
from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import serde
from flwr.server import SimpleClientManager
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.serverapp import Grid

from shoestring.flower import compression_mod, from_record, to_record


def initial_model(dtype=np.float32):
    random = np.random.default_rng(0)
    return {
        "fc.weight": random.standard_normal((120, 100)).astype(dtype),
        "fc.bias": np.zeros(120, dtype),
        "bn.running_var": np.ones(120, dtype),
        "bn.num_batches_tracked": np.array(0),
    }


def optimum(node):
    """Rank 3 away from the initial model, and different for each node."""
    random, model = np.random.default_rng(node), initial_model()
    model["fc.weight"] += random.standard_normal((120, 3)) @ random.standard_normal((3, 100))
    model["fc.bias"] += random.standard_normal(120)
    model["bn.running_var"] *= random.uniform(0.01, 3, 120)
    return model


def trained(model, node):
    """Goes half the way to the node's optimum."""
    goal = optimum(node)
    return {
        name: np.asarray(
            values + 5 if values.ndim == 0 else (values + goal[name]) / 2, values.dtype
        )
        for name, values in model.items()
    }


def gap(model, other):
    """The distance between two models, over that from the initial one to the second."""
    names, start = ("fc.weight", "fc.bias"), initial_model()

    def distance(one):
        return sum(np.square(np.float64(one[name]) - other[name]).sum() for name in names) ** 0.5

    return distance(model) / distance(start)


def client_app(mods=None, train=trained, seen=None):
    """Appends each model that a node is given to `seen`."""
    app = ClientApp(mods=[compression_mod()] if mods is None else mods)

    def model_in(message, context):
        record = message.content["arrays"]
        if mods is not None and not mods:
            record.to_numpy_ndarrays()  # as an app that knows nothing of shoestring
        if seen is not None:
            seen.append((context.node_id, from_record(record)))
        return from_record(record)

    @app.train()
    def _(message, context):
        arrays = to_record(train(model_in(message, context), context.node_id))
        metrics = MetricRecord({"num-examples": 10 * context.node_id, "loss": 1.0})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def _(message, context):
        loss = gap(model_in(message, context), optimum(context.node_id))
        metrics = MetricRecord({"num-examples": 1, "loss": float(loss)})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


def blank_context(node, run=1):
    return Context(run_id=run, node_id=node, node_config={}, state=RecordDict(), run_config={})


def array_bytes(message):
    records = message.content.array_records.values() if message.has_content() else ()
    return sum(len(array.data) for record in records for array in record.values())


class Network(Grid):
    """`meddle(reply, round)` may change a trained model's reply, or give None to lose it."""

    set_run = run = create_message = push_messages = pull_messages = None

    def __init__(self, app=None, nodes=3, meddle=None):
        self.apps = dict.fromkeys(range(1, nodes + 1), app or client_app())
        self.contexts = {node: blank_context(node) for node in self.apps}
        self.offline, self.sent, self.replies = set(), [], []
        self._meddle = meddle

    def get_node_ids(self):
        return [node for node in self.apps if node not in self.offline]

    def send_and_receive(self, messages, *, timeout=None):
        return [reply for message in messages if (reply := self._deliver(message))]

    def sizes(self, messages, kind, node):
        """The bytes of arrays in each of these messages that is of this kind and node."""
        return [
            array_bytes(m)
            for m in messages
            if m.metadata.message_type == kind
            and node
            == (m.metadata.dst_node_id if messages is self.sent else m.metadata.src_node_id)
        ]

    def _deliver(self, message):
        node = message.metadata.dst_node_id
        self.sent.append(message)
        context = serde.context_from_proto(serde.context_to_proto(self.contexts[node]))
        try:
            reply = self.apps[node](_wired(message), context)
            self.contexts[node] = context
        except Exception as error:
            reply = Message(Error(2, f"{type(error)}:<'{error}'>"), reply_to=message)
        self.replies.append(reply)
        reply = _wired(reply)
        if (
            self._meddle
            and message.metadata.message_type == "train"
            and message.content.array_records
        ):
            return self._meddle(reply, message.content["config"]["server-round"])
        return reply


def final_model(strategy, network, rounds, model=None, **more):
    """Gives the model and Flower's whole result."""
    arrays = to_record(initial_model() if model is None else model)
    result = strategy.start(network, arrays, rounds, **more)
    return from_record(result.arrays or ArrayRecord()), result


def manager_of(network):
    """Gives the legacy API's way to the nodes."""
    manager = SimpleClientManager()
    for node in network.apps:
        manager.register(GridClientProxy(node, network, 1))
    return manager


def _wired(message):
    proto = serde.message_to_proto(message)
    return serde.message_from_proto(type(proto).FromString(proto.SerializeToString()))
