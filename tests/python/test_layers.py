"""Each layer includes only what lies below it."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MAY_INCLUDE = {
    "include/shoestring": {"shoestring"},
    "src/base": {"shoestring", "base"},
    "src/kernels": {"shoestring", "base", "kernels", "hwy"},
    "src/codecs": {"shoestring", "base", "kernels", "codecs", "Eigen"},
    "src/packet": {"shoestring", "base", "kernels", "codecs", "packet"},
    "src/exchange": {"shoestring", "base", "kernels", "codecs", "packet", "exchange"},
    "src/recompute": {"shoestring", "base", "kernels", "recompute"},
    "src/placement": {"shoestring", "base", "placement"},
    "python/bindings": {"shoestring", "nanobind"},
}


def test_every_folder_of_the_library_is_a_layer():
    assert {f"src/{folder.name}" for folder in (ROOT / "src").iterdir()} <= set(MAY_INCLUDE)


@pytest.mark.parametrize(("layer", "allowed"), MAY_INCLUDE.items())
def test_includes_point_downwards(layer, allowed):
    sources = [path for path in (ROOT / layer).rglob("*") if path.suffix in (".h", ".cpp")]
    assert sources
    for source in sources:
        folders = set(re.findall(r'^#include [<"]([^/>"]+)/', source.read_text(), re.MULTILINE))
        assert folders - {"sys"} <= allowed, source
