"""The entry point, and the one place where a failure becomes a line and an exit status."""

import importlib
import signal
import sys
from typing import NoReturn

import click

import shoestring
from shoestring._cli.quantities import join_units
from shoestring._cli.terminal import printable

_NAMES = (
    "aggregate",
    "compare",
    "demo",
    "fingerprint",
    "follow",
    "inspect",
    "pack",
    "place",
    "plan",
    "unpack",
)


class _Commands(click.Group):
    """Imports a command only when it is to run, as imports are much of a short run."""

    def list_commands(self, _context: click.Context) -> list[str]:
        return list(_NAMES)

    def get_command(self, _context: click.Context, name: str) -> click.Command | None:
        if name not in _NAMES:
            return None
        module = importlib.import_module(f"shoestring._cli.commands.{name}")
        command: click.Command = getattr(module, name)
        return command


@click.group(
    cls=_Commands,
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
