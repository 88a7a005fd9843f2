"""What the demo prints while it trains, and at its end."""

from collections.abc import Iterator

from rich import box
from rich.table import Table

from shoestring._cli.display import console, steps
from shoestring._cli.quantities import format_ratio, format_size
from shoestring._cli.terminal import say
from shoestring._demo import federated
from shoestring._demo.federated import Round


def run_with_progress(runs: dict[str, Iterator[Round]], rounds: int) -> dict[str, list[Round]]:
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


def print_summary(histories: dict[str, list[Round]]) -> None:
    """Compares the accuracy and the traffic of two runs: the plain one, then the packed one."""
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
