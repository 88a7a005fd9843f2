"""`--policy` takes a recipe or a TOML file, and says where a mistake is."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import shoestring
from shoestring import _core

PACK = "pack new.safetensors --base old.safetensors -o p.shoe --policy"
POLICY = """
by = "name"
default = "auto"

[names]
"*.bias" = "raw"

[names."*.weight"]
by = "size"
threshold = 10_000
less = { by = "role", roles = { parameter = "fp16" } }
greater_equal = "topk(0.01)+signsplit8"
"""


def codecs():
    base = safetensors.numpy.load_file("old.safetensors")
    return {e.name: e.codec for e in shoestring.inspect(Path("p.shoe").read_bytes(), base).entries}


def test_a_recipe(run):
    run(PACK, "topk(0.1) + exp8")
    assert codecs()["fc.weight"] == "topk+exp8"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file(run, encoding):
    Path("p.toml").write_text(POLICY, encoding, newline="\r\n")
    run(PACK, "p.toml")
    found = codecs()
    assert [found[name] for name in ("fc.bias", "conv.weight", "fc.weight")] == [
        "raw",
        "fp16",
        "topk+signsplit8",
    ]


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ('"fp16"', '"fp61"', "names.\"*.weight\".less.roles.parameter: recipe 'fp61', column 1"),
        ("parameter", "weights", "less.roles: unknown role 'weights'; choose from parameter"),
        ('"size"', '"sise"', "names.\"*.weight\": 'by' is 'sise'; choose from size, role, name"),
        ("threshold", "limit", "unknown key 'limit'; choose from threshold, less, greater_equal"),
        ("10_000", "-1", 'names."*.weight": threshold must be a whole number'),
        ('"raw"', "3", 'names."*.bias": expected a recipe in quotes or a table'),
        ('"*.bias"', "fc.bias", "names.fc: 'by' is missing (a name with dots needs quotes)"),
        ('"raw"', "raw", "line 6"),
    ],
)
def test_a_mistake_in_a_file(run, right, wrong, words):
    Path("p.toml").write_text(POLICY.replace(right, wrong))
    error = run(PACK, "p.toml", fails=True)
    assert "p.toml: " in error
    assert words in error


def test_compare_lists_every_codec_and_your_own_policy(run):
    Path("p.toml").write_text(POLICY)
    lines = run("compare new.safetensors --ratio 10 --policy p.toml").splitlines()
    listed = {line.split()[0] for line in lines if line}
    assert listed >= {*_core.codec_names(), "topk(0.01)+signsplit8", "p.toml"}


def test_a_sparse_tensor_is_written_densely(run):
    Path("p.shoe").write_bytes(shoestring.pack({"x": shoestring.Sparse.from_dense(np.eye(3))}))
    run("unpack p.shoe -o x.npz")
    with np.load("x.npz") as found:
        assert np.array_equal(found["x"], np.eye(3))
