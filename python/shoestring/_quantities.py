"""Numbers with units as people type them, such as "1.5 MiB"."""

import re
from decimal import Decimal

_QUANTITY = re.compile(
    r"\s*(?P<number>[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?|\d[\d_]*\.?\d*|\.\d+)"
    r"(?:e[-+]?\d{1,2})?)\s*(?P<unit>[^\d\s,.]*|:1)\s*"
)
BYTE_UNITS = dict.fromkeys(("", "b", "byte", "bytes"), 1) | {
    prefix + ending: size**power
    for power, prefix in enumerate("kmgt", start=1)
    for ending, size in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


def parse_size(text: str) -> int:
    """Reads "50kB" or "1.5 MiB". kB and MB are powers of 1000, KiB and MiB of 1024."""
    number, unit = split_quantity(text)
    if number is None or number < 0 or unit not in BYTE_UNITS:
        raise ValueError(f"{text!r} is not a size; write it like 8000, 50kB or 1.5MiB")
    return int(number * BYTE_UNITS[unit])


def split_quantity(text: str) -> tuple[Decimal | None, str]:
    """Gives the number and its unit in lower case. The number is None if the text has none."""
    match = _QUANTITY.fullmatch(text.lower())
    if match is None:
        return None, ""
    return Decimal(re.sub("[,_]", "", match["number"])), match["unit"]
