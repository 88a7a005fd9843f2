"""The commands, as a user runs them."""

import json
import os
import pty
import resource
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import shoestring
from samples import assert_same_bits, model_pair, nbytes, normal
from shoestring._checkpoint.model.reading import read_model

SAVERS = {
    ".safetensors": safetensors.numpy.save_file,
    ".npz": lambda model, path: np.savez_compressed(path, **model),
    ".pt": lambda model, path: torch.save({k: torch.tensor(v) for k, v in model.items()}, path),
}
LOADERS = {
    ".safetensors": safetensors.numpy.load_file,
    ".npz": lambda path: dict(np.load(path).items()),
    ".bin": lambda path: {k: v.numpy() for k, v in torch.load(path).items()},
}


@pytest.mark.parametrize("source", SAVERS)
@pytest.mark.parametrize("target", LOADERS)
def test_models_round_trip_between_formats(run, source, target):
    new = model_pair()[0]
    SAVERS[source](new, f"in{source}")
    run(f"pack in{source} --base old.safetensors -o u.shoe")
    run(f"unpack u.shoe --base old.safetensors -o out{target}")
    found = LOADERS[target](f"out{target}")
    assert_same_bits(dict(sorted(found.items())), dict(sorted(new.items())))


def test_narrow_floats_survive_safetensors_and_are_refused_by_npz(run):
    tensors = {"b": torch.randn(9).bfloat16(), "e": torch.empty(0, 3)}
    tensors["f"] = torch.randn(9).to(torch.float8_e4m3fn)
    safetensors.torch.save_file(tensors, "in.safetensors")
    run("pack in.safetensors -o u.shoe")
    run("unpack u.shoe -o out.safetensors")
    assert Path("out.safetensors").read_bytes() == Path("in.safetensors").read_bytes()
    assert read_model(Path("in.safetensors"))["b"].dtype == ml_dtypes.bfloat16
    assert "bfloat16 tensor 'b'" in run("unpack u.shoe -o out.npz", fails=True)


@pytest.mark.parametrize(
    ("flags", "cap"),
    [
        (["--max-bytes", "5kB"], 5000),
        (["--max-bytes", "5k"], 5000),
        (["--max-bytes", "5,000"], 5000),
        (["--max-bytes", "5e3"], 5000),
        (["--max-bytes", "0.125 MiB"], 2**17),
        (["--max-bytes", "4.5", "KiB"], 4608),
        (["--max-bytes=4.5", "kb"], 4500),
        (["--max-bytes", "50x"], nbytes(model_pair()[0]) / 50),
        (["--ratio", "50×"], nbytes(model_pair()[0]) / 50),
        (["--ratio", "50:1"], nbytes(model_pair()[0]) / 50),
        (["--bits", "0.5"], nbytes(model_pair()[0]) / 64),
    ],
)
def test_sizes_are_taken_as_people_type_them(run, flags, cap):
    run("pack new.safetensors --base old.safetensors -o u.shoe", *flags)
    assert 0.98 * cap <= Path("u.shoe").stat().st_size <= cap


def test_inspect_gives_a_table_and_json(run):
    run(
        "pack new.safetensors --base old.safetensors --snr 10dB --roles fc.bias=gradient -o u.shoe",
        *("--extras", "loss=NaN", "--extras", "id=1234e567", "--extras", "tags=[1,true]"),
    )
    info = json.loads(run("inspect u.shoe --base old.safetensors --json"))
    assert info["nbytes"] == Path("u.shoe").stat().st_size
    assert info["extras"] == {"loss": "nan", "id": "1234e567", "tags": [1, True]}
    (bias,) = (entry for entry in info["entries"] if entry["name"] == "fc.bias")
    assert (bias["shape"], bias["role"]) == ([200], "gradient")

    rows = [line.split() for line in run("inspect u.shoe --base old.safetensors").splitlines()]
    assert ["fc.bias", "float32", "200", "gradient", "auto", str(bias["nbytes"])] in [
        row[:6] for row in rows
    ]
    assert "give --base" in run("inspect u.shoe")


def test_names_stay_text(run):
    name = "[bold]a[/]:smile:\x1b[2J\nb"
    Path("u.shoe").write_bytes(shoestring.pack({name: np.ones(2), "file": 1}, extras={name: name}))
    table = run("inspect u.shoe")
    assert table.count(r"[bold]a[/]:smile:\x1b[2J\nb") == 3
    assert "\x1b" not in table
    run("unpack u.shoe -o out.npz")
    assert list(read_model(Path("out.npz"))) == [name, "file"]


