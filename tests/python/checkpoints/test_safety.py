"""Nothing is lost, leaked or written where it does not belong."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import shoestring
from folders import contents, trip
from samples import normal
from shoestring import _core
from shoestring._arguments import pack_options
from shoestring._arrays import to_core


def test_every_file_that_travels_is_named(folders):
    Path("new/data").mkdir()
    Path("new/data/patients.csv").write_text("name,diagnosis")
    Path("new/\x1b[2J").symlink_to("data")
    said = folders("pack new --base old --ratio 10 -o u.shoe")
    for output in (said, folders("inspect u.shoe"), folders("inspect u.shoe --base old")):
        assert all(name in output for name in ("data/patients.csv", "model-1", r"\x1b[2J -> data"))
    assert json.loads(folders("inspect u.shoe --json"))["files"]["data/patients.csv"] == 14


@pytest.mark.parametrize(
    ("patterns", "left"),
    [
        (["data"], {"a.log", "keep/b.log", "keep/c.txt"}),
        (["data/", "*.log"], {"keep/c.txt"}),
        (["./a.log", "keep/*"], {"data/x.csv"}),
        (["**/*.log", "data/*.csv"], {"keep/c.txt"}),
    ],
)
def test_exclusions_leave_files_out(run, patterns, left):
    for name in ("a.log", "keep/b.log", "keep/c.txt", "data/x.csv"):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_text(name)
    run("pack in -o u.shoe --exclude typo", *(f"--exclude={pattern}" for pattern in patterns))
    assert "nothing matches the exclusion: 'typo'" in run.notes
    assert shoestring.unpack_path("u.shoe", "out").files.keys() == left


def test_a_packet_in_its_own_folder_is_not_packed(folders, monkeypatch):
    before = contents("new")
    monkeypatch.chdir("new")
    for _ in range(2):
        folders("pack . -o self.shoe")
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    Path("../out").mkdir()
    monkeypatch.chdir("../out")
    folders("unpack ../new/self.shoe -o .")
    assert contents(".") == before


def test_no_input_in_a_folder_is_overwritten(folders):
    before = contents("old")
    folders("pack new --base old -o u.shoe")
    assert "inputs" in folders("pack new --base old -o old/config.json", fails=True)
    assert "inputs" in folders("unpack u.shoe --base old -o old/model-0.safetensors", fails=True)
    assert "not an empty folder" in folders("unpack u.shoe --base old -o old", fails=True)
    assert contents("old") == before


CHANGES = {
    "saved again": lambda path: shutil.copyfile("later", path),
    "with its old time": lambda path: shutil.copy2("later", path),
    "cut": lambda path: os.truncate(path, 0),
    "removed": os.unlink,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("victim", ["new", "old"])
@pytest.mark.parametrize("work", ["exact", "budget", "unpack"])
@pytest.mark.usefixtures("run")
def test_an_input_that_changes_meanwhile_gives_an_error_and_no_output(change, victim, work):
    for seed, name in enumerate(("old", "new", "later")):
        tensors = {f"w{i}": normal(i + 9 * seed, 600, 500) for i in range(4)}
        safetensors.numpy.save_file(tensors | {"steps": np.array([seed, 1])}, name)
    shutil.copystat(victim, "later")
    pending = [victim]

    def progress(_share):
        while pending:
            CHANGES[change](pending.pop())

    def call():
        if work == "unpack":
            shoestring.pack_path("new", "p.shoe", "old")
            Path("p.shoe").replace("new")
            shoestring.unpack_path("new", "out", "old", threads=1, progress=progress)
        else:
            budget = {"ratio": 10} if work == "budget" else {}
            shoestring.pack_path("new", "out", "old", threads=1, progress=progress, **budget)

    with pytest.raises(shoestring.Error, match=f"{victim} changed while"):
        call()
    assert not Path("out").exists()


def test_a_folder_that_is_still_being_saved_gives_an_error(folders):
    with pytest.raises(shoestring.Error, match=r"optimizer\.pt changed while"):
        shoestring.pack_path("new", "p.shoe", progress=lambda _: Path("new/optimizer.pt").touch())
    assert not Path("p.shoe").exists()


def test_progress_rises_to_one(folders):
    for call, paths in (
        (shoestring.pack_path, ("new", "p")),
        (shoestring.unpack_path, ("p", "out")),
    ):
        shares = []
        call(*paths, threads=1, progress=shares.append)
        assert len(set(shares)) > 3
        assert sorted(shares) == shares
        assert (shares[0] >= 0, shares[-1]) == (True, 1)


def forge(description, blobs=()):
    """A packet of one tensor of 16 bytes."""
    manifest = zlib.compress(json.dumps(description).encode() + b"\n")[2:-4]
    unset = dict.fromkeys(("max_bytes", "ratio", "bits", "snr", "roles", "threads"))
    options = pack_options(effort="best", policy=_core.Policy("auto"), **unset)
    with Path("u.shoe").open("wb") as file:
        writer = _core.CheckpointWriter(file.fileno(), options)
        for blob in blobs:
            writer.add_blob([np.frombuffer(blob, np.uint8)], np.empty(0, np.uint8))
        writer.finish(manifest, to_core({"w": np.ones(2)}), None, to_core({}), None, {}, None)


def folder_of(file=None, **fields):
    return {
        "files": [{"path": "a", "size": 17, "model": [[0, 1]], **(file or {})}],
        "folder": "",
        **fields,
    }


def test_a_forged_manifest_may_be_sound(run):
    forge(folder_of({"path": "in/a"}, folders={"in": 0o755}, links={"up": ".."}), [b"x"])
    run("unpack u.shoe -o out")
    assert contents("out") == {"in": {"a": b"x" + np.ones(2).tobytes()}, "up": ("link", "..")}


@pytest.mark.parametrize(
    "description",
    [
        *(folder_of({"path": path}) for path in ("../a", "/a", "", ".", "b/a", "a\0", "\ud800", 7)),
        folder_of({"path": "../a"}, folders={"..": 0o755}),
        folder_of({"path": "/a"}, folders={"": 0o755}),
        folder_of({"path": "up/a"}, links={"up": ".."}),
        folder_of({"path": "up/a"}, links={"up": ".."}, folders={"up": 0o755}),
        folder_of(links={"up": "..", "up/b": "c"}),
        folder_of(links={"a": "../victim"}),
        folder_of(folders={"d": 0o4755}),
        folder_of({"mode": 0o4755}),
        folder_of({"size": 18}),
        folder_of({"size": -1}),
        folder_of({"model": [[1, 1]]}),
        folder_of({"model": [[0, -1]]}),
        folder_of({"model": [[0, 2]]}),
        folder_of({"model": [[0, 1], [-1, -16]]}),
        folder_of({"model": [[0, 1, [800]]]}),
        folder_of({"model": [[0, 1, [8, 8]]]}),
        folder_of({"zips": [[0, 17]]}),
        folder_of({"methods": [8]}),
        folder_of({"wrapped": 5}),
        folder_of({"unheard of": 1}),
        {"files": []},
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
        [[[1, {}, ["dict", None, None, ["w", 1]], "a.pt"]], {}],
        [[[1, {}, None, "a.safetensors"]], {"a": 0, "a-b": 0, "a/b/c": 0}],
        [[[1, {}, None, "a.safetensors"]], {"negative": -(10**30)}],
        [[[1, {}, None, "a.safetensors"]], {"a/" * 100_000 + "deep": 0}],
        [[[1, {}, None, "a.safetensors"]], dict.fromkeys(range(2**16), 0)],
        [[[1, {"long": " " * 2**24}, None, "a.safetensors"]], {}],
        [[], {}],
        7,
    ],
    ids=lambda description: ascii(description)[:130],
)
def test_a_manifest_is_not_trusted(run, description):
    forge(description, [b"x"])
    before = contents(".")
    assert "malformed" in run("unpack u.shoe -o out", fails=True)
    assert contents(".") == before


def test_plain_bytes_count_against_the_limit(run):
    Path("zeros").write_bytes(bytes(1 << 20))
    trip("zeros")
    assert "over the limit" in run("unpack p.shoe --max-decoded-bytes 1MB -o x", fails=True)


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
    assert {
        name: x for name, x in contents(".").items() if not name.startswith(leftovers)
    } == before
