"""Two nodes move a matrix towards one goal. The second hangs in round 2, to be killed."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

import shoestring
from shoestring.flower import Compressed, compression_mod

START = np.random.default_rng(0).standard_normal((300, 300), np.float32)
GOAL = START + np.outer(START[0], START[1])


def compression_with_files(message, context, app):
    mod = compression_mod(state_dir=Path(context.run_config["folder"]) / "state")
    return mod(message, context, app)


client = ClientApp(mods=[compression_with_files])
server = ServerApp()


@client.train()
def train(message, context):
    folder, turn = Path(context.run_config["folder"]), message.content["config"]["server-round"]
    share = context.node_config["partition-id"]
    (model,) = message.content["arrays"].to_numpy_ndarrays()
    (folder / f"round-{turn}-node-{share}").write_text(shoestring.fingerprint([model]))
    if (turn, share) == (2, 1):
        print("Hanging", flush=True)
        time.sleep(600)
    arrays, metrics = ArrayRecord([(model + GOAL) / 2]), MetricRecord({"num-examples": 1})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


class Impatient:
    """Gives up on a node once its successor is there, which saves Flower's minute of grace."""

    def __init__(self, grid):
        self._grid, self._dead = grid, set()

    def get_node_ids(self):
        return set(self._grid.get_node_ids()) - self._dead

    def send_and_receive(self, messages, timeout):
        nodes, replies = {message.metadata.dst_node_id for message in messages}, []
        waiting = set(self._grid.push_messages(messages)) if messages else set()
        while waiting and not (len(waiting) == 1 and self.get_node_ids() - nodes and replies):
            replies += self._grid.pull_messages(waiting)
            waiting -= {reply.metadata.reply_to_message_id for reply in replies}
            time.sleep(0.2)
        self._dead |= nodes - {reply.metadata.src_node_id for reply in replies}
        return replies


@server.main()
def main(grid, context):
    strategy = Compressed(FedAvg(fraction_evaluate=0.0), uplink_ratio=100, downlink_ratio=100)
    result = strategy.start(Impatient(grid), ArrayRecord([START]), 4)
    (model,) = result.arrays.to_numpy_ndarrays()
    report = {
        "left": float(np.linalg.norm(model - GOAL) / np.linalg.norm(START - GOAL)),
        "metrics": [dict(metrics) for metrics in result.train_metrics_clientapp.values()],
    }
    (Path(context.run_config["folder"]) / "report.json").write_text(json.dumps(report))
