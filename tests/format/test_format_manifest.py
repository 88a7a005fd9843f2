"""Golden manifests give back the checkpoints that they describe."""

import argparse
import collections
import json
import shutil
import zlib

import pytest
import safetensors

import reference
from cases import run_command
from readers import GOLDEN


def unpack(name, output, folder):
    shutil.copy(GOLDEN / name, folder)
    run_command(f"unpack {name} -o {output}", folder)
    return folder / output


def test_a_manifest_is_deflated_json():
    packet = reference.read_packet((GOLDEN / "lossless-manifest.shoe").read_bytes())
    line, _, rest = zlib.decompress(packet.manifest, wbits=-15).partition(b"\n")
    assert (json.loads(line), rest) == ([[[3, {"epoch": "3"}, None, ""]], {}], b"")


def test_a_folder_comes_back(tmp_path):
    folder = unpack("raw-folder.shoe", "restored", tmp_path)
    assert (folder / "config.json").read_bytes() == b"{}"
    assert (folder / "notes/a.txt").read_bytes() == b"hello"
    with safetensors.safe_open(folder / "one.safetensors", "numpy") as shard:
        assert (shard.keys(), shard.metadata()) == (["a", "b"], {"format": "pt"})
    with safetensors.safe_open(folder / "two.safetensors", "numpy") as shard:
        assert shard.keys() == ["twin"]


def test_a_tree_comes_back(tmp_path):
    torch = pytest.importorskip("torch")
    with torch.serialization.safe_globals([argparse.Namespace]):
        tree = torch.load(unpack("raw-tree.shoe", "restored.pt", tmp_path), weights_only=True)
    model, trained, (plain, twin) = tree.pop("model"), tree.pop("trained"), tree.pop(7)

    tensors = reference.unpack((GOLDEN / "raw-tree.shoe").read_bytes())
    found = model["weight"], trained, plain, twin
    assert [x.tolist() for x in found] == [x.tolist() for x in tensors.values()]
    assert (type(trained), trained.requires_grad) == (torch.nn.Parameter, True)
    assert twin.data_ptr() == model["weight"].data_ptr()
    assert model._metadata == {"": {"version": 1}}
    assert tree == {
        "scalars": (3, float("inf"), None, "text"),
        "sequences": [{1}, torch.Size([2, 5])],
        "mappings": [collections.Counter(a=2), argparse.Namespace(rate=0.5)],
        "others": [b"ab", torch.float16, torch.device("cpu")],
    }
