"""The server's peak memory and time while it aggregates a thousand replies."""

import logging
import time
from types import SimpleNamespace
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.task_identity import TaskIdentity

from memory import peak_of
from shoestring.flower import Compressed, compression_mod
from tables import print_table

_REPLIES, _DISTINCT = 1000, 4
_MODELS = {"10 million values": (10, (1000, 1000)), "200,000 values": (5, (200, 200))}


def report() -> None:
    """Prints the peak beyond the replies, and the time over that of plain FedAvg."""
    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1

    def row(name: str, count: int) -> list[str]:
        models, seconds = _aggregate(*_MODELS[name], count, is_packed=True)
        _, plain_seconds = _aggregate(*_MODELS[name], count, is_packed=False)
        figures = models, seconds, seconds / plain_seconds
        return [name, f"{count:,}", *(f"{figure:.2f}" for figure in figures)]

    rows = (row(name, count) for name in _MODELS for count in (_REPLIES // 10, _REPLIES))
    print_table(["Model", "Replies", "Peak, in models", "Seconds", "Over plain FedAvg's"], rows)


def _aggregate(
    tensors: int, shape: tuple[int, int], count: int, *, is_packed: bool
) -> tuple[float, float]:
    """Gives the peak in models, and the seconds. Four nodes train, and the rest send copies."""
    random = np.random.default_rng(0)
    model = ArrayRecord([random.standard_normal(shape, np.float32) for _ in range(tensors)])
    strategy = Compressed(FedAvg(), uplink_ratio=100, downlink_ratio=100) if is_packed else FedAvg()
    grid = SimpleNamespace(get_node_ids=lambda: range(count))
    messages = list(strategy.configure_train(1, model, ConfigRecord(), grid))

    def train(message: Message, _: Context) -> Message:
        given = message.content["arrays"].to_numpy_ndarrays()
        arrays = ArrayRecord([t + random.laplace(0, 0.01, shape).astype("f4") for t in given])
        metrics = MetricRecord({"num-examples": int(random.integers(1, 100))})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    def answer(message: Message) -> Any:
        context = Context(1, 1, {}, RecordDict(), {})
        reply = compression_mod()(message, context, train) if is_packed else train(message, context)
        return reply.content

    contents = [answer(message) for message in messages[:_DISTINCT]]
    replies = [
        Message(contents[place % _DISTINCT], reply_to=message)
        for place, message in enumerate(messages)
    ]
    start = time.perf_counter()
    (mean, _), extra = peak_of(lambda: strategy.aggregate_train(1, replies))
    return extra / mean.count_bytes(), time.perf_counter() - start
