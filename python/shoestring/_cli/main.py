"""The entry point, and the one place where a failure becomes a line and an exit status."""

import signal
import sys
from typing import NoReturn

import click

import shoestring
from shoestring._cli.aggregate import aggregate
from shoestring._cli.compare import compare
from shoestring._cli.demo import demo
from shoestring._cli.inspect import inspect
from shoestring._cli.pack import pack
from shoestring._cli.place import place
from shoestring._cli.plan import plan
from shoestring._cli.terminal import printable
from shoestring._cli.unpack import unpack
from shoestring._quantities import join_units


@click.group(
    commands=[pack, unpack, inspect, aggregate, compare, plan, place, demo],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(shoestring.__version__, prog_name="shoestring")
def commands() -> None:
    """Train on a byte budget: pack model updates, plan recomputation and place optimizer state.

    A model is a file or a folder. Tensors are found in safetensors, torch's files, .npz, .npy and
    torch.distributed.checkpoint.
    """


def main() -> None:
    """Runs the command line."""
    # Unwinding, unlike dying, removes a half-written temporary file.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        commands.main(join_units(sys.argv[1:]) or ["--help"], "shoestring", standalone_mode=False)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except click.Abort:
        _fail("interrupted", 130)
    except shoestring.Error as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError:
        _fail("out of memory")


def _fail(message: str, status: int = 1) -> NoReturn:
    click.echo(f"shoestring: error: {printable(message)}", err=True)
    sys.exit(status)
