"""hivemind's messages and adaptive policies."""

import numpy as np

import shoestring
from shoestring import _core
from shoestring._arrays import Destination, to_core
from vectors import CODECS, assert_identical, each


def array_of(case, field):
    wide = case["dtype"] if "float" not in case["dtype"] or "64" in case["dtype"] else np.float32
    return np.array(case[field], wide).astype(case["dtype"]).reshape(case["shape"])


def split(message):
    """A message's buffer, and all its other bytes."""
    size = 0
    for end, byte in enumerate(message[1:], start=2):
        size |= (byte & 127) << (7 * (end - 2))
        if byte < 128:
            return message[end : end + size], message[:end] + message[end + size :]
    raise ValueError("there is no buffer")


@each("hivemind_wire")
def test_a_message_is_read(case):
    (found,) = Destination(None, None)(_core.from_hivemind(bytes.fromhex(case["message"])))
    assert_identical(found, array_of(case, "decoded"))


@each("hivemind_wire")
def test_a_message_is_written(case):
    array, recorded = array_of(case, "input"), bytes.fromhex(case["message"])
    widens = case.get("bfloat16_as_float32", True)
    message = _core.to_hivemind(
        to_core([array]), CODECS[case["codec"]], case["requires_grad"], widens
    )
    if case["codec"] in ("NONE", "FLOAT16"):
        assert message == recorded
        return

    (found, our_rest), (wanted, their_rest) = split(message), split(recorded)
    assert (len(found), our_rest) == (len(wanted), their_rest)
    magnitudes, count = np.abs(array.astype(np.float64)), array.size
    if case["codec"] == "MEANSTD_16BIT":
        halves = (np.frombuffer(x, np.float16, count).astype(float) for x in (found, wanted))
        np.testing.assert_allclose(*halves, 1e-3, 1e-5)
        ours, theirs = (np.frombuffer(x[2 * count :], np.float32) for x in (found, wanted))
        assert (np.abs(ours - theirs) <= 1e-6 * np.tile(magnitudes.max(-1).ravel(), 2)).all()
    else:
        assert (found[:8], found[-count:]) == (wanted[:8], wanted[-count:])
        codebooks = (np.frombuffer(x[8:-count], np.float32) for x in (found, wanted))
        np.testing.assert_allclose(*codebooks, 0, 1e-6 * magnitudes.max())


def recipe_of(codec):
    return "raw" if codec == "NONE" else f"{CODECS[codec]}(upstream)"


def policy_of(fields):
    if isinstance(fields, str):
        return shoestring.Policy(recipe_of(fields))
    if fields["type"] == "size":
        branches = (policy_of(fields[key]) for key in ("less", "greater_equal"))
        return shoestring.BySize(fields["threshold"], *branches)
    if fields["type"] == "role":
        roles = {key: policy_of(value) for key, value in fields.items() if key != "type"}
        return shoestring.ByRole(**{"default": "raw", **roles})
    if "list" in fields:
        return shoestring.ByName([*map(policy_of, fields["list"])])
    return shoestring.ByName({key: policy_of(value) for key, value in fields["map"].items()})


@each("adaptive_policy")
def test_a_policy_chooses_the_same(case):
    policy = policy_of(case["policy"])
    assert case["queries"]
    for query in case["queries"]:
        role = None if query["role"] == "UNSPECIFIED" else query["role"].lower()
        choice = policy.choose(query["key"], query["shape"], query["dtype"], role)
        assert choice == (recipe_of(query["codec"]), query["ratio"]), query
