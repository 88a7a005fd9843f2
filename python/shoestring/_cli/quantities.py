"""Budgets as people type them in flags, and sizes as they like to read them."""

from dataclasses import dataclass

from shoestring._quantities import BYTE_UNITS, parse_size, split_quantity

_TIMES = ("x", "×", ":1")


@dataclass(frozen=True)
class Ratio:
    """A size given relative to the input's."""

    times: float


def parse_number(text: str, units: tuple[str, ...], expected: str) -> float:
    """Reads a number with one of these units or none. An error says that it is not `expected`."""
    number, unit = split_quantity(text)
    if number is None or unit not in ("", *units):
        raise ValueError(f"{text!r} is not {expected}")
    return float(number)


def parse_cap(text: str) -> int | Ratio:
    """Reads a size, or a ratio that ends in "x"."""
    return Ratio(parse_ratio(text)) if split_quantity(text)[1] in _TIMES else parse_size(text)


def parse_ratio(text: str) -> float:
    """Reads "100" or "100x"."""
    ratio = parse_number(text, _TIMES, "a ratio; write it like 100 or 100x")
    if ratio <= 0:
        raise ValueError(f"a ratio must be above 0, not {text!r}")
    return ratio


def parse_bits(text: str) -> float:
    """Reads "0.5" or "2 bits"."""
    return parse_number(text, ("bit", "bits"), "a number of bits; write it like 2 or 0.25")


def parse_decibels(text: str) -> float:
    """Reads "20" or "20dB"."""
    return parse_number(text, ("db",), "a level; write it like 20 or 20dB")


def join_units(arguments: list[str]) -> list[str]:
    """Puts together what the shell has split, as in `--max-bytes 1.5 MiB`."""
    joined: list[str] = []
    for argument in arguments:
        is_unit = argument.lower() in (*BYTE_UNITS, *_TIMES, "db", "bit", "bits")
        option, _, value = " ".join(joined[-2:]).replace("=", " ").rpartition(" ")
        takes_unit = option.endswith(("-bytes", "--budget", "--ratio", "--bits", "--snr"))
        if is_unit and takes_unit and split_quantity(value)[0] is not None:
            joined[-1] += argument
        else:
            joined.append(argument)
    return joined


def format_size(nbytes: float) -> str:
    """Gives three digits and a decimal unit."""
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"


def format_ratio(whole: float, part: float) -> str:
    """Says how many times smaller the part is."""
    ratio = whole / part
    return f"{ratio:,.0f}x" if ratio >= 99.5 else f"{ratio:.3g}x"


def format_shape(shape: tuple[int, ...]) -> str:
    """Gives "200x300", or "scalar"."""
    return "x".join(map(str, shape)) or "scalar"
