"""A DEFLATE stream is put together again from its choices, whatever wrote it."""

import zlib

import numpy as np
import pytest

import shoestring
from samples import normal
from shoestring import _core

CONTENTS = {
    "nothing": b"",
    "floats": normal(0, 30_000).tobytes(),
    "zeros": bytes(200_000),
    "small numbers": np.random.default_rng(0).integers(0, 9, 20_000).tobytes(),
}


def octets(data):
    return np.frombuffer(data, np.uint8)


def deflated(content, level, strategy=zlib.Z_DEFAULT_STRATEGY):
    deflater = zlib.compressobj(level, wbits=-15, strategy=strategy)
    first = deflater.compress(content[:999]) + deflater.flush(zlib.Z_SYNC_FLUSH)
    return first + deflater.compress(content[999:]) + deflater.flush()


@pytest.mark.parametrize("name", CONTENTS)
@pytest.mark.parametrize(
    "settings",
    [(0,), (1,), (6,), (9,), (6, zlib.Z_FIXED), (6, zlib.Z_HUFFMAN_ONLY), (6, zlib.Z_RLE)],
)
def test_a_stream_comes_back(name, settings):
    stream = deflated(CONTENTS[name], *settings)
    choices = _core.strip_literals(octets(stream))
    assert _core.restore_literals(octets(choices), octets(CONTENTS[name])) == stream
    with pytest.raises(shoestring.CorruptPacket):
        _core.restore_literals(octets(choices), octets(CONTENTS[name] + b"x"))
    for damaged in (stream[:-1], stream + b"\0"):
        with pytest.raises(shoestring.CorruptPacket):
            _core.strip_literals(octets(damaged))
