"""Python's loosely typed arguments to the core's strict ones. The core judges their values."""

import numbers
import operator
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from shoestring import _core
from shoestring._errors import Error
from shoestring._quantities import parse_size

Data: TypeAlias = bytes | bytearray | memoryview | npt.NDArray[np.uint8]
Effort: TypeAlias = Literal["best", "fast"]
Roles: TypeAlias = str | Mapping[str, str] | Mapping[int, str]

_MAX_THREADS = 1024


def pack_options(
    *,
    max_bytes: int | str | None = None,
    ratio: float | None = None,
    bits: float | None = None,
    snr: float | None = None,
    effort: Effort = "best",
    roles: Roles | None = None,
    policy: _core.Policy | None = None,
    threads: int | None = None,
) -> _core.PackOptions:
    """Gathers the arguments that `pack` and `Sender` share, and raises `Error` for a bad one."""
    return _core.PackOptions(
        None if max_bytes is None else size("max_bytes", max_bytes),
        None if ratio is None else real("ratio", ratio),
        None if bits is None else real("bits", bits),
        None if snr is None else real("snr", snr),
        text_of(effort),
        role_names(roles),
        _core.Policy("auto") if policy is None else policy,
        thread_count(threads),
    )


def to_budget(*, max_bytes: int | str | None = None, ratio: float | None = None) -> _core.Budget:
    """Gives a cap, or no budget if both are None. Raises `Error` for a bad one."""
    return _core.Budget(pack_options(max_bytes=max_bytes, ratio=ratio, threads=1))


def role_names(roles: Roles | None) -> str | dict[str, str]:
    """Gives one role for all tensors, or roles by name."""
    if isinstance(roles, Mapping):
        return {text_of(name): text_of(role) for name, role in roles.items()}
    if roles is None or isinstance(roles, str):
        return {} if roles is None else text_of(roles)
    raise Error(f"roles must be one role or a mapping to roles, not {type(roles).__name__}")


def unpack_options(max_decoded_bytes: int | str | None, threads: int | None) -> _core.UnpackOptions:
    """Gathers the arguments that `unpack` and `Aggregator` share."""
    options = _core.UnpackOptions()
    options.threads = thread_count(threads)
    if max_decoded_bytes is not None:
        options.max_decoded_bytes = size("max_decoded_bytes", max_decoded_bytes)
    return options


def thread_count(threads: int | None) -> int:
    """Defaults to the CPUs that this process may use, or to OMP_NUM_THREADS if that is lower."""
    if threads is not None:
        if not isinstance(threads, numbers.Integral) or threads < 1:
            raise Error(f"threads must be a whole number, at least 1, not {threads!r}")
        return min(operator.index(threads), _MAX_THREADS)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cpus, int(limit)) if limit.isdecimal() and int(limit) > 0 else cpus


def count(name: str, value: Any) -> int:
    """Takes a whole number that is not negative."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 0:
        raise Error(f"{name} must be a whole number, at least 0, not {value!r}")
    return min(operator.index(value), 2**63)


def size(name: str, value: Any) -> int:
    """Takes a number of bytes, or text such as "2GB"."""
    try:
        return _byte_count(name, parse_size(value) if isinstance(value, str) else value)
    except Error:
        raise
    except ValueError as error:
        raise Error(f"{name}: {error}") from None


def real(name: str, value: Any) -> float:
    """Takes any one number, a 0-d array or tensor included."""
    number = _plain(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise Error(f"{name} must be a number, not {value!r}")
    try:
        return float(number)
    except OverflowError:
        raise Error(f"{name} is too large") from None


def to_path(name: str, value: Any) -> Path:
    """Takes text, or any object that stands for a path."""
    try:
        return Path(value)
    except TypeError:
        raise Error(f"{name} must be a path, not {type(value).__name__}") from None


def to_bytes(data: Data) -> bytes:
    """Copies a mutable buffer, which could otherwise change between being checked and used."""
    if isinstance(data, bytes):
        return data
    try:
        return memoryview(data).tobytes()  # type: ignore[arg-type]
    except TypeError:
        raise Error(f"expected bytes, not {type(data).__name__}") from None


def to_extras(extras: Mapping[str, Any] | None) -> dict[str, Any]:
    """Turns tuples, and frameworks' scalars and vectors, into Python's own types."""
    if extras is None:
        return {}
    if not isinstance(extras, Mapping):
        raise Error(f"extras must be a mapping from names to values, not {type(extras).__name__}")
    return {
        name: [_plain(item) for item in value] if isinstance(value, list | tuple) else _plain(value)
        for name, value in extras.items()
    }


def dtype_name(dtype: Any) -> str:
    """Takes a dtype of NumPy or torch, or a name."""
    if isinstance(dtype, str) or str(dtype).startswith("torch."):
        return text_of(dtype).removeprefix("torch.")
    try:
        return str(np.dtype(dtype).name)
    except TypeError:
        raise Error(f"{dtype!r} is not a dtype") from None


def text_of(value: object) -> str:
    """Gives text that is valid Unicode, whatever the value."""
    return str(value).encode(errors="backslashreplace").decode()


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _byte_count(name: str, value: Any) -> int:
    number = value if type(value) is int else real(name, value)
    if not 0 <= number < float("inf"):
        raise Error(f"{name} must be finite and not negative, not {value!r}")
    return min(int(number), 2**64 - 1)
