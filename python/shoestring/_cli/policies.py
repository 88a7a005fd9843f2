"""`--policy`: a recipe, or a TOML file of nested policies."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shoestring import ByName, ByRole, BySize, Error, Policy
from shoestring._checkpoint.errors import errors_naming

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# For each value of `by`, the keys that its table needs, and those that it may have.
_KEYS = {
    "size": (("threshold", "less", "greater_equal"), ()),
    "role": (("roles",), ("default",)),
    "name": (("names",), ("default",)),
}


def read_policy(text: str) -> Policy:
    """Takes a recipe, or the name of a file that ends in .toml."""
    if not text.lower().endswith(".toml"):
        return Policy(text)
    path = Path(text)
    content = path.read_bytes()
    with errors_naming(path):
        encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
        try:
            return _policy(tomllib.loads(content.decode(encoding)), "")
        except UnicodeDecodeError as error:
            line = content[: error.start].count(b"\n") + 1
            raise Error(f"line {line} is not UTF-8") from None
        except tomllib.TOMLDecodeError as error:
            raise Error(f"not valid TOML: {error}") from None
        except RecursionError:
            raise Error("the policy nests too deeply") from None


def _policy(value: Any, place: str) -> Policy:
    with _at(place):
        if isinstance(value, str):
            return Policy(value)
        kind = _kind_of(value, is_inner=bool(place))

    def inner(key: str) -> Policy:
        return _policy(value[key], _join(place, key))

    if kind == "size":
        branches = inner("less"), inner("greater_equal")
        with _at(place):
            return BySize(value["threshold"], *branches)

    place_of_entries = _join(place, f"{kind}s")
    entries = _entries(value[f"{kind}s"], place_of_entries, may_be_list=kind == "name")
    default = inner("default") if "default" in value else None
    with _at(place_of_entries):
        if isinstance(entries, dict) and "default" in entries and default is None:
            raise Error(f"'default' belongs beside 'by', above the table of {kind}s")
        if kind == "role" and isinstance(entries, dict):
            return ByRole(entries, default or Policy())
        return ByName(entries, default)


def _kind_of(table: Any, *, is_inner: bool) -> str:
    if not isinstance(table, dict):
        raise Error(f"expected a recipe in quotes or a table, not {table!r}")
    kind = table.get("by")
    if not isinstance(kind, str) or kind not in _KEYS:
        found = "'by' is missing" if kind is None else f"'by' is {kind!r}"
        hint = " (a name with dots needs quotes)" if is_inner and not kind else ""
        raise Error(f"{found}{hint}; choose from {', '.join(_KEYS)}")
    needed, optional = _KEYS[kind]
    for key in table.keys() - {"by", *needed, *optional}:
        raise Error(f"unknown key {key!r}; choose from {', '.join((*needed, *optional))}")
    for key in needed:
        if key not in table:
            raise Error(f"{key!r} is missing; a policy by {kind} needs {', '.join(needed)}")
    return kind


def _entries(value: Any, place: str, *, may_be_list: bool) -> dict[str, Policy] | list[Policy]:
    if isinstance(value, dict):
        return {key: _policy(item, _join(place, key)) for key, item in value.items()}
    if isinstance(value, list) and may_be_list:
        return [_policy(item, f"{place}[{index}]") for index, item in enumerate(value)]
    raise Error(f"{place}: expected a table, not {value!r}")


def _join(place: str, key: str) -> str:
    quoted = key if re.fullmatch(r"[\w-]+", key) else json.dumps(key, ensure_ascii=False)
    return f"{place}.{quoted}" if place else quoted


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"{place}: {error}" if place else str(error)) from None
