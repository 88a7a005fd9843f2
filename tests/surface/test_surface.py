"""The public names, signatures and flags, which later releases must keep.

Each file here lists one part. A new name or optional argument is a new promise: add it by hand.
hivemind's part runs in `make test-interop`.
"""

import enum
import inspect
from pathlib import Path

import click
import pytest

from public_modules import public_module
from shoestring._cli.main import commands

HERE = Path(__file__).parent
ONLY_RETURNED = {
    "Attachment",
    "EntryInfo",
    "GradientCompression",
    "PacketInfo",
    "PathReport",
    "Placement",
    "Plan",
    "Stats",
    "Update",
}
PROTOCOLS = ("__call__", "__iter__", "__len__", "__str__")


def signature(function):
    """With no annotations, which a program does not depend on."""
    parameters = inspect.signature(function).parameters.values()
    bare = (p.replace(annotation=p.empty) for p in parameters if p.name != "self")
    return str(inspect.Signature(list(bare)))


def is_ours(thing):
    return thing.__module__.startswith("shoestring")


def members_of(cls):
    for owner in filter(is_ours, reversed(cls.__mro__)):
        yield from dict.fromkeys(vars(owner).get("__annotations__", ()))
        yield from vars(owner)


def describe_class(name, cls):
    bases = [base.__name__ for base in cls.__mro__[1:-1] if not base.__name__.startswith("_")]
    is_made_here = name not in ONLY_RETURNED and any(
        {"__init__", "__new__"} & {*vars(owner)} for owner in filter(is_ours, cls.__mro__)
    )
    yield f"class {name}{signature(cls) if is_made_here else ''}" + "".join(
        f" is {base}" for base in bases[:1]
    )
    for member in sorted({*members_of(cls)}):
        if member in PROTOCOLS or not member.startswith(("_", "on_")):  # A host calls the latter.
            value = getattr(cls, member, None)
            is_method = inspect.isfunction(value) or inspect.ismethod(value)
            yield f"    {member}{signature(value) if is_method else ''}"


def describe_module(module):
    for name in sorted(module.__all__):
        thing = getattr(module, name)
        yield from (
            describe_class(name, thing) if inspect.isclass(thing) else [name + signature(thing)]
        )


def describe_flag(flag):
    words = [*flag.opts, *flag.secondary_opts]
    if isinstance(flag.type, click.Choice):
        words.append("|".join(flag.type.choices))
    words += ["required"] * flag.required + ["repeated"] * (flag.multiple or flag.nargs == -1)
    if not isinstance(flag.default, enum.Enum | bool | None):
        words.append(f"default={flag.default}")
    return "    " + " ".join(words)


def describe_commands():
    named = [(name, commands.get_command(None, name)) for name in commands.list_commands(None)]
    for name, command in [("shoestring", commands), *named]:
        yield name
        yield from map(describe_flag, command.params)


@pytest.mark.parametrize("part", sorted({path.stem for path in HERE.glob("*.txt")} - {"commands"}))
def test_a_module_is_as_promised(part):
    module = public_module(part)
    assert [*describe_module(module)] == (HERE / f"{part}.txt").read_text().splitlines()


def test_the_commands_are_as_promised():
    assert [*describe_commands()] == (HERE / "commands.txt").read_text().splitlines()


def test_no_other_module_is_public():
    package = HERE.parents[1] / "python" / "shoestring"
    public = {path.stem for path in package.iterdir() if not path.name.startswith("_")}
    assert public - {"py"} == {path.stem for path in HERE.glob("*.txt")} - {
        "commands",
        "shoestring",
    }
