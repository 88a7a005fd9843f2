"""Codecs for hivemind: its own six, and a budgeted one for peers that all have shoestring."""

import importlib.util

if importlib.util.find_spec("hivemind") is None:
    raise ModuleNotFoundError("shoestring.hivemind needs hivemind", name="hivemind")

from shoestring.hivemind._budgeted import BudgetedCompression
from shoestring.hivemind._wire_types import (
    BlockwiseQuantization,
    Float16Compression,
    NoCompression,
    Quantile8BitQuantization,
    ScaledFloat16Compression,
    Uniform8BitQuantization,
    register,
)

__all__ = [
    "BlockwiseQuantization",
    "BudgetedCompression",
    "Float16Compression",
    "NoCompression",
    "Quantile8BitQuantization",
    "ScaledFloat16Compression",
    "Uniform8BitQuantization",
    "register",
]
