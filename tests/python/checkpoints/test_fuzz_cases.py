"""The fuzzers' seeds and findings come back from a packet."""

from pathlib import Path

import pytest

from folders import contents, trip

CASES = Path(__file__).parents[2] / "fuzz" / "cases" / "containers"


@pytest.mark.parametrize("path", sorted(CASES.iterdir()), ids=lambda path: path.name)
@pytest.mark.usefixtures("run")
def test_a_case_comes_back(path):
    trip(path)
    assert contents("out") == contents(path)
