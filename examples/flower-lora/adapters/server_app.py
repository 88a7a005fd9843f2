"""The server's side. Flower's own FedAvg averages each row over the nodes that have trained it."""

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

import shoestring.flower
from adapters import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Runs federated averaging, and prints each round's loss and bytes."""
    settings = context.run_config
    adapter, ratio = task.first_adapter(settings), settings["ratio"]
    strategy = shoestring.flower.Compressed(
        FedAvg(), uplink_ratio=ratio, downlink_ratio=ratio, base=adapter
    )
    result = strategy.start(grid, ArrayRecord(adapter), settings["rounds"])

    print(f"The adapter has {sum(weights.nbytes for weights in adapter.values()):,} bytes.")
    for number, trained in result.train_metrics_clientapp.items():
        evaluated = result.evaluate_metrics_clientapp[number]
        up = trained["shoestring/bytes-up"]
        down = trained["shoestring/bytes-down"] + evaluated["shoestring/bytes-down"]
        print(f"round {number}: loss {evaluated['loss']:.3f}, {up:,} bytes up and {down:,} down")
