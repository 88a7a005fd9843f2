"""Every public name has a docstring that covers its arguments, with an example that runs.

The names are those of tests/surface. hivemind's part runs in `make test-interop`.
"""

import doctest
import inspect
import re
from pathlib import Path
from typing import NamedTuple

import pytest

from one_rank import group_of_one
from public_modules import public_module

SURFACE = Path(__file__).parents[1] / "surface"


class Name(NamedTuple):
    """A function or a class of a module, or with `member` something in that class."""

    part: str
    top: str
    member: str | None
    takes_arguments: bool

    def __str__(self):
        return ".".join(filter(None, self[:3]))

    def find(self):
        """Gives the function or class, and the thing itself. That is None for a plain field."""
        top = getattr(public_module(self.part), self.top)
        if self.member is None:
            return top, top
        thing = getattr(top, self.member, None)
        return top, thing if inspect.isroutine(thing) or isinstance(thing, property) else None


def public_names():
    for path in sorted({*SURFACE.glob("*.txt")} - {SURFACE / "commands.txt"}):
        top = None
        for indent, name, bracket in re.findall(
            r"^( *)(?:class )?([^\W_]\w*)(\(?)", path.read_text(), re.MULTILINE
        ):
            top = top if indent else name
            yield Name(path.stem, top, name if indent else None, bool(bracket))


def docstring_of(thing):
    """Unlike `inspect.getdoc`, it does not take one from a base class."""
    return inspect.cleandoc(thing.__doc__ or "")


def section_of(thing, title):
    found = re.search(rf"^{title}:\n((?:    .*\n?|\n)+)", docstring_of(thing), re.MULTILINE)
    return found[1] if found else ""


def entries_of(thing, title):
    return re.findall(r"^    \**(\w+): \S", section_of(thing, title), re.MULTILINE)


each_name = pytest.mark.parametrize("name", [*public_names()], ids=str)


@each_name
def test_a_name_is_described(name):
    top, thing = name.find()
    if thing is None:
        assert name.member in entries_of(top, "Attributes") + entries_of(top, "Args")
        return
    assert docstring_of(thing)
    if name.takes_arguments:
        signature = inspect.signature(thing)
        arguments = [argument for argument in signature.parameters if argument != "self"]
        described = entries_of(thing, "Args")
        if inspect.isclass(thing) and issubclass(thing, tuple):
            described = entries_of(thing, "Attributes")
        assert described == arguments
        if not inspect.isclass(thing) and signature.return_annotation not in (None, "None"):
            assert section_of(thing, "Returns")


@each_name
def test_a_name_has_an_example_that_runs(name, tmp_path, monkeypatch):
    top, thing = name.find()
    if thing is None:
        return
    if name.member and not section_of(thing, "Examples"):
        # An inherited member may be shown in the example of the class that it comes from.
        owners = [base for base in top.__mro__ if base.__module__.startswith("shoestring")]
        shown = "".join(section_of(owner, "Examples") for owner in owners)
        assert re.search(rf"\.{name.member}\b", shown)
        return

    text = section_of(thing, "Examples")
    example = doctest.DocTestParser().get_doctest(text, {}, str(name), None, 0)
    assert example.examples
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLWR_HOME", str(tmp_path))
    with group_of_one(is_needed=bool(re.search(r"DistributedDataParallel|DiLoCo|Sync\(", text))):
        runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
        assert not runner.run(example).failed
