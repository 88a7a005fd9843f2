"""Whatever is packed with no budget comes back byte for byte, and its tensors gain from a base."""

import argparse
import collections
import os
import pickle
import resource
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import shoestring
from folders import INDEX, contents, relative_error, save_folder, size, trip
from samples import assert_same_bits, model_pair, normal
from shoestring._checkpoint.model.reading import read_model

pytestmark = pytest.mark.usefixtures("run")
SAVERS = {}


def saver(name):
    """Registers a way to save a matrix of 200 by 300."""
    return lambda save: SAVERS.setdefault(name, save)


def torch_saver(name, arrange, **options):
    SAVERS[name] = lambda w, path: torch.save(arrange(w), path, **options)


def rezip(path, method):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def module_of(w):
    layer = torch.nn.Linear(300, 200, bias=False)
    layer.weight.data = w
    return torch.nn.Sequential(layer, torch.nn.ReLU())


class AttributeDict(dict):
    pass


torch_saver("flat.pt", lambda w: {"w": w})
torch_saver("best.pth.tar", lambda w: {"state_dict": {"w": w}, "epoch": 3})
torch_saver("protocol4.pt", lambda w: {"w": w}, pickle_protocol=4)
torch_saver(
    "legacy.pt", lambda w: {"w": w, "n": torch.arange(5)}, _use_new_zipfile_serialization=False
)
torch_saver("lone.pt", lambda w: w)
torch_saver("list.pt", lambda w: [w[:50].clone(), w[50:].clone()])
torch_saver("module.pt", module_of)
torch_saver("nested-module.pt", lambda w: {"model": module_of(w), "step": torch.ones(1)})
torch_saver("parameter.pt", lambda w: AttributeDict(w=torch.nn.Parameter(w)))
torch_saver("transposed.pt", lambda w: {"w": w.T})
torch_saver(
    "channels-last.pt",
    lambda w: {"w": w.view(20, 30, 10, 10).to(memory_format=torch.channels_last)},
)
torch_saver("columns.pt", lambda w: dict(zip("qkv", w.split(100, dim=1), strict=True)))
torch_saver("tied.pt", lambda w: {"a": w, "b": w, "ids": torch.arange(9).expand(4, 9)})
torch_saver("in-an-object.pt", lambda w: {"recent": collections.deque([w]), "b": torch.ones(3)})
torch_saver("sparse.pt", lambda w: {"w": w, "adjacency": torch.eye(3).to_sparse()})
torch_saver(
    "values.ckpt",
    lambda w: {
        "state_dict": {"w": w},
        "hyper_parameters": argparse.Namespace(lr=np.float64(0.1), data=Path("/data")),
        "history": collections.defaultdict(list, a=[np.float32(0.5)]),
        "by_class": {np.int64(3): np.ones(3)},
        "conjugate": torch.ones(2, dtype=torch.complex64).conj(),
    },
)
SAVERS["w.safetensors"] = lambda w, path: safetensors.torch.save_file({"w": w}, path, {"a": "\n"})
SAVERS["w.npy"] = lambda w, path: np.save(path, w.numpy())
SAVERS["fortran.npy"] = lambda w, path: np.save(path, np.asfortranarray(w.numpy()))
SAVERS["big-endian.npy"] = lambda w, path: np.save(path, w.numpy().astype(">f4"))
SAVERS["labels.npz"] = lambda w, path: np.savez(path, w=w.numpy(), classes=["cat", "dog"], o=[{}])
SAVERS["deflated.npz"] = lambda w, path: np.savez_compressed(
    path, w=w.numpy(), z=np.zeros(999, int)
)


@saver("deflated.pt")
def _(w, path):
    torch.save({"w": w}, path)
    rezip(path, zipfile.ZIP_DEFLATED)


@saver("quantized.pt")
def _(w, path):
    with warnings.catch_warnings(action="ignore"):
        torch.save({"w": w, "q": torch.quantize_per_tensor(w[:2], 0.1, 0, torch.qint8)}, path)


@saver("sharded")
def _(w, path):
    with warnings.catch_warnings(action="ignore"):
        dcp.save({"model": {"w": w}, "epoch": 3}, checkpoint_id=path, no_dist=True)


@saver("pipeline")
def _(w, path):
    for name, part in (
        ("unet/model", w[:120]),
        ("unet/model.ema", w[120:160]),
        ("vae/model", w[160:]),
    ):
        Path(path, name).parent.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file({"w": part.clone()}, f"{path}/{name}.safetensors")


@saver("stray")
def _(w, path):
    Path(path).mkdir()
    torch.save({"w": w[:150].clone()}, f"{path}/pytorch_model.bin")
    safetensors.torch.save_file({"w": w[150:].clone()}, f"{path}/value_head.safetensors")


def save_pair(name):
    """In the new one, a few rows have moved."""
    old = torch.from_numpy(normal(0, 200, 300))
    new = old.clone()
    new[::20] += 0.01 * torch.from_numpy(normal(1, 10, 300))
    for age, weights in (("new", new), ("old", old)):
        Path(age).mkdir()
        SAVERS[name](weights, f"{age}/{name}")
    return f"new/{name}", f"old/{name}"


