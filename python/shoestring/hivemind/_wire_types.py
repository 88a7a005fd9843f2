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
        """Writes the message that hivemind's class of this name would write.

        What the type cannot hold, such as integers or a NaN, is sent as `NONE`.

        Args:
            tensor: A tensor, or a part of one.
            info: Ignored.
            allow_inplace: Ignored, since the tensor is never written to.

        Returns:
            hivemind's message.
        """
        tensors, flags = to_core([tensor]), (tensor.requires_grad, base.USE_LEGACY_BFLOAT16)
        try:  # hivemind cannot read a scalar in every type.
            message = _core.to_hivemind(tensors, self._codec if tensor.ndim else "raw", *flags)
        except NonFinite:
            message = _core.to_hivemind(tensors, "raw", *flags)
        return runtime_pb2.Tensor.FromString(message)

    def extract(self, serialized_tensor: runtime_pb2.Tensor) -> torch.Tensor:
        """Reads a message.

        Args:
            serialized_tensor: A message of any of hivemind's six types.

        Returns:
            The tensor.
        """
        tensors = _core.from_hivemind(serialized_tensor.SerializeToString())
        return Destination(None, "torch")(tensors)[0]

    def __repr__(self) -> str:
        return f"shoestring.hivemind.{type(self).__name__}()"


class NoCompression(_WireType, compression.NoCompression):
    """hivemind's type `NONE`, which sends the values themselves.

    Examples:
        >>> import shoestring.hivemind, torch
        >>> from hivemind.compression import CompressionInfo
        >>> codec, tensor = shoestring.hivemind.NoCompression(), torch.randn(100, 1000)
        >>> message = codec.compress(tensor, CompressionInfo.from_tensor(tensor))
        >>> round(len(message.buffer) / tensor.numel())  # bytes a value
        4
        >>> codec.extract(message).shape
        torch.Size([100, 1000])
    """

    _codec = "raw"


class Float16Compression(_WireType, compression.Float16Compression):
    """hivemind's type `FLOAT16`, which sends float16 and saturates at 65504.

    Examples:
        >>> import shoestring.hivemind, torch
        >>> from hivemind.compression import CompressionInfo
        >>> codec, tensor = shoestring.hivemind.Float16Compression(), torch.randn(100, 1000)
        >>> message = codec.compress(tensor, CompressionInfo.from_tensor(tensor))
        >>> round(len(message.buffer) / tensor.numel())  # bytes a value
        2
        >>> codec.extract(message).shape
        torch.Size([100, 1000])
    """

    _codec = "fp16"


class ScaledFloat16Compression(_WireType, compression.ScaledFloat16Compression):
    """hivemind's type `MEANSTD_16BIT`, which standardises each row and sends it as float16.

    Examples:
        >>> import shoestring.hivemind, torch
        >>> from hivemind.compression import CompressionInfo
        >>> codec, tensor = shoestring.hivemind.ScaledFloat16Compression(), torch.randn(100, 1000)
        >>> message = codec.compress(tensor, CompressionInfo.from_tensor(tensor))
        >>> round(len(message.buffer) / tensor.numel())  # bytes a value
        2
        >>> codec.extract(message).shape
        torch.Size([100, 1000])
    """

    _codec = "meanstd16"


class Uniform8BitQuantization(_WireType, compression.Uniform8BitQuantization):
    """hivemind's type `UNIFORM_8BIT`: even levels within three standard deviations of the mean.

    Examples:
        >>> import shoestring.hivemind, torch
        >>> from hivemind.compression import CompressionInfo
        >>> codec, tensor = shoestring.hivemind.Uniform8BitQuantization(), torch.randn(100, 1000)
        >>> message = codec.compress(tensor, CompressionInfo.from_tensor(tensor))
        >>> round(len(message.buffer) / tensor.numel())  # bytes a value
        1
        >>> codec.extract(message).shape
        torch.Size([100, 1000])
    """

    _codec = "uniform8"


class Quantile8BitQuantization(_WireType, compression.Quantile8BitQuantization):
    """hivemind's type `QUANTILE_8BIT`, which sorts values into 256 buckets by their quantiles.

    Examples:
        >>> import shoestring.hivemind, torch
        >>> from hivemind.compression import CompressionInfo
        >>> codec, tensor = shoestring.hivemind.Quantile8BitQuantization(), torch.randn(100, 1000)
        >>> message = codec.compress(tensor, CompressionInfo.from_tensor(tensor))
        >>> round(len(message.buffer) / tensor.numel())  # bytes a value
        1
        >>> codec.extract(message).shape
        torch.Size([100, 1000])
    """

    _codec = "quantile8"


class BlockwiseQuantization(_WireType, compression.BlockwiseQuantization):
    """hivemind's type `BLOCKWISE_8BIT`, which scales blocks apart. It needs no bitsandbytes.

    Examples:
        >>> import shoestring.hivemind, torch
        >>> from hivemind.compression import CompressionInfo
        >>> codec, tensor = shoestring.hivemind.BlockwiseQuantization(), torch.randn(100, 1000)
        >>> message = codec.compress(tensor, CompressionInfo.from_tensor(tensor))
        >>> round(len(message.buffer) / tensor.numel())  # bytes a value
        1
        >>> codec.extract(message).shape
        torch.Size([100, 1000])
    """

    _codec = "blockwise8"


def register() -> None:
    """Makes hivemind read messages, and write its replies, with shoestring's faster classes.

    Without this, hivemind uses the `compression` that you give it only for a peer's own values.
    Call it before any averager starts: averagers are forked processes, which a later call does not
    reach.

    Examples:
        >>> import shoestring.hivemind, torch
        >>> from hivemind.compression import deserialize_torch_tensor, serialize_torch_tensor
        >>> shoestring.hivemind.register()
        >>> deserialize_torch_tensor(serialize_torch_tensor(torch.ones(2)))
        tensor([1., 1.])
    """
    for kind in _WireType.__subclasses__():
        name = runtime_pb2.CompressionType.Name(kind.compression_type)
        serialization._BASE_COMPRESSION_TYPES[name] = kind()
