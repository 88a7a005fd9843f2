"""The limits of docs/reference/limits.md, as a Python user meets them."""

import numpy as np
import pytest

import shoestring
from programs import run_program


def test_a_name_may_have_4096_bytes():
    longest = {"é" * 2048: np.ones(2)}
    sender = shoestring.Sender()
    assert shoestring.unpack(sender.pack(longest)).keys() == longest.keys()
    assert shoestring.Sender.load(sender.save()).save() == sender.save()
    with pytest.raises(shoestring.Error, match="name of over 4096 bytes"):
        shoestring.pack({"é" * 2048 + "x": np.ones(2)})


def test_a_cap_that_just_fits_takes_a_low_rank_packet():
    random = np.random.default_rng(0)
    matrix = random.standard_normal((300, 40)) @ random.standard_normal((40, 300))
    data = shoestring.pack([matrix], ratio=30)
    assert shoestring.inspect(data).entries[0].codec == "lowrank"
    assert shoestring.unpack(data, max_decoded_bytes=matrix.nbytes)[0].shape == matrix.shape


def test_huge_claims_are_refused_within_little_memory_and_work():
    run_program("""
        import resource, struct, psutil, pytest, xxhash, shoestring

        def packet(length, entry):
            axis = bytes(length >> shift & 127 | 128 * (shift < 21) for shift in (0, 7, 14, 21))
            body = b"SHOE\\x01\\x02\\x00\\x01" + b"\\x00\\x02" + 2 * axis + entry
            return body + struct.pack("<Q", xxhash.xxh3_64_intdigest(body))

        room = psutil.Process().memory_info().vms + 50_000_000
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        for data, cause in [
            (packet(2**27, b"\\x10\\x00"), "would take"),
            (packet(40_000, b"\\x40\\x03\\x02\\xfe\\xc0"), "multiplications"),
        ]:
            for read in (shoestring.unpack, shoestring.Aggregator().add):
                with pytest.raises(shoestring.Unsupported, match=cause):
                    read(data)
    """)


def test_new_extras_cannot_grow_an_aggregator_for_ever():
    def packet(name, value):
        return shoestring.pack([np.full(2, value)], extras={name * 20_000_000: 1})

    total = shoestring.Aggregator()
    total.add(packet("a", 1.0))
    total.add(packet("b", 3.0))
    assert total.finish()[0].tolist() == [2, 2]
    assert [name[0] for name in total.extras] == ["a"]


def test_a_policy_may_have_64_above_it_even_if_it_is_empty():
    policy = shoestring.ByName({})
    for _ in range(64):
        policy = shoestring.ByRole(default=policy)
    saved = shoestring.Sender(policy=policy).save()
    assert shoestring.Sender.load(saved).save() == saved
    with pytest.raises(shoestring.Error, match="at most 64 deep"):
        shoestring.ByRole(default=policy)


def test_a_hundred_thousand_tiny_tensors():
    rows = np.random.default_rng(0).standard_normal((100_000, 2, 2), np.float32)
    model = {f"layer.{i}": row for i, row in enumerate(rows)}
    total = shoestring.Aggregator()
    total.add(shoestring.pack(model))
    np.testing.assert_array_equal(np.stack([*total.finish().values()]), rows)
