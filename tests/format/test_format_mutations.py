"""Whatever lies under a good checksum, both readers refuse it or both read the same bits."""

import random
from collections import Counter

import pytest

import reference
from forge import sealed
from readers import GOLDEN, LIBRARY, REFERENCE, base_path, contents, files, is_base

MOST_BYTES = 2**24
WORK = 300_000  # for each file, in bytes of packets and hundreds of bytes of tensors


def mutated(data, chance):
    body = bytearray(data[:-8])
    for _ in range(chance.choice([1, 1, 2])):
        at = chance.randrange(4, chance.choice([len(body), min(len(body), 60)]))
        flipped = body[at] ^ 1 << chance.randrange(8)
        changes = [[flipped], [flipped], [flipped], [chance.randrange(256)], [255], [0], [0, 0], []]
        body[at : at + 1] = chance.choice(changes)
    return sealed(bytes(body))


def decoded_bytes(data):
    """Of the tensors that have no slot."""
    try:
        entries = reference.read_packet(data).entries
    except reference.Refused:
        return 0
    return sum(entry.layout.nbytes for entry in entries if entry.layout)


def recipes(data):
    policies = reference.load_sender(data).options.policy.walk()
    return {(policy.tag, policy.recipe) for policy in policies if policy.recipe is not None}


def outcome(reader, suffix, data, base):
    try:
        return contents(reader.read(suffix, data, base))
    except reader.Refused:
        return "refused"


def verdict(path, data, base):
    if decoded_bytes(data) > MOST_BYTES:
        return "too large"
    try:
        wanted = outcome(REFERENCE, path.suffix, data, base)
    except reference.Unspecified:
        return "unspecified"
    is_read = wanted != "refused"
    if is_read and path.suffix == ".sender" and recipes(data) != recipes(path.read_bytes()):
        return "another recipe"  # The reference does not parse them.
    assert outcome(LIBRARY, path.suffix, data, base) == wanted, data.hex()
    return "read" if is_read else "refused"


@pytest.mark.parametrize(
    "path", [path for path in files(GOLDEN) if not is_base(path)], ids=lambda path: path.name
)
def test_the_readers_agree_on_mutants(path):
    data, chance = path.read_bytes(), random.Random(path.name)
    base = REFERENCE.read_file(base_path(path)) if base_path(path).exists() else None
    count = min(WORK // (len(data) + decoded_bytes(data) // 100), 100)
    verdicts = Counter(verdict(path, mutated(data, chance), base) for _ in range(count))
    assert verdicts["read"] + verdicts["refused"] > count / 2
