"""Unpacking to another format, and storing tensors as their base is stored."""

import collections
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import shoestring
from folders import contents
from samples import model_pair, nbytes
from shoestring._checkpoint.model.reading import read_model


def test_a_folders_packet_is_an_ordinary_one_within_its_cap(folders):
    new, old = model_pair()
    folders("pack new --base old --ratio 50 -o u.shoe")
    data = Path("u.shoe").read_bytes()
    assert 0.95 * nbytes(new) / 50 <= len(data) <= nbytes(new) / 50
    folders("aggregate u.shoe --base old -o mean")
    assert contents("mean").keys() == contents("old").keys()
    assert "the file 'config.json'" in folders.notes
    found = shoestring.fingerprint(read_model(Path("mean")))
    assert found == shoestring.fingerprint(shoestring.unpack(data, old))
    assert "other files take" in folders("pack new --ratio 50 -o x", fails=True)


def test_a_packet_from_python_takes_the_shape_of_its_base(folders):
    Path("u.shoe").write_bytes(shoestring.pack(*model_pair()))
    folders("unpack u.shoe --base old -o out")
    assert contents("out").keys() == contents("old").keys()
    assert shoestring.fingerprint(read_model(Path("out"))) == shoestring.fingerprint(
        model_pair()[0]
    )


def test_a_folder_becomes_one_file_and_what_that_loses_is_named(folders):
    folders("pack new --base old -o u.shoe")
    Path("old/extra/tokenizer.model").write_text("another")
    folders("unpack u.shoe --base old -o out.safetensors")
    lost = ("'config.json'", "'extra/tokenizer.model'", "'shard' of model-1")
    assert all(name in folders.notes for name in lost)
    found = safetensors.numpy.load_file("out.safetensors")
    assert shoestring.fingerprint(found) == shoestring.fingerprint(model_pair()[0])
    assert "'extra/tokenizer.model'" in folders("unpack u.shoe --base old -o out", fails=True)


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}, {"naïve": "a\nb"}])
def test_metadata_is_the_models_own(run, metadata):
    new, old = model_pair()
    safetensors.numpy.save_file(old, "old.safetensors", {"step": "1"})
    safetensors.numpy.save_file(new, "new.safetensors", metadata)
    run("pack new.safetensors --base old.safetensors -o u.shoe")
    run("unpack u.shoe --base old.safetensors -o out.npz")
    assert all(repr(key) in run.notes for key in metadata or {})
    run("unpack u.shoe --base old.safetensors -o old.safetensors")
    assert contents("old.safetensors") == contents("new.safetensors")


def test_nested_weights_meet_a_plain_base_and_what_is_lost_is_named(run):
    new, old = model_pair()
    weights = collections.OrderedDict((name, torch.tensor(x)) for name, x in new.items())
    moments = {"state": {0: {"exp_avg": torch.randn(3000)}}}
    others = {"epoch": 3, "best": np.float64(1), "graph": torch.eye(3).to_sparse()}
    torch.save({"model": weights, "optim": moments, **others}, "new.pt")
    run("pack new.pt --base old.safetensors --ratio 10 -o u.shoe")
    entries = shoestring.inspect(contents("u.shoe"), old).entries
    assert [entry.name for entry in entries] == [*new, "optim/state/0/exp_avg"]
    assert entries[-1].role == "optimizer"
    run("unpack u.shoe --base old.safetensors -o out.safetensors")
    assert "cannot hold: 'epoch', 'best', 'graph'" in run.notes
    limited = "unpack u.shoe --base old.safetensors --max-decoded-bytes 99 -o x.npz"
    assert "over the limit" in run(limited, fails=True)


def test_a_base_lends_all_but_its_values(run):
    old = {"a": torch.zeros(3), "b": torch.ones(2, 3).T}
    torch.save({"model": old, "epoch": 1, "best": np.float64(3)}, "old.pt")
    Path("u.shoe").write_bytes(shoestring.pack({name: x + 1 for name, x in old.items()}, old))
    for command in ("unpack", "aggregate"):
        run(f"{command} u.shoe --base old.pt -o out.pt")
        assert "from the base: 'epoch', 'best'" in run.notes
        found = torch.load("out.pt", weights_only=False)
        assert (found["best"], [x.sum() for x in found["model"].values()]) == (3, [3, 12])


def test_a_base_does_not_lend_its_ties(run):
    tied = torch.zeros(3)
    torch.save({"model": {"a": tied, "b": tied}, "epoch": 1}, "old.pt")
    Path("u.shoe").write_bytes(
        shoestring.pack({"a": tied + 1, "b": tied + 2}, {"a": tied, "b": tied})
    )
    assert "would lose 'epoch'" in run("unpack u.shoe --base old.pt -o old.pt", fails=True)
    run("unpack u.shoe --base old.pt -o out.pt")
    assert "lacks: 'epoch'" in run.notes
    assert [x[0] for x in torch.load("out.pt").values()] == [1, 2]


def test_a_mean_with_no_base_is_stored_as_its_first_packet_was(folders):
    for epoch in (1, 3):
        torch.save({"model": {"w": torch.full((3,), float(epoch))}, "epoch": epoch}, "in.pt")
        folders(f"pack in.pt -o {epoch}.shoe")
    folders("aggregate 1.shoe 3.shoe -o mean.pt")
    assert "taken from 1.shoe: 'epoch'" in folders.notes
    assert torch.load("mean.pt")["model"]["w"].tolist() == [2, 2, 2]
    folders("aggregate 1.shoe 3.shoe -o mean.npz")
    assert "lacks: 'epoch'" in folders.notes

    folders("pack new -o u.shoe")
    folders("aggregate u.shoe u.shoe -o mean")
    assert contents("mean") == contents("new")


def test_the_outputs_name_says_what_is_wanted(folders):
    folders("pack new.safetensors -o u.shoe")
    folders("unpack u.shoe -o out/")
    assert contents("out") == {"new.safetensors": contents("new.safetensors")}
    folders("unpack u.shoe -o out.onnx")
    assert "not converted" in folders.notes
    folders("pack new -o u.shoe")
    folders("unpack u.shoe -o run.pt/")
    assert contents("run.pt") == contents("new")


def test_what_has_no_tensors_cannot_be_converted(run):
    Path("notes.txt").write_text("no tensors")
    run("pack notes.txt -o u.shoe")
    assert "no model" in run("unpack u.shoe -o out.safetensors", fails=True)
    assert "no tensors" in run("pack new.safetensors --base notes.txt -o x", fails=True)
