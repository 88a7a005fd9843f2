"""`shoestring demo`."""

from pathlib import Path

import click

from shoestring._cli.demo.report import print_summary, run_with_progress
from shoestring._cli.options import PATH
from shoestring._cli.plots import can_plot, check_plot_output, plot_option, save_plot
from shoestring._cli.quantities import parse_ratio
from shoestring._cli.terminal import say
from shoestring._demo import fashion_mnist, federated


@click.command()
@click.option(
    "--data",
    type=PATH,
    metavar="DIR",
    help="A folder with Fashion-MNIST's four files. By default Debian's copy, or a download.",
)
@click.option(
    "--ratio",
    type=parse_ratio,
    default="300x",
    show_default=True,
    metavar="RATIO",
    help="The cap on each update.",
)
@click.option(
    "--downlink-ratio",
    type=parse_ratio,
    metavar="RATIO",
    help="A cap on each new model that the server sends. By default it goes whole.",
)
@click.option("--rounds", type=click.IntRange(min=1), default=30, show_default=True, metavar="N")
@click.option(
    "--seed",
    type=click.IntRange(min=0),
    default=0,
    show_default=True,
    metavar="N",
    help="Picks the split, the first weights and the batches.",
)
@plot_option("shoestring-demo.png")
def demo(
    data: Path | None,
    ratio: float,
    downlink_ratio: float | None,
    rounds: int,
    seed: int,
    output: Path,
) -> None:
    """Train a federated model with and without packets, and compare."""
    check_plot_output(output)
    folder = data or fashion_mnist.find(announce=lambda message: say(message, stderr=True))
    train, test = fashion_mnist.load(folder)

    runs = {
        "uncompressed": federated.train(train, test, rounds=rounds, seed=seed, ratio=None),
        f"shoestring {ratio:g}x": federated.train(
            train, test, rounds=rounds, seed=seed, ratio=ratio, downlink_ratio=downlink_ratio
        ),
    }
    say(f"Fashion-MNIST on {federated.CLIENTS} clients with unequal data, to round {rounds}")
    histories = run_with_progress(runs, rounds)
    print_summary(histories)
    if can_plot():
        from shoestring._cli.demo.plot import draw

        save_plot(output, "accuracy against bytes", draw(histories))
