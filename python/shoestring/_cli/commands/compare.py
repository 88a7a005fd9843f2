"""`shoestring compare`."""

import json
from pathlib import Path

import click

import shoestring
from shoestring._checkpoint.files.inputs import Inputs
from shoestring._checkpoint.model.reading import read_model
from shoestring._cli import quantities
from shoestring._cli.compare import trials
from shoestring._cli.compare.comparison import Comparison
from shoestring._cli.display import steps
from shoestring._cli.options import PATH, base_option, threads_option
from shoestring._cli.plots import can_plot, check_plot_output, plot_option, save_plot
from shoestring._cli.policies import read_policy
from shoestring._cli.quantities import Ratio
from shoestring._cli.terminal import printable


@click.command()
@click.argument("model", type=PATH)
@base_option
@click.option(
    "--max-bytes",
    "caps",
    type=quantities.parse_cap,
    multiple=True,
    metavar="SIZE",
    help="A cap to try, such as 50kB; repeat for more.",
)
@click.option(
    "--ratio",
    "ratios",
    type=quantities.parse_ratio,
    multiple=True,
    metavar="RATIO",
    help="A ratio to try; repeat for more. By default 10x, 30x, 100x, 300x and 1000x.",
)
@click.option(
    "--bits",
    type=quantities.parse_bits,
    multiple=True,
    metavar="BITS",
    help="A cap for each value to try.",
)
@click.option(
    "--snr",
    "floors",
    type=quantities.parse_decibels,
    multiple=True,
    metavar="DB",
    help="A floor to try.",
)
@click.option(
    "--policy",
    "policies",
    multiple=True,
    metavar="POLICY",
    help="A recipe or a .toml file to try as well.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the tables.")
@threads_option
@plot_option("shoestring-compare.png")
def compare(
    model: Path,
    base: Path | None,
    caps: tuple[int | Ratio, ...],
    ratios: tuple[float, ...],
    bits: tuple[float, ...],
    floors: tuple[float, ...],
    policies: tuple[str, ...],
    as_json: bool,
    threads: int | None,
    output: Path,
) -> None:
    """Show what each codec and budget costs in bytes, error and time."""
    check_plot_output(output, keep=(model, base))
    own = {printable(text): read_policy(text) for text in policies}
    inputs = Inputs()
    arrays, base_arrays = read_model(model, inputs), read_model(base, inputs) if base else None
    comparison = Comparison(sum(array.nbytes for array in arrays.values()))
    if comparison.nbytes == 0:
        raise shoestring.Error(f"{model}: there are no values to compare")

    settings = trials.settings_for(trials.label_budgets(caps, ratios, bits, floors), own)
    with inputs, steps(len(settings)) as progress:
        for setting in settings:
            progress.start(f"{setting.codec} {setting.budget}")
            try:
                comparison.trials.append(trials.run(setting, arrays, base_arrays, threads))
            except shoestring.WrongBase:
                raise
            except shoestring.Error as error:
                comparison.refused[setting.budget or setting.codec] = str(error)
        inputs.verify()

    title = f"{model.name} less {base.name}" if base else model.name
    if as_json:
        click.echo(json.dumps(comparison.as_json(), indent=2))
    else:
        comparison.print(title)
    if can_plot():
        from shoestring._cli.compare.plot import draw

        save_plot(output, "error against bytes", draw(printable(title), comparison.curves()))