@pytest.mark.parametrize("name", SAVERS)
def test_a_checkpoint_comes_back_and_its_tensors_are_found(name):
    new, old = save_pair(name)
    trip(new, name)
    assert contents(name) == contents(new)
    assert size("p.shoe") < 0.9 * 240_000
    trip(new, f"again-{name}", old)
    assert contents(f"again-{name}") == contents(new)
    assert size("p.shoe") < 0.12 * 240_000


def load(path):
    """By the format's own library, which checks a zip's checksums."""
    path = Path(path)
    if (path / ".metadata").exists():
        state = {"model": {"w": torch.empty(200, 300)}, "epoch": 0}
        with warnings.catch_warnings(action="ignore"):
            dcp.load(state, checkpoint_id=path, no_dist=True)
        return state
    if path.is_dir():
        return {each.name: load(each) for each in sorted(path.iterdir())}
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None
    if path.suffix == ".npz":
        with np.load(path, allow_pickle=True) as arrays:
            return dict(arrays)
    with warnings.catch_warnings(action="ignore"):
        return np.load(path) if path.suffix == ".npy" else torch.load(path, weights_only=False)


def assert_alike(found, wanted):
    """Only the values of floats may differ, and little."""
    assert type(found) is type(wanted)
    if isinstance(wanted, torch.nn.Module):
        assert_alike(found.state_dict(), wanted.state_dict())
    elif isinstance(wanted, dict):
        assert list(found) == list(wanted)
        assert_alike(list(found.values()), list(wanted.values()))
    elif isinstance(wanted, list | tuple | collections.deque):
        for pair in zip(found, wanted, strict=True):
            assert_alike(*pair)
    elif (
        isinstance(wanted, torch.Tensor) and wanted.dtype == torch.float32 and not wanted.is_sparse
    ):
        assert (found.shape, found.stride()) == (wanted.shape, wanted.stride())
        assert relative_error(found.detach(), wanted.detach()) < 0.05
    elif isinstance(wanted, np.ndarray) and wanted.dtype.kind == "f":
        assert (found.dtype, found.strides) == (wanted.dtype, wanted.strides)
        assert relative_error(found.astype("f8"), wanted.astype("f8")) < 0.05
    else:
        assert repr(found) == repr(wanted)


@pytest.mark.parametrize("name", SAVERS)
def test_a_budget_changes_values_and_nothing_else(name):
    new, _ = save_pair(name)
    trip(new, name, max_bytes=45_000)
    assert 0.95 * 45_000 <= size("p.shoe") <= 45_000
    assert_alike(load(name), load(new))


@pytest.mark.parametrize("name", [name for name in SAVERS if "." in name])
def test_a_file_that_is_cut_or_damaged_comes_back_as_it_is(name):
    data = Path(save_pair(name)[0]).read_bytes()
    random = np.random.default_rng(0)
    for trial in range(12):
        damaged = bytearray(data[: random.integers(len(data))] if trial < 2 else data)
        for place in random.integers(-400, 400, 3):
            damaged[place % len(damaged)] = random.integers(256)
        Path(name).write_bytes(damaged)
        trip(name, f"out-{name}")
        assert contents(f"out-{name}") == damaged


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_other_compressions_come_back_with_their_tensors(method):
    np.savez("in.npz", w=normal(0, 50, 60))
    rezip("in.npz", method)
    trip("in.npz", "out.npz")
    assert contents("out.npz") == contents("in.npz")
    assert_same_bits(shoestring.unpack(contents("p.shoe")), {"w": normal(0, 50, 60)})


def test_narrow_floats_are_tensors():
    codes = torch.randint(256, (64, 32), dtype=torch.uint8)
    kinds = ("float4_e2m1fn_x2", "float8_e8m0fnu", "float8_e5m2", "bfloat16", "uint16")
    tensors = {kind: codes.clone().view(getattr(torch, kind)) for kind in kinds}
    safetensors.torch.save_file(tensors, "in.safetensors")
    torch.save(tensors, "in.pt")
    for source, other in (("in.safetensors", "out.pt"), ("in.pt", "out.safetensors")):
        trip(source, other)
        for found in (load(other), shoestring.unpack(contents("p.shoe"), framework="torch")):
            assert {name: x.dtype for name, x in found.items()} == {
                n: x.dtype for n, x in tensors.items()
            }
            assert all(torch.equal(x.view(torch.uint8), codes) for x in found.values())


