"""Files that were once written must decode to the same bits for ever."""

import re
from pathlib import Path

import numpy as np
import pytest

import cases
import forge
import reference
import shoestring
from readers import GOLDEN, LIBRARY, READERS, REFERENCE, base_path, contents, files, is_base, pins
from reference.packet import CODECS, RIM

SPECIFICATION = Path(__file__).parents[2] / "docs/format.md"
PACKETS = [path for path in files(GOLDEN, [".shoe"]) if not is_base(path)]


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


def base_of(path):
    return LIBRARY.read_file(base_path(path)) if base_path(path).exists() else None


def by_name(tensors):
    return tensors if isinstance(tensors, dict) else {str(i): x for i, x in enumerate(tensors)}


def library_knows(codec):
    try:
        shoestring.unpack(forge.packet(forge.layout(1) + forge.varint(16 * codec) + b"\0", flags=2))
    except shoestring.Error as error:
        return not isinstance(error, shoestring.Unsupported)
    return True


def test_every_file_is_pinned_and_every_case_recorded():
    assert list(pins()) == [path.name for path in files(GOLDEN)]
    assert set(cases.CASES) <= set(pins())


@each(files(GOLDEN))
@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_a_file_gives_its_pinned_bits(reader, path):
    assert reader.fingerprint(reader.read_file(path)) == pins()[path.name]


@each(PACKETS)
def test_a_packet_is_described_alike(path):
    data, base = path.read_bytes(), base_of(path)
    packet = reference.bind(reference.read_packet(data), base)
    info = shoestring.inspect(data, base=base)
    entries = [entry for entry in packet.entries if not entry.features & RIM]
    assert info.extras == packet.extras
    assert [(x.name, x.shape, x.role) for x in info.entries] == [
        (x.name, (x.whole or x.layout).shape, x.role) for x in entries
    ]
    for found, entry in zip(info.entries, entries, strict=True):
        assert entry.codec in found.codec


def test_extras_keep_their_types():
    extras = shoestring.inspect((GOLDEN / "raw-header.shoe").read_bytes()).extras
    assert repr(extras) == repr(cases.EXTRAS)


def test_every_codec_has_a_golden_file_and_a_section():
    known = [number for number in range(256) if library_knows(number)]
    assert known == list(range(len(CODECS)))
    text = SPECIFICATION.read_text()
    for number, codec in enumerate(CODECS):
        assert re.search(rf"\b{number}[:,]? [`*]{codec}[`*]", text), codec
        paths = [path for path in PACKETS if path.stem.partition("-")[0] == codec]
        packets = [reference.read_packet(path.read_bytes()) for path in paths]
        assert codec in {entry.codec for packet in packets for entry in packet.entries}


@each(files(GOLDEN, [".sender"]))
def test_a_sender_goes_on_paying_what_it_owes(path):
    before = reference.load_sender(path.read_bytes())
    sender = shoestring.Sender.load(path.read_bytes())
    zeros = {name: np.zeros(x.layout.shape, x.layout.dtype) for name, x in before.residuals.items()}
    tensors = list(zeros.values()) if "0" in zeros else zeros
    sent = by_name(reference.unpack(sender.pack(tensors, base=tensors), tensors))

    after = reference.load_sender(sender.save())
    assert after.options == before.options
    assert after.receipts[:-1] == before.receipts
    for name, residual in before.residuals.items():
        paid = reference.tensors.values_of(sent[name]).astype(np.float64)
        np.testing.assert_allclose(paid + after.residuals[name].values, residual.values, atol=1e-6)
    assert any(array.any() for array in sent.values()) or not before.residuals


@each(files(GOLDEN, [".publisher"]))
def test_a_publisher_goes_on_publishing(path):
    saved = reference.load_publisher(path.read_bytes())
    publisher = shoestring.Publisher.load(path.read_bytes())
    (full_copy,) = publisher.catch_up(None)
    assert contents(reference.unpack(full_copy)) == contents(saved.replica)
    assert reference.read_packet(full_copy).extras == saved.extras
    for missed, patch in enumerate(saved.patches):
        fingerprint, _ = reference.read_packet(patch).base_hashes
        assert publisher.catch_up(f"{fingerprint:016x}") == saved.patches[missed:]

    model = publisher.replica
    for array in {x.ctypes.data: x for x in by_name(model).values()}.values():
        array += array
    received = reference.unpack(publisher.publish(model), saved.replica)
    assert REFERENCE.fingerprint(received) == publisher.fingerprint != pins()[path.name]
