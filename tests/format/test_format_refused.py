"""Each rule of the format is enforced, and no more than the rule."""

import pytest

import forge
from readers import LIBRARY, READERS, REFERENCE, REFUSED, contents, files, is_base
from rules import RULES

BAD_FILES = [path for path in files(REFUSED) if not is_base(path)]
both_readers = pytest.mark.parametrize("reader", READERS.values(), ids=READERS)


def test_every_rule_has_its_file():
    recorded = {path.name: path.read_bytes() for path in BAD_FILES}
    assert recorded == {name: rule.case(rule.bad).data for name, rule in RULES.items()}


@pytest.mark.parametrize("path", BAD_FILES, ids=lambda path: path.name)
@both_readers
def test_a_file_that_breaks_a_rule_is_refused(reader, path):
    with pytest.raises(reader.errors[path.name.partition("-")[0]]):
        reader.read_file(path)


@pytest.mark.parametrize("name", RULES)
def test_its_twin_that_keeps_the_rule_is_read_alike(name):
    case, suffix = RULES[name].case(RULES[name].good), (REFUSED / name).suffix
    assert contents(LIBRARY.read(suffix, *case)) == contents(REFERENCE.read(suffix, *case))


@both_readers
def test_a_packet_of_too_many_entries_is_refused(reader):
    entry = forge.layout() + forge.coded("lossless")
    with pytest.raises(reader.errors["corrupt"], match=r"1048576|2\^20"):
        reader.read(".shoe", forge.packet(*[entry] * (2**20 + 1), flags=2))