def test_nothing_in_a_file_runs_and_torch_is_not_needed():
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("sprung"),)

    Path("in").mkdir()
    torch.save({"w": torch.ones(3), "trap": Trap()}, "in/pytorch_model.bin")
    Path("in/b.pth").write_bytes(pickle.dumps(Trap()))
    Path("in/.metadata").write_bytes(pickle.dumps(Trap()))
    np.savez("in/c.npz", w=np.array([Trap()] * 9000))
    script = (
        "import sys, shoestring; sys.modules['torch'] = sys.modules['ml_dtypes'] = None;"
        "shoestring.pack_path('in', 'p.shoe'); shoestring.unpack_path('p.shoe', 'out')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert (done.stdout, done.stderr) == (b"", b"")
    assert contents("out") == contents("in")
    assert list(shoestring.unpack(contents("p.shoe"))) == ["w"]
    assert not Path("sprung").exists()


@pytest.mark.parametrize("base", [None, "old", "old.safetensors", f"old/{INDEX}"])
@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_a_sharded_folder_comes_back(base, suffix):
    new, old = model_pair()
    save_folder("new", new, suffix=suffix)
    save_folder("old", old, shards=3)
    trip("new", "out-1.5", base)
    assert contents("out-1.5") == contents("new")
    found = shoestring.unpack(contents("p.shoe"), old)
    assert shoestring.fingerprint(found) == shoestring.fingerprint(new)


def test_a_folder_keeps_all_that_is_in_it():
    save_folder("in", model_pair()[0])
    for folder in (".git/objects", "empty/deeper", "private"):
        Path("in", folder).mkdir(parents=True)
    names = [
        ".hidden",
        ".git/HEAD",
        "back\\slash",
        "new\nline",
        os.fsdecode(b"caf\xe9"),
        "old.shoe",
    ]
    for name in names:
        Path("in", name).write_bytes(os.fsencode(name) * 9)
    Path("in/nothing").touch()
    Path("in/run.sh").touch(0o755)
    Path("in/private").chmod(0o700)
    links = {
        "latest": "extra",
        "gone": "nowhere",
        "loop": "loop",
        "extra/c": "../config.json",
        "up": "..",
    }
    for name, target in links.items():
        Path("in", name).symlink_to(target)
    report = trip("in")
    assert contents("out") == contents("in")
    assert [Path("out", name).stat().st_mode & 0o777 for name in ("run.sh", "private")] == [
        Path("in", name).stat().st_mode & 0o777 for name in ("run.sh", "private")
    ]
    assert {*names, "nothing"} <= report.files.keys()
    assert report.links == links
    assert report.notes == ["links packed without what they lead to: 'up'"]


def test_links_to_files_elsewhere_travel_as_files_and_pipes_do_not():
    Path("snapshot").mkdir()
    Path("snapshot/model.safetensors").symlink_to("../new.safetensors")
    os.mkfifo("snapshot/pipe")
    notes = trip("snapshot", base="old.safetensors").notes
    assert contents("out") == {"model.safetensors": contents("new.safetensors")}
    assert [note.rpartition(": ")[2] for note in notes] == ["'pipe'", "'model.safetensors'"]


@pytest.mark.parametrize("name", ["nothing", "model.gguf", "run.ckpt/"])
def test_what_is_empty_or_unknown_comes_back(name):
    if name.endswith("/"):
        Path(name).mkdir()
    else:
        Path(name).write_bytes(b"GGUF" * 99 * ("." in name))
    trip(name, f"out-{name}")
    assert contents(f"out-{name}") == contents(name)


def test_an_unknown_container_gains_from_its_base_even_if_that_has_grown():
    old = np.random.default_rng(0).bytes(9 << 20)
    Path("old.gguf").write_bytes(old)
    Path("new.gguf").write_bytes(old[:5_000_000] + b"inserted" + old[5_000_000:])
    shoestring.pack_path("new.gguf", "p.shoe", "old.gguf")
    assert size("p.shoe") < 20_000
    Path("old.gguf").write_bytes(old + b"one more line")
    shoestring.unpack_path("p.shoe", "out.gguf", "old.gguf")
    assert contents("out.gguf") == contents("new.gguf")
    Path("old.gguf").write_bytes(old[::-1])
    with pytest.raises(shoestring.WrongBase, match=r"old\.gguf"):
        shoestring.unpack_path("p.shoe", "out.gguf", "old.gguf")


def test_more_files_than_may_be_open():
    for step, age in enumerate(("old", "new")):
        Path(age).mkdir()
        for i in range(300):
            safetensors.numpy.save_file({f"e{i}": np.full(4, i + step)}, f"{age}/{i}.safetensors")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        trip("new", base="old")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert contents("out") == contents("new")
    assert len(read_model(Path("out"))) == 300


@pytest.mark.parametrize("index", ["{", '{"weight_map": {"a": "../new.safetensors", "b": "gone"}}'])
def test_a_damaged_index_costs_nothing(index):
    save_folder("new", model_pair()[0])
    Path("new", INDEX).write_text(index)
    trip("new", base="old.safetensors")
    assert contents("out") == contents("new")
    assert len(shoestring.inspect(contents("p.shoe")).entries) == len(model_pair()[0])


@pytest.mark.parametrize("budget", [{}, {"ratio": 9}])
def test_threads_do_not_change_the_packet(budget):
    safetensors.numpy.save_file({str(i): normal(i, 700 * i + 1, 2500) for i in range(3)}, "in")
    packets = []
    for threads in (1, 3):
        shoestring.pack_path("in", "p.shoe", threads=threads, effort="fast", **budget)
        packets.append(contents("p.shoe"))
    assert packets[0] == packets[1]
    shoestring.unpack_path("p.shoe", "out", threads=3)
    assert_same_bits(read_model(Path("out")), shoestring.unpack(packets[0]))
