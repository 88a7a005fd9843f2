"""Saving a command's plot, for which matplotlib is optional."""

import importlib.util
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shoestring import Error
from shoestring._cli.options import PATH
from shoestring._cli.terminal import say
from shoestring._output import check_output, replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_option(default: str) -> Callable[[Any], Any]:
    """Gives the flag `-o`."""
    return click.option(
        "-o",
        "--output",
        type=PATH,
        default=default,
        show_default=True,
        metavar="PLOT",
        help="The plot to write: .png, .svg or .pdf.",
    )


def check_plot_output(path: Path, *, keep: Iterable[Path | None] = ()) -> None:
    """Fails before any long work if no plot can be written to `path`."""
    check_output(path, keep=keep)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise Error(f"{path}: a plot's file name must end in .png, .svg or .pdf")


def can_plot() -> bool:
    """Whether matplotlib is installed. If it is not, this tells the user."""
    if importlib.util.find_spec("matplotlib") is None:
        say("Install matplotlib to get a plot as well.", stderr=True)
        return False
    return True


def save_plot(path: Path, subject: str, figure: "Figure") -> None:
    """Writes the figure in the format that the path's extension names, and says so."""
    with replacing(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)
    say(f"Saved a plot of {subject} to {path}", stderr=True)
