"""A packet describes and defends itself."""

import numpy as np
import pytest
import torch

import shoestring
from samples import assert_same_bits, model_pair, normal


def test_inspect_lists_what_is_there():
    new, old = model_pair()
    data = shoestring.pack(new, old, ratio=100, roles={"fc.bias": "gradient"})
    info = shoestring.inspect(data, old)
    assert (info.nbytes, info.base_fingerprint) == (len(data), shoestring.fingerprint(old))
    assert [(e.name, e.dtype, e.shape) for e in info.entries] == [
        (name, array.dtype.name, array.shape) for name, array in new.items()
    ]
    assert [(e.role, e.codec) for e in info.entries] == [
        ("parameter", "auto"),
        ("gradient", "auto"),
        ("parameter", "auto"),
        ("buffer", "relative"),
        ("buffer", "relative"),
        ("buffer", "lossless"),
    ]
    assert len(data) - sum(entry.nbytes for entry in info.entries) == 26

    blind = shoestring.inspect(data).entries
    assert {(e.name, e.dtype, e.shape) for e in blind} == {(None, None, None)}
    assert [e.nbytes for e in blind] == [e.nbytes for e in info.entries]


def test_extras_are_exact_and_keep_their_types():
    extras = {
        "loss": 0.1,
        "whole": 2.0,
        "low": -(2**63),
        "high": 2**63 - 1,
        "flag": True,
        "né\0": "te\0xt 👟",
        "none": [],
        "mixed": [1, 1.0, False, "", float("inf"), -0.0],
    }
    found = shoestring.inspect(shoestring.pack({}, extras=extras)).extras
    assert repr(found) == repr(extras)


def test_extras_take_frameworks_scalars():
    extras = {"a": np.float32(0.5), "b": torch.tensor(3), "c": (np.True_, 2), "d": np.arange(2)}
    found = shoestring.inspect(shoestring.pack({}, extras=extras)).extras
    assert repr(found) == repr({"a": 0.5, "b": 3, "c": [True, 2], "d": [0, 1]})


@pytest.mark.parametrize("value", [None, b"x", 2**63, [[1]], {"a": 1}, 1j, "\ud800"])
def test_other_extras_are_refused_by_name(value):
    with pytest.raises(shoestring.Unsupported, match="extra 'odd'"):
        shoestring.pack({}, extras={"odd": value})


def test_cut_flipped_and_foreign_bytes_are_corrupt():
    new, old = model_pair()
    data = shoestring.pack(new, old, max_bytes=300)
    total = shoestring.Aggregator(old)
    total.add(data)
    before = total.finish()

    damaged = [data[:length] for length in range(len(data))]
    damaged += [data[:i] + bytes([data[i] ^ 1 << i % 8]) + data[i + 1 :] for i in range(len(data))]
    damaged += [data + b"\0", b"PK\3\4" * 50, shoestring.Sender().save()]
    for bad in damaged:
        for read in (shoestring.unpack, shoestring.inspect):
            with pytest.raises(shoestring.CorruptPacket):
                read(bad, old)
        with pytest.raises(shoestring.CorruptPacket):
            total.add(bad)
    assert_same_bits(total.finish(), before)


def test_a_wrong_base_says_how_it_is_wrong():
    new, old = model_pair()
    data = shoestring.pack(new, old, ratio=100)
    nudged = old | {"fc.bias": np.nextafter(old["fc.bias"], np.float32(1))}
    for base, cause in [
        (None, "needs a base"),
        (nudged, "values"),
        (old | {"more": np.ones(1)}, "names, dtypes or shapes"),
        (old | {"fc.bias": old["fc.bias"].reshape(2, -1)}, "names, dtypes or shapes"),
        (list(old.values()), "names, dtypes or shapes"),
    ]:
        with pytest.raises(shoestring.WrongBase, match=cause):
            shoestring.unpack(data, base)
        with pytest.raises(shoestring.WrongBase, match=cause):
            shoestring.Aggregator(base).add(data)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"other": np.ones(3)}, "unknown name: tensor 'other'"),
        ({"w": np.ones(4)}, r"wrong shape: tensor 'w' is float64 \(4,\), but float64 \(3,\)"),
        ({"w": np.ones(3, np.float32)}, "wrong dtype: tensor 'w'"),
        ([np.ones(3)], "a list"),
    ],
)
def test_tensors_that_do_not_fit_the_base_are_named(tensors, cause):
    base = {"w": np.zeros(3)}
    with pytest.raises(shoestring.WrongBase, match=cause):
        shoestring.pack(tensors, base)
    with pytest.raises(shoestring.WrongBase, match=cause):
        shoestring.Aggregator(base).add(shoestring.pack(tensors))


def test_a_role_for_no_tensor_is_a_mistake():
    with pytest.raises(shoestring.Error, match="roles mentions 'typo'"):
        shoestring.pack({"w": np.ones(3)}, roles={"typo": "buffer"})


def test_the_limit_on_decoded_bytes_is_adjustable():
    data = shoestring.pack({"w": np.zeros(1000, np.float32)})
    assert shoestring.unpack(data, max_decoded_bytes=4000)["w"].size == 1000
    with pytest.raises(shoestring.Unsupported, match="max_decoded_bytes"):
        shoestring.unpack(data, max_decoded_bytes=3999)


def test_packets_may_come_in_any_buffer():
    new = {"w": normal(0, 9)}
    data = shoestring.pack(new)
    for buffer in (bytearray(data), memoryview(data), np.frombuffer(data, np.uint8)):
        assert_same_bits(shoestring.unpack(buffer), new)
    with pytest.raises(shoestring.Error, match="expected bytes, not str"):
        shoestring.unpack("update.shoe")


def test_a_fingerprint_covers_content_and_nothing_else():
    a, b = normal(0, 600, 500), normal(1, 6)
    same = [{"a": a, "b": b}, {"b": b, "a": np.asfortranarray(a)}, {"a": torch.tensor(a), "b": b}]
    other = [{"a": a}, {"a": a, "c": b}, {"a": a, "b": b.view(np.int32)}, {"a": -a, "b": b}, [a, b]]
    assert len({shoestring.fingerprint(model) for model in same}) == 1
    assert len({shoestring.fingerprint(model) for model in same + other}) == 1 + len(other)
