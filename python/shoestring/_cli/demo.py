"""`shoestring demo`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click
from rich import box
from rich.table import Table

from shoestring._cli.display import console, steps
from shoestring._cli.options import PATH
from shoestring._cli.plots import check_plot_output, plot_option, save_plot
from shoestring._cli.terminal import say
from shoestring._demo import fashion_mnist, federated
from shoestring._demo.federated import Round
from shoestring._quantities import format_ratio, format_size, parse_ratio

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
    histories = _follow(runs, rounds)
    _compare(histories)
    save_plot(output, "accuracy against bytes", lambda: _draw(histories))


def _draw(histories: dict[str, list[Round]]) -> "Figure":
    from shoestring._demo.plot import draw

    return draw(histories)


def _follow(runs: dict[str, Iterator[Round]], rounds: int) -> dict[str, list[Round]]:
    """Advances the runs side by side. Where no bar can be shown, it prints some rounds."""
    histories: dict[str, list[Round]] = {name: [] for name in runs}
    with steps(rounds) as progress:
        progress.start("round 1")
        for number in range(1, rounds + 1):
            for name, run in runs.items():
                histories[name].append(next(run))
            scores = (f"{name} {past[-1].accuracy:.1%}" for name, past in histories.items())
            status = f"round {number}: {', '.join(scores)}"
            progress.start(status)
            if number % 5 == 0 and not console(stderr=True).is_terminal:
                say(status, stderr=True)
    return histories


def _compare(histories: dict[str, list[Round]]) -> None:
    plain, packed = histories.values()
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("")
    for name in histories:
        table.add_column(name, justify="right")
    updates = len(plain) * federated.CLIENTS
    table.add_row("test accuracy", *(f"{federated.score(run):.2%}" for run in (plain, packed)))
    table.add_row("uploaded", *(format_size(run[-1].uploaded) for run in (plain, packed)))
    table.add_row(
        "each update", *(format_size(run[-1].uploaded / updates) for run in (plain, packed))
    )
    table.add_row("downloaded", *(format_size(run[-1].downloaded) for run in (plain, packed)))
    console().print(table)

    up = format_ratio(plain[-1].uploaded, packed[-1].uploaded)
    down = f" up and {format_ratio(plain[-1].downloaded, packed[-1].downloaded)} fewer down"
    lost = 100 * (federated.score(plain) - federated.score(packed))
    say(
        f"{up} fewer bytes{'' if plain[-1].downloaded == packed[-1].downloaded else down}, "
        f"{abs(lost):.2f} points {'lost' if lost >= 0 else 'gained'} "
        f"(accuracy is the mean of the last {min(len(plain), federated.SCORED_ROUNDS)} rounds)"
    )
