"""Folders, nested torch files and changed models through the command line."""

import argparse
import collections
import json
import os
import resource
import signal
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import shoestring
from samples import assert_same_bits, model_pair, nbytes, normal
from shoestring import _core
from shoestring._arguments import pack_options
from shoestring._arrays import to_core
from shoestring._cli.models import mapping, read_model

INDEX = "model.safetensors.index.json"


def save_folder(folder, model, shards=2, suffix="safetensors"):
    Path(folder, "extra").mkdir(parents=True)
    stem = "model" if suffix == "safetensors" else "pytorch_model"
    listed = {name: f"{stem}-{i % shards}.{suffix}" for i, name in enumerate(model)}
    for file in set(listed.values()):
        part = {name: torch.tensor(model[name]) for name in model if listed[name] == file}
        if suffix == "safetensors":
            safetensors.torch.save_file(part, Path(folder, file), {"shard": file})
        else:
            torch.save(part, Path(folder, file))
    Path(folder, f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": listed}))
    Path(folder, "config.json").write_text(json.dumps({"name": folder}))
    Path(folder, "extra", "tokenizer.model").write_bytes(np.random.default_rng(0).bytes(50_000))


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.fixture
def folders(run):
    new, old = model_pair()
    save_folder("new", new)
    save_folder("old", old, shards=3)
    return run


@pytest.mark.parametrize(
    "base", ["", "--base old", "--base old.safetensors", f"--base old/{INDEX}"]
)
def test_a_folder_comes_back_byte_for_byte(folders, base):
    folders(f"pack new {base} -o u.shoe")
    folders(f"unpack u.shoe {base} -o out-1.5")
    assert contents("out-1.5") == contents("new")


def test_a_folder_of_torch_shards_comes_back(run):
    save_folder("new", model_pair()[0], suffix="bin")
    run("pack new --base old.safetensors -o u.shoe")
    run("unpack u.shoe --base old.safetensors -o out")
    assert contents("out").keys() == contents("new").keys()
    assert_same_bits(read_model(Path("out")).arrays, read_model(Path("new")).arrays)


def test_a_folders_packet_is_an_ordinary_one_within_its_cap(folders):
    new, old = model_pair()
    folders("pack new --base old --ratio 50 -o u.shoe")
    data = Path("u.shoe").read_bytes()
    assert 0.95 * nbytes(new) / 50 <= len(data) <= nbytes(new) / 50
    folders("aggregate u.shoe --base old -o mean")
    assert contents("mean").keys() == contents("old").keys()
    assert "the file 'config.json'" in folders.notes
    found = shoestring.fingerprint(read_model(Path("mean")).arrays)
    assert found == shoestring.fingerprint(shoestring.unpack(data, old))
    assert "other files take" in folders("pack new --ratio 50 -o x", fails=True)


def test_a_packet_from_python_takes_the_shape_of_its_base(folders):
    Path("u.shoe").write_bytes(shoestring.pack(*model_pair()))
    folders("unpack u.shoe --base old -o out")
    assert contents("out").keys() == contents("old").keys()
    found = shoestring.fingerprint(read_model(Path("out")).arrays)
    assert found == shoestring.fingerprint(model_pair()[0])


def test_what_a_folder_loses_is_named(folders):
    Path("new/.git").mkdir()
    Path("new/gone").symlink_to("nowhere")
    Path("new/optimizer.pt").touch()
    os.truncate("new/optimizer.pt", 70 << 20)
    folders("pack new --base old -o u.shoe")
    assert all(name in folders.notes for name in ("'.git'", "'gone'", "'optimizer.pt'"))
    folders("unpack u.shoe --base old -o out.safetensors")
    lost = ("'config.json'", "'extra/tokenizer.model'", "'shard' of model-1")
    assert all(name in folders.notes for name in lost)
    Path("old/extra/tokenizer.model").write_text("another")
    assert "'extra/tokenizer.model'" in folders("unpack u.shoe --base old -o out", fails=True)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda: Path("new/model-1.safetensors").unlink(), "model-1.safetensors: No such file"),
        (lambda: os.truncate("new/model-0.safetensors", 999), "model-0.safetensors: not a whole"),
        (lambda: Path("new", INDEX).write_text("{"), "weight_map"),
        (lambda: Path("new", INDEX).write_text('{"weight_map": {"a": "../x.pt"}}'), "its folder"),
        (
            lambda: Path("new", INDEX).write_text('{"weight_map": {"a": "model-0.safetensors"}}'),
            "lists tensor 'a'",
        ),
    ],
)
def test_a_damaged_folder_is_refused(folders, damage, cause):
    damage()
    assert cause in folders("pack new -o u.shoe", fails=True)


