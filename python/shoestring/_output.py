"""Writing a file whole or not at all."""

import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from shoestring import Error


def check_output(path: Path, *, keep: Iterable[Path | None] = ()) -> None:
    """Fails before any long work if `path` cannot be written, or is an input to keep."""
    if str(path) == "-":
        raise Error("cannot write to standard output; give a file name")
    if not path.parent.is_dir():
        raise Error(f"cannot write {path}: there is no folder {path.parent}")
    if not path.exists():
        return
    if not path.is_file():
        raise Error(f"cannot write {path}: it is not a regular file")
    if any(kept is not None and kept.exists() and path.samefile(kept) for kept in keep):
        raise Error(f"cannot write {path}: it is one of the inputs")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a temporary file, which takes the place of `path` if the block succeeds."""
    target = path.resolve()
    temporary = target.with_name(f".shoestring-{secrets.token_hex(8)}.tmp")
    try:
        temporary.touch(exist_ok=False)
        mode = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
        yield temporary
        with temporary.open("rb") as written:
            os.fsync(written.fileno())
        temporary.chmod(mode)
        temporary.replace(target)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        temporary.unlink(missing_ok=True)
