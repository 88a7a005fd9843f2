"""NNCodec's DeepCABAC, the coder of ISO/IEC 15938-17, with one step for all tensors.

It is called below NNCodec's container, so its bytes are payload alone, and its time has no Python.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from nncodec.extensions import deepCABAC

from rivals.coded import Coded, Encode
from shoestring._demo.network import Weights

# NNCodec's defaults. A quantization parameter, qp, counts the step in quarter octaves.
_QP_DENSITY = 2
_UNARY_LENGTH = 10
_TRELLIS = 1
_NO_HISTORY = (deepCABAC.HdspMode.AlwaysOff, np.zeros(2, np.int8))


def encode(update: Weights, qp: int, rate_weight: float = 0) -> Coded:
    """Codes with trellis quantization, which minds the bits too if `rate_weight` is above 0."""
    streams = {}
    for name, array in update.items():
        levels = np.zeros(array.shape, np.int32)
        coder = deepCABAC.Encoder()
        coder.initCtxModels(_UNARY_LENGTH, 0)
        coder.quantLayer(array, levels, _TRELLIS, _QP_DENSITY, qp, rate_weight, _UNARY_LENGTH, 0, 0)
        coder.initCtxModels(_UNARY_LENGTH + 1, 1)
        no_skips = np.zeros(len(array), np.int32)
        coder.encodeLayer(levels, _TRELLIS, 0, 0, 0, 0, no_skips, *_NO_HISTORY, 0, 0)
        streams[name] = coder.finish()

    def decode() -> Weights:
        arrays = {}
        for name, stream in streams.items():
            levels = np.zeros(update[name].shape, np.int32)
            arrays[name] = np.zeros(levels.shape, np.float32)
            coder = deepCABAC.Decoder()
            coder.setStream(stream)
            coder.initCtxModels(_UNARY_LENGTH + 1)
            coder.decodeLayer(levels, _TRELLIS, 0, 0, 0, *_NO_HISTORY, 0, 0)
            coder.dequantLayer(arrays[name], levels, _QP_DENSITY, qp, 0)
        return arrays

    return Coded(sum(map(len, streams.values())), decode)


def sweep(update: Weights, rate_weight: float = 0) -> Iterator[Encode]:
    """Starts where one value in 5,000 would be left. Bytes rise steeply from there, so the step
    falls by half octaves at first, and then by whole ones."""
    coarsest = _qp_keeping(update, 2e-4)
    falls = [*range(0, 12, 2), *range(12, 80, 4)]
    return (partial(encode, update, coarsest - fall, rate_weight) for fall in falls)


def nearest(update: Weights, nbytes: int) -> Encode:
    """Gives the finest default setting that takes at most `nbytes`."""
    qp = _qp_keeping(update, 2e-3)
    for stride in (4, 2, 1):
        while encode(update, qp - stride).nbytes <= nbytes:
            qp -= stride
    return partial(encode, update, qp)


def _qp_keeping(update: Weights, share: float) -> int:
    sample = np.concatenate([np.abs(array.ravel()[::7]) for array in update.values()])
    return round(4 * math.log2(np.quantile(sample, 1 - share)))
