"""What a torch module's `get_extra_state` gives, as a tensor of opaque bytes and back.

It is never pickled. docs/format.md describes the bytes.
"""

import io
import json
import sys
from collections import OrderedDict
from typing import Any

import numpy as np
import numpy.typing as npt

from shoestring import _core
from shoestring._errors import CorruptPacket, Unsupported
from shoestring._views import OPAQUE, dtype_name, is_torch, numpy_dtype, to_numpy, to_torch

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict}
_BINARIES: dict[str, Any] = {"bytes": bytes, "bytearray": bytearray, "stream": io.BytesIO}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS | _BINARIES).items()}


def is_opaque(name: str, value: Any) -> bool:
    """Says whether this item of a state dict is extra state that is no array."""
    return name.endswith("_extra_state") and not _is_array(value) and _core.is_extra_state(name)


def encode(value: Any) -> npt.NDArray[Any]:
    """Takes None, numbers, text, bytes, streams and arrays, in any lists, tuples and dicts."""
    pieces: list[bytes] = []

    def attach(piece: bytes) -> int:
        pieces.append(piece)
        return len(piece)

    def node(item: Any) -> Any:
        tag = _TAGS.get(type(item), "")
        if item is None or type(item) in (bool, int, float, str):
            return item
        if tag in _SEQUENCES:
            return [tag, *map(node, item)]
        if tag in _MAPPINGS:
            return [tag, *([node(key), node(each)] for key, each in item.items())]
        if tag == "stream":
            return [tag, attach(item.getvalue()), item.tell()]
        if tag in _BINARIES:
            return [tag, attach(bytes(item))]
        if _is_array(item):
            array = to_numpy("within it", item)
            tag = "tensor" if is_torch(item) else "scalar" if np.isscalar(item) else "array"
            return [tag, attach(array.tobytes()), dtype_name(array.dtype), array.shape]
        if "torch" in sys.modules and isinstance(item, sys.modules["torch"].dtype):
            return ["dtype", str(item).removeprefix("torch.")]
        raise Unsupported(
            f"holds a {type(item).__name__}, which only a pickle could carry; have get_extra_state "
            "give tensors, bytes or plain values"
        )

    try:
        line = json.dumps(node(value), separators=(",", ":")).encode()
    except RecursionError:
        raise Unsupported("holds itself, or is nested too deeply") from None
    return np.frombuffer(b"".join([line, b"\n", *pieces]), numpy_dtype(OPAQUE))


def decode(array: npt.NDArray[Any]) -> Any:
    """Undoes `encode`. Takes untrusted bytes."""
    data = io.BytesIO(array.tobytes())
    try:
        return _build(json.loads(data.readline()), data)
    except Unsupported:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise CorruptPacket("a layer's extra state in the packet is malformed") from None


def _build(node: Any, data: io.BytesIO) -> Any:
    if not isinstance(node, list):
        return node
    tag, *rest = node
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](_build(each, data) for each in rest)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]((_build(key, data), _build(each, data)) for key, each in rest)
    if tag == "dtype":
        return to_torch(np.empty(0, _known_dtype(rest[0]))).dtype
    piece = data.read(rest[0])
    if len(piece) != rest[0]:
        raise ValueError
    if tag in _BINARIES:
        value = _BINARIES[tag](piece)
        if tag == "stream":
            value.seek(rest[1])
        return value
    array = np.frombuffer(piece, _known_dtype(rest[1])).reshape(rest[2]).copy()
    return to_torch(array) if tag == "tensor" else {"scalar": array[()], "array": array}[tag]


def _known_dtype(name: str) -> np.dtype[Any]:
    if name == OPAQUE or not _core.is_dtype(name):
        raise ValueError
    return numpy_dtype(name)


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "__dlpack__")