def test_no_input_in_a_folder_is_overwritten(folders):
    before = contents("old")
    folders("pack new --base old -o u.shoe")
    assert "inputs" in folders("pack new --base old -o old/config.json", fails=True)
    assert "inputs" in folders("unpack u.shoe --base old -o old/model-0.safetensors", fails=True)
    assert "not an empty folder" in folders("unpack u.shoe --base old -o old", fails=True)
    assert contents("old") == before


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}, {"naïve": "a\nb"}])
def test_metadata_is_the_models_own(run, metadata):
    new, old = model_pair()
    safetensors.numpy.save_file(old, "old.safetensors", {"step": "1"})
    safetensors.numpy.save_file(new, "new.safetensors", metadata)
    run("pack new.safetensors --base old.safetensors -o u.shoe")
    run("unpack u.shoe --base old.safetensors -o out.npz")
    assert all(repr(key) in run.notes for key in metadata or {})
    run("unpack u.shoe --base old.safetensors -o old.safetensors")
    assert Path("old.safetensors").read_bytes() == Path("new.safetensors").read_bytes()


def test_tensors_may_be_added_removed_and_reshaped(run):
    new, old = model_pair()
    del new["bn.running_mean"]
    new |= {"head": normal(0, 9, 9), "fc.bias": normal(1, 201), "conv.weight": np.ones(3, "f2")}
    safetensors.numpy.save_file(new, "new.safetensors")
    run("pack new.safetensors --base old.safetensors -o u.shoe")
    changed = ("'head'", "'fc.bias'", "'conv.weight'", "'bn.running_mean'")
    assert all(name in run.notes for name in changed)
    run("unpack u.shoe --base old.safetensors -o out.safetensors")
    assert Path("out.safetensors").read_bytes() == Path("new.safetensors").read_bytes()
    data = Path("u.shoe").read_bytes()
    assert shoestring.fingerprint(shoestring.unpack(data, old)) == shoestring.fingerprint(new)
    assert "head" in run("inspect u.shoe")
    assert "no twin" in run("aggregate u.shoe --base old.safetensors -o x.npz", fails=True)
    limited = "unpack u.shoe --base old.safetensors --max-decoded-bytes 99 -o x.npz"
    assert "over the limit" in run(limited, fails=True)
    with pytest.raises(shoestring.WrongBase):
        shoestring.apply(data, old)


def training_checkpoint(steps, key):
    torch.manual_seed(0)
    layers = torch.nn.Linear(40, 40), torch.nn.BatchNorm1d(40), torch.nn.Linear(40, 40)
    layers[2].weight = layers[0].weight
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5])
    for _ in range(steps):
        model(torch.randn(8, 40)).square().sum().backward()
        optimizer.step()
    return {
        "epoch": steps,
        key: model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "rng": [torch.get_rng_state(), b"\x00\xff", {1, 2}, float("inf"), 2**70],
        "args": argparse.Namespace(
            dtype=torch.bfloat16, shape=torch.Size([2]), on=torch.device("cpu")
        ),
        "alpha": torch.ones(1, requires_grad=True),
        "scale": torch.nn.Parameter(torch.ones(2)),
    }


def assert_same_tree(found, wanted):
    assert type(found) is type(wanted)
    if isinstance(wanted, torch.Tensor):
        assert (found.dtype, found.requires_grad) == (wanted.dtype, wanted.requires_grad)
        assert torch.equal(found, wanted)
    elif isinstance(wanted, dict):
        assert list(found) == list(wanted)
        assert getattr(found, "_metadata", None) == getattr(wanted, "_metadata", None)
        assert_same_tree(list(found.values()), list(wanted.values()))
    elif isinstance(wanted, list | tuple):
        for pair in zip(found, wanted, strict=True):
            assert_same_tree(*pair)
    else:
        assert found == wanted


