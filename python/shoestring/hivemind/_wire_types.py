"""hivemind's six wire types, written and read by the core.

Each class inherits its estimate of its ratio. Peers cut tensors into parts by it, so it must be
hivemind's to the last bit.
"""

import torch
from hivemind import compression
from hivemind.compression import CompressionInfo, base, serialization
from hivemind.proto import runtime_pb2

from shoestring import NonFinite, _core
from shoestring._arrays import Destination, to_core


class _WireType(compression.CompressionBase):
    _codec: str

    def compress(
        self, tensor: torch.Tensor, info: CompressionInfo, allow_inplace: bool = False
    ) -> runtime_pb2.Tensor:
        """Never writes to the tensor. What the type cannot hold, a NaN too, is sent as NONE."""
        tensors, flags = to_core([tensor]), (tensor.requires_grad, base.USE_LEGACY_BFLOAT16)
        try:  # hivemind cannot read a scalar in every type.
            message = _core.to_hivemind(tensors, self._codec if tensor.ndim else "raw", *flags)
        except NonFinite:
            message = _core.to_hivemind(tensors, "raw", *flags)
        return runtime_pb2.Tensor.FromString(message)

    def extract(self, serialized_tensor: runtime_pb2.Tensor) -> torch.Tensor:
        """Reads any of the six types."""
        tensors = _core.from_hivemind(serialized_tensor.SerializeToString())
        return Destination(None, "torch")(tensors)[0]

    def __repr__(self) -> str:
        return f"shoestring.hivemind.{type(self).__name__}()"


class NoCompression(_WireType, compression.NoCompression):
    """NONE: the values themselves."""

    _codec = "raw"


class Float16Compression(_WireType, compression.Float16Compression):
    """FLOAT16, which saturates at 65504."""

    _codec = "fp16"


class ScaledFloat16Compression(_WireType, compression.ScaledFloat16Compression):
    """MEANSTD_16BIT: each row standardised, as float16."""

    _codec = "meanstd16"


class Uniform8BitQuantization(_WireType, compression.Uniform8BitQuantization):
    """UNIFORM_8BIT: even levels over three deviations either side of the mean."""

    _codec = "uniform8"


class Quantile8BitQuantization(_WireType, compression.Quantile8BitQuantization):
    """QUANTILE_8BIT: buckets by quantiles."""

    _codec = "quantile8"


class BlockwiseQuantization(_WireType, compression.BlockwiseQuantization):
    """BLOCKWISE_8BIT, with no need of bitsandbytes."""

    _codec = "blockwise8"


def register() -> None:
    """Makes hivemind also read, and write its replies, with these classes. Call it first of all.

    hivemind uses the `compression` that it is given only for a peer's own values. Its averagers are
    forked processes, which a later call does not reach.
    """
    for kind in _WireType.__subclasses__():
        name = runtime_pb2.CompressionType.Name(kind.compression_type)
        serialization._BASE_COMPRESSION_TYPES[name] = kind()
