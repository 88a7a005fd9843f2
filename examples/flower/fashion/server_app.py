"""The server's side. All that shoestring adds is the wrapper."""

import torch
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

import shoestring.flower
from fashion import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Runs federated averaging, and prints the accuracy that the nodes have measured."""
    settings = context.run_config
    nodes, rounds = settings["nodes"], settings["rounds"]
    strategy = FedAvg(min_train_nodes=nodes, min_evaluate_nodes=nodes, min_available_nodes=nodes)
    if ratio := settings["ratio"]:
        strategy = shoestring.flower.Compressed(strategy, uplink_ratio=ratio, downlink_ratio=ratio)

    torch.manual_seed(settings["seed"])
    result = strategy.start(grid, ArrayRecord(task.make_model().state_dict()), rounds)
    print(f"Final accuracy: {result.evaluate_metrics_clientapp[rounds]['accuracy']:.2%}")