@pytest.mark.parametrize("key", ["state_dict", "model", "generator"])
@pytest.mark.parametrize("allowance", [0, 1 << 20])
def test_a_training_checkpoint_comes_back_whole(run, monkeypatch, key, allowance):
    monkeypatch.setattr(mapping, "_ALLOWANCE", allowance)
    wanted = training_checkpoint(3, key)
    torch.save(wanted, "new.pt")
    torch.save(training_checkpoint(2, key), "old.pt")
    run("pack new.pt --base old.pt -o u.shoe")
    run("unpack u.shoe --base old.pt -o out.pt")
    assert not run.notes
    found = torch.load("out.pt", weights_only=False)
    assert_same_tree(found, wanted)
    assert found[key]["0.weight"].data_ptr() == found[key]["2.weight"].data_ptr()
    steps = [state["step"].data_ptr() for state in found["optimizer"]["state"].values()]
    assert len(set(steps)) == len(steps)


def test_nested_weights_meet_a_plain_base_and_what_is_lost_is_named(run):
    new, old = model_pair()
    weights = collections.OrderedDict((name, torch.tensor(x)) for name, x in new.items())
    moments = {"state": {0: {"exp_avg": torch.randn(3000)}}}
    torch.save({"model": weights, "optim": moments, "epoch": 3, "best": np.float64(1)}, "new.pt")
    run("pack new.pt --base old.safetensors --ratio 10 -o u.shoe")
    assert "not packed: 'best'" in run.notes
    assert "do not resume" in run.notes
    entries = shoestring.inspect(Path("u.shoe").read_bytes(), old).entries
    assert [entry.name for entry in entries] == [*new, "optim/state/0/exp_avg"]
    assert entries[-1].role == "optimizer"
    run("unpack u.shoe --base old.safetensors -o out.safetensors")
    assert "cannot hold: 'epoch'" in run.notes
    assert "do not resume" in run.notes


class AttributeDict(dict):
    pass


def test_dicts_of_other_classes_are_kept_and_odd_keys_are_named(run):
    checkpoint = {
        "model": {"depth": 3},
        "net": {"w": torch.ones(2)},
        "hyper_parameters": AttributeDict(lr=0.1),
        "seen": collections.defaultdict(list, a=[1]),
        "by_class": {np.int64(3): torch.ones(1)},
    }
    torch.save(checkpoint, "last.ckpt")
    run("pack last.ckpt -o u.shoe")
    assert "an item of 'by_class'" in run.notes
    assert list(shoestring.unpack(Path("u.shoe").read_bytes())) == ["w"]
    run("unpack u.shoe -o out.ckpt")
    found = torch.load("out.ckpt")
    assert (found["hyper_parameters"], found["seen"]) == ({"lr": 0.1}, {"a": [1]})


def test_a_base_lends_its_structure_but_neither_its_ties_nor_its_losses(run):
    tied = torch.zeros(3)
    torch.save({"model": {"a": tied, "b": tied}, "epoch": 1, "best": np.float64(3)}, "old.pt")
    data = shoestring.pack({"a": tied + 1, "b": tied + 2}, {"a": tied, "b": tied})
    Path("u.shoe").write_bytes(data)
    assert "would lose 'best'" in run("unpack u.shoe --base old.pt -o old.pt", fails=True)
    for command in ("unpack", "aggregate"):
        run(f"{command} u.shoe --base old.pt -o out.pt")
        assert "from the base: 'epoch'" in run.notes
        assert "lacks: 'best'" in run.notes
        assert [x[0] for x in torch.load("out.pt")["model"].values()] == [1, 2]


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


def test_a_stale_index_is_passed_over_and_an_empty_folder_is_filled(folders, monkeypatch):
    Path("new.safetensors").rename("new/model.safetensors")
    Path("new/model-0.safetensors").unlink()
    folders("pack new -o u.shoe")
    wanted = contents("new")
    Path("out").mkdir()
    monkeypatch.chdir("out")
    folders("unpack ../u.shoe -o .")
    assert contents(".") == wanted


def test_old_and_recompressed_torch_files_are_read(run):
    model = {"w": torch.arange(5000.0)}
    torch.save(model, "legacy.pt", _use_new_zipfile_serialization=False)
    torch.save(model, "plain.pt")
    with zipfile.ZipFile("plain.pt") as plain, zipfile.ZipFile("small.pt", "w") as small:
        for name in plain.namelist():
            small.writestr(name, plain.read(name), zipfile.ZIP_DEFLATED)
    for name in ("legacy.pt", "small.pt"):
        run(f"pack {name} -o u.shoe")
        assert np.array_equal(shoestring.unpack(Path("u.shoe").read_bytes())["w"], model["w"])


