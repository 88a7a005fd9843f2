"""The nodes' side. All that shoestring adds is the mod."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

import shoestring.flower
from fashion import task


def compression_if_asked(message: Message, context: Context, app: ClientAppCallable) -> Message:
    """Lets `ratio=0` run plain Flower. Your own app lists `compression_mod()` itself."""
    if context.run_config["ratio"]:
        return shoestring.flower.compression_mod()(message, context, app)
    return app(message, context)


app = ClientApp(mods=[compression_if_asked])


@app.train()
def train(message: Message, context: Context) -> Message:
    """Trains at a rate that falls from round to round."""
    model, examples = _model_in(message), _examples(context, is_training=True)
    settings, turn = context.run_config, message.content["config"]["server-round"]
    torch.manual_seed(hash((settings["seed"], turn, context.node_config["partition-id"])))
    rate = 0.02 * (1 - (turn - 1) / settings["rounds"])
    task.train(model, examples, settings["steps"], rate)
    metrics = MetricRecord({"num-examples": len(examples[1])})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    """Tests the model that this node holds."""
    model, examples = _model_in(message), _examples(context, is_training=False)
    metrics = {"accuracy": task.accuracy(model, examples), "num-examples": len(examples[1])}
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)


def _model_in(message: Message) -> torch.nn.Module:
    model = task.make_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return model


def _examples(context: Context, *, is_training: bool) -> task.Examples:
    share, shares = (int(context.node_config[key]) for key in ("partition-id", "num-partitions"))
    return task.load_share(share, shares, is_training=is_training)
