"""Reading a chain of stages from a JSON or CSV file."""

import csv
import dataclasses
import io
import json
import re
from pathlib import Path
from typing import Any

from shoestring import Error
from shoestring._cli.quantities import parse_number
from shoestring._quantities import parse_size
from shoestring.recompute import Chain

_FIELDS = [field.name for field in dataclasses.fields(Chain)]
_FORWARD_FIELDS = ("ftime", "ftmp")  # which the loss has not


def read_profile(path: Path) -> Chain:
    """Goes by the content, and not by the name."""
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise Error("this is not Unicode text; save it as UTF-8") from None
    arrays = _from_json(text) if text.lstrip().startswith(("{", "[")) else _from_csv(text)
    return Chain(*(arrays[name] for name in _FIELDS))


def _from_json(text: str) -> dict[str, Any]:
    try:
        arrays = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Error(f"this is not valid JSON: {error}") from None
    if not isinstance(arrays, dict) or any(name not in arrays for name in _FIELDS):
        raise Error(f"a profile is a JSON object with the lists {', '.join(_FIELDS)}")
    return arrays


def _from_csv(text: str) -> dict[str, Any]:
    """Takes a row for each stage, and a last one for the loss."""
    header, rows = _table_in(text)
    if not rows:
        raise Error("there is no row under the header")
    arrays: dict[str, list[float]] = {name: [] for name in _FIELDS}
    for line, row in rows:
        if any(row[len(header) :]):
            raise Error(f"line {line} has more cells than the header")
        cells = dict(zip(header, row, strict=False))
        for name in _FIELDS:
            cell = cells.get(name, "")
            try:
                if line != rows[-1][0] or name not in _FORWARD_FIELDS:
                    arrays[name].append(_number(name, cell))
                elif cell and _number(name, cell):
                    raise ValueError("the last row is the loss, which has no forward pass")
            except ValueError as error:
                raise Error(f"line {line}, {name}: {error}") from None
    return arrays


def _table_in(text: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Gives the header, and the rows under it that are not empty, with their lines' numbers."""
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text, ""), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
            for _, row in rows:
                header = [cell.lower() for cell in row]
                if all(header.count(name) == 1 for name in _FIELDS):
                    return header, [(line, row) for line, row in rows if any(row)]
        except csv.Error as error:
            raise Error(f"line {reader.line_num}: {error}") from None
    raise Error(f"found no header with each of the columns {', '.join(_FIELDS)} once")


def _number(name: str, cell: str) -> float:
    if name.endswith("time"):
        if "," in cell:
            raise ValueError(f"{cell!r} could be read in two ways; write a point and no commas")
        return parse_number(cell, (), "a time; write it like 0.25, with no unit")
    if re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+\s*(b|bytes?)?", cell, re.IGNORECASE):
        raise ValueError(f"{cell!r} could be read in two ways; write bytes with no point")
    return parse_size(cell)
