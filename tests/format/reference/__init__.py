"""A slow decoder that is written from docs/format.md alone, and shares no code with the library.

Tensors are a dict or a list of NumPy arrays. Names follow the specification's.
"""

from .errors import Corrupt, Refused, Unspecified, Unsupported, WrongBase
from .packet import bind, read_packet, unpack
from .states import load_publisher, load_sender, reclaim
from .tensors import fingerprint

__all__ = [
    "Corrupt",
    "Refused",
    "Unspecified",
    "Unsupported",
    "WrongBase",
    "bind",
    "fingerprint",
    "load_publisher",
    "load_sender",
    "read_packet",
    "reclaim",
    "unpack",
]