@pytest.mark.parametrize(
    "description",
    [
        [[[1, {}, None, "../out.safetensors"]], {}],
        [[[1, {}, None, "/out.safetensors"]], {}],
        [[[1, {}, None, "a.safetensors"]], {".git/config": 0}],
        [[[1, {}, None, "a.safetensors"]], {"a.safetensors": 0}],
        [[[1, {}, None, "a.safetensors"]], {"short": 5}],
        [[[0, {}, None, "a.safetensors"]], {}],
        [[[1, {"a": 1}, None, "a.safetensors"]], {}],
        [[[1, {}, ["dict", None], "a.pt"]], {}],
        [[[1, {}, ["list", ["tensor"], ["dtype", "load"]], "a.pt"]], {}],
        [[[1, {}, None, "a.safetensors"]], {"\ud800": 0}],
        [[[1, {}, None, "a.safetensors"]], {"a": 0, "a/b": 0}],
        [[[1, {}, ["dict", None, None, ["w", 1]], "a.pt"]], {}],
        [[[1, {}, None, "a.safetensors"]], {"a": 0, "a-b": 0, "a/b/c": 0}],
        [[[1, {}, None, "a.safetensors"]], {"negative": -(10**30)}],
        [[[1, {}, None, "a.safetensors"]], {"a/" * 100_000 + "deep": 0}],
        [[[1, {}, None, "a.safetensors"]], dict.fromkeys(range(2**16), 0)],
        [[[1, {"long": " " * 2**24}, None, "a.safetensors"]], {}],
        [[], {}],
        7,
    ],
    ids=lambda description: str(description)[:70],
)
def test_a_manifest_is_not_trusted(run, description):
    manifest = zlib.compress(json.dumps(description).encode() + b"\n")[2:-4]
    unset = dict.fromkeys(("max_bytes", "ratio", "bits", "snr", "roles", "threads"))
    options = pack_options(effort="best", policy=_core.Policy("auto"), **unset)
    with Path("u.shoe").open("wb") as file:
        tensors = to_core({"w": np.ones(2)})
        _core.pack_checkpoint(
            lambda piece, _: file.write(piece), manifest, tensors, None, options, {}
        )
    assert "malformed" in run("unpack u.shoe -o out", fails=True)
    assert not Path("out").exists()


def test_no_packet_is_written_whose_manifest_would_be_refused(run):
    torch.save({"w": torch.ones(2), "notes": " " * 2**24}, "wordy.pt")
    assert "over 16 MiB" in run("pack wordy.pt -o wordy.shoe", fails=True)
    assert not Path("wordy.shoe").exists()


@pytest.mark.parametrize("command", ["pack new -o out", "unpack u.shoe -o out"])
@pytest.mark.parametrize("has_nameless_files", [True, False])
def test_a_full_disk_leaves_nothing(folders, monkeypatch, command, has_nameless_files):
    folders("pack new -o u.shoe")
    if not has_nameless_files:
        monkeypatch.delattr(os, "O_TMPFILE")
    before = sorted(Path().iterdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        assert "cannot write out" in folders(command, fails=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(Path().iterdir()) == before
    folders(command)
    assert sorted(Path().iterdir()) == sorted([*before, Path("out")])


@pytest.mark.parametrize("command", ["pack new -o out", "unpack u.shoe -o out"])
def test_a_kill_leaves_nothing(folders, command):
    folders("pack new -o u.shoe")
    try:
        os.close(os.open(".", os.O_TMPFILE | os.O_WRONLY))
        leftovers = ()
    except OSError:
        leftovers = (".shoestring-",)
    before = contents(".")
    # The system kills the process at the very write that crosses the limit.
    script = (
        "import resource, signal; from shoestring._cli.main import main;"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000));"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); main()"
    )
    killed = subprocess.run([sys.executable, "-B", "-c", script, *command.split()], check=False)
    assert killed.returncode == -signal.SIGXFSZ
    after = {path: x for path, x in contents(".").items() if not str(path).startswith(leftovers)}
    assert after == before
