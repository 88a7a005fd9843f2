"""The nodes' side. A node replies with only the rows and columns that it has trained."""

from typing import Any

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

import shoestring.flower
from adapters import task

mod = shoestring.flower.compression_mod(base=lambda context: task.first_adapter(context.run_config))
app = ClientApp(mods=[mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    """Trains this node's rank of the adapter."""
    settings, ranks = context.run_config, task.ranks_of(context.run_config)
    model = _model_in(message, context, ranks[context.node_config["partition-id"] % len(ranks)])
    rows, _ = _share_of(context)
    task.train(model, rows, settings["steps"], seed=message.content["config"]["server-round"])
    arrays = ArrayRecord(task.read_adapter(model))
    metrics = MetricRecord({"num-examples": len(rows)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    """Measures the whole adapter's loss on this node's held-out text."""
    model = _model_in(message, context, max(task.ranks_of(context.run_config)))
    _, rows = _share_of(context)
    with torch.no_grad():
        loss = model(rows, labels=rows).loss.item()
    metrics = MetricRecord({"loss": loss, "num-examples": len(rows)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def _model_in(message: Message, context: Context, rank: int) -> Any:
    model = task.make_model(context.run_config["model"], rank)
    task.load_adapter(model, message.content["arrays"].to_torch_state_dict())
    return model


def _share_of(context: Context) -> tuple[torch.Tensor, torch.Tensor]:
    share, shares = context.node_config["partition-id"], context.node_config["num-partitions"]
    return task.load_share(context.run_config["model"], share, shares)