def test_aggregate_takes_weights(run):
    for name, value in (("a", 0.0), ("b", 4.0)):
        Path(f"{name}.shoe").write_bytes(shoestring.pack({"w": np.array([value])}))
    for flags, mean in (("", 2), ("--weights 1,3", 3), ("--weight 3 --weight 1", 1)):
        run(f"aggregate a.shoe b.shoe {flags} -o mean.npz")
        assert LOADERS[".npz"]("mean.npz")["w"] == [mean]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("pack gone.npz -o x", "gone.npz: No such file"),
        ("pack new.safetensors --base nested.pt -o x", "no tensor name in common"),
        ("pack new.safetensors --base cut.safetensors -o x", "cut.safetensors: no tensors could"),
        ("pack new.safetensors --base cut.npz -o x", "cut short"),
        ("pack cut.pt --ratio 9 -o x", "cut short"),
        ("compare cut.pt", "cut short"),
        ("pack new.safetensors -o new.safetensors", "one of the inputs"),
        ("pack new.safetensors -o old.safetensors", "named like a model"),
        ("pack new.safetensors -o -", "standard output"),
        ("pack new.safetensors --extras a=1 --extras a=2 -o x", "once"),
        ("pack new.safetensors --roles \udcff -o x", "choose from"),
        ("pack new.safetensors -o no/x", "no folder"),
        ("pack new.safetensors -o .", "not a regular file"),
        ("pack new.safetensors --max-bytes 1,5MB -o x", "not a size"),
        ("pack new.safetensors --max-bytes 5Mbit -o x", "not a size"),
        ("pack new.safetensors --max-bytes 10 -o x", "allow at least"),
        ("pack new.safetensors --ratio 9 --bits 1 -o x", "at most one"),
        ("pack new.safetensors --roles wrong -o x", "choose from"),
        ("pack new.safetensors", "--output"),
        ("unpack cut.shoe -o old.safetensors", "cut.shoe: the packet is cut short"),
        ("unpack u.shoe -o x.npz", "needs a base"),
        ("unpack u.shoe --base new.safetensors -o x.npz", "wrong base"),
        ("unpack u.shoe --base old.safetensors -o x.txt", "must end in"),
        ("unpack part.shoe --base old.safetensors -o old.safetensors", "lacks 5"),
        ("inspect new.safetensors", "not a shoestring packet"),
        ("aggregate u.shoe cut.shoe --base old.safetensors -o x.npz", "cut.shoe:"),
        ("aggregate u.shoe --weights 1,2 -o x.npz", "1, not 2"),
        ("aggregate u.shoe --base old.safetensors --weights 0 -o x.npz", "weight is zero"),
        ("demo --data nowhere", "No such file"),
    ],
)
def test_a_failure_is_one_line_and_touches_no_file(run, command, cause):
    new, old = model_pair()
    Path("u.shoe").write_bytes(shoestring.pack(new, old))
    Path("part.shoe").write_bytes(shoestring.pack({"fc.bias": new["fc.bias"]}, old))
    Path("cut.shoe").write_bytes(Path("u.shoe").read_bytes()[:999])
    for suffix, save in SAVERS.items():
        save(new, f"cut{suffix}")
        os.truncate(f"cut{suffix}", 9999)
    torch.save({"model": {"w": torch.ones(1)}, "epoch": 3}, "nested.pt")
    assert cause in run(command, fails=True)


def test_converting_to_torch_without_torch_says_so(run, monkeypatch):
    run("pack new.safetensors -o u.shoe")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "torch" in run("unpack u.shoe -o x.pt", fails=True)


@pytest.mark.parametrize("suffix", LOADERS)
def test_a_write_that_fails_halfway_leaves_the_old_file(run, suffix):
    Path("u.shoe").write_bytes(shoestring.pack({"w": normal(0, 100_000)}))
    Path(f"out{suffix}").write_text("as it was")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        assert f"out{suffix}" in run(f"unpack u.shoe -o out{suffix}", fails=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.usefixtures("run")
def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    command = [Path(sys.executable).with_name("shoestring"), "pack", "new.safetensors", "-o", "u"]
    subprocess.run(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}, check=True)
    shown = os.read(ours, 100_000).decode()
    os.close(ours)
    os.close(theirs)
    assert "packing new" in shown
    assert "100%" in shown


def test_fingerprint_prints_what_a_packet_and_its_errors_cite(run):
    run("pack new.safetensors --base old.safetensors -o u.shoe")
    old, new = (
        line.split()[0] for line in run("fingerprint old.safetensors new.safetensors").splitlines()
    )
    assert old != new
    assert f"base: {old}" in run("inspect u.shoe")
    assert old in run("unpack u.shoe --base new.safetensors -o out.safetensors", fails=True)


def test_inspect_lists_the_largest_tensors_first(run):
    np.savez(
        "three.npz", small=np.arange(9), large=np.arange(9000) ** 2, middle=np.arange(900) ** 2
    )
    run("pack three.npz -o three.shoe")
    *_, first, second, rest = run("inspect three.shoe --top 2").splitlines()
    assert (first.split()[0], second.split()[0]) == ("large", "middle")
    assert rest.startswith("and 1 more")
