"""Each folder of C++ includes only those before it, and no two files depend on each other."""

import re
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
WIRE = [
    "base",
    "kernels",
    "codecs",
    "codecs/lossless",
    "codecs/relative",
    "codecs/named",
    "codecs/auto",
    "codecs/lowrank",
    "codecs/table",
    "packet",
    "policy",
    "budget",
    "encode",
    "decode",
    "stream",
    "aggregate",
    "summable",
    "collective",
    "checkpoint",
    "interop",
]
MAY_INCLUDE = {
    **{folder: {*WIRE[: place + 1]} for place, folder in enumerate(WIRE)},
    "recompute": {"base", "kernels", "recompute"},
    "placement": {"base", "placement"},
}
LIBRARIES = {"kernels": "hwy", "codecs/lowrank": "Eigen"}  # each has one user


def sources_in(folder, pattern="*"):
    return [path for path in (ROOT / folder).glob(pattern) if path.suffix in (".h", ".cpp")]


def includes_of(source):
    return re.findall(r'^#include [<"]([^>"]+/[^>"]+)', source.read_text(), re.MULTILINE)


def folders_included_by(sources):
    assert sources
    found = {name.rpartition("/")[0] for source in sources for name in includes_of(source)}
    return found - {"shoestring", "sys"}


def test_every_folder_of_the_library_is_a_layer():
    folders = {str(path.parent.relative_to(ROOT / "src")) for path in sources_in("src", "**/*")}
    assert folders == set(MAY_INCLUDE)


@pytest.mark.parametrize("layer", MAY_INCLUDE)
def test_a_layer_includes_only_those_before_it(layer):
    included = folders_included_by(sources_in(f"src/{layer}"))
    assert included - {LIBRARIES.get(layer)} <= MAY_INCLUDE[layer]


def test_the_public_headers_and_the_bindings_see_nothing_private():
    assert not folders_included_by(sources_in("include/shoestring"))
    assert folders_included_by(sources_in("python/bindings")) <= {"nanobind", "nanobind/stl"}


def test_no_files_depend_on_each_other():
    """A header and its source count as one."""
    uses = defaultdict(set)
    for source in sources_in("src", "**/*"):
        own = str(source.relative_to(ROOT / "src").with_suffix(""))
        uses[own] |= {name.rpartition(".")[0] for name in includes_of(source)} - {own}
    order = list(TopologicalSorter(uses).static_order())  # raises, and names any cycle
    assert order.index("base/bytes") < order.index("stream/sender")


def test_code_asks_a_codecs_row_and_never_compares_its_id():
    comparison = re.compile(r"[=!]=\s*CodecId|CodecId(::\w+|\{\w+\})\s*[=!]=|case CodecId")
    assert not [path for path in sources_in("src", "**/*") if comparison.search(path.read_text())]
