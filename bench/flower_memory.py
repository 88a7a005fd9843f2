"""The server's peak memory while it aggregates a thousand replies."""

import logging
import time
from types import SimpleNamespace
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.common import serde
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.task_identity import TaskIdentity

from memory import peak_of
from shoestring.flower import Compressed, compression_mod
from tables import print_table

_REPLIES, _DISTINCT, _SHAPE, _TENSORS = 1000, 4, (1000, 1000), 10


def report() -> None:
    """Prints the peak beyond the replies. Four nodes really train, and the rest send copies."""
    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    random = np.random.default_rng(0)
    model = ArrayRecord([random.standard_normal(_SHAPE, np.float32) for _ in range(_TENSORS)])
    strategy = Compressed(FedAvg(), uplink_ratio=100, downlink_ratio=100)
    grid = SimpleNamespace(get_node_ids=lambda: range(_REPLIES))
    messages = strategy.configure_train(1, model, ConfigRecord(), grid)

    def train(message: Message, _: Context) -> Message:
        tensors = message.content["arrays"].to_numpy_ndarrays()
        arrays = ArrayRecord([t + random.laplace(0, 0.01, _SHAPE).astype("f4") for t in tensors])
        metrics = MetricRecord({"num-examples": int(random.integers(1, 100))})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    def answer(message: Message) -> Any:
        reply = compression_mod()(message, Context(1, 1, {}, RecordDict(), {}), train)
        return serde.recorddict_to_proto(reply.content)

    wired = [answer(message) for message in messages[:_DISTINCT]]
    replies = [
        Message(serde.recorddict_from_proto(wired[place % _DISTINCT]), reply_to=message)
        for place, message in enumerate(messages)
    ]
    packets = sum(reply.content["arrays"].count_bytes() for reply in replies)
    start = time.perf_counter()
    (mean, _), extra = peak_of(lambda: strategy.aggregate_train(1, replies))
    seconds, size = time.perf_counter() - start, mean.count_bytes()
    figures = [
        f"{packets / 1e6:.0f}",
        f"{extra / 1e6:.0f}",
        f"{extra / size:.2f}",
        f"{seconds:.1f}",
    ]
    print_table(["Packets in MB", "Peak beyond them in MB", "In models", "Seconds"], [figures])
