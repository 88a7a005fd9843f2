"""Seeded inputs that lead the library's encoder into each branch of the format."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import safetensors.numpy

import forge
import shoestring
from reference.tensors import DTYPES, RECORDS
from shoestring import ByName, ByRole, BySize, Indices

BF16 = ml_dtypes.bfloat16
LOSSY = [*DTYPES[:8], *DTYPES[18:]]
EXTRAS = {
    "no": False,
    "yes": True,
    "least": -(2**63),
    "loss": 0.31,
    "site": "Zürich",
    "mixed": [True, 7, -0.5, "x"],
    "none": [],
}
# The encoder turns to Rice codes in packets of this many values.
BALLAST = {"zeros": np.zeros(2**21, np.float16)}
CASES = {}


class Case(NamedTuple):
    data: bytes
    base: dict | list | None = None


class Draw:
    """Makes arrays from one seed."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def normal(self, *shape, dtype=np.float32, scale=1.0):
        values = self.random.standard_normal(shape) * scale
        if np.dtype(dtype).kind == "c":
            values = values + 1j * self.random.standard_normal(shape) * scale
        return np.asarray(values).astype(dtype)

    def mask(self, share, *shape):
        return self.random.random(shape) < share

    def bits(self, dtype, *shape):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        data = self.random.integers(0, 2 if dtype == np.bool_ else 256, size, np.uint8)
        return data.view(dtype).reshape(shape)

    def update(self, rows, columns):
        """Its scale varies by row and by column."""
        scales = np.exp(self.normal(rows, 1) + self.normal(columns, scale=0.7))
        return self.normal(rows, columns) * scales

    def low_rank(self, rows, columns, rank, noise=0.05):
        left = self.update(rows, rank) * 0.8 ** np.arange(rank, dtype=np.float32)
        return left @ self.normal(rank, columns) + self.normal(rows, columns, scale=noise)

    def smooth(self, rows, columns, rank):
        """Of low rank, with factors that change slowly from line to line."""
        left = self.normal(rows, rank).cumsum(0)
        return left @ self.normal(rank, columns).cumsum(1)

    def stepped(self, base, scale):
        change = self.normal(*base.shape, dtype=wide(base.dtype), scale=scale)
        return (base.astype(change.dtype) + change).astype(base.dtype)

    def nudged(self, base, share, reach=3):
        """A share of the values move by a few units in the last place."""
        new = base.copy()
        words = new.reshape(-1).view(f"u{min(base.itemsize, 8)}")
        moves = self.random.integers(-reach, reach + 1, words.size) * self.mask(share, words.size)
        words += moves.astype(words.dtype)
        return new

    def model(self, *shape, scale=0.25):
        """A tensor of each dtype that budgets apply to, after and before a step."""
        old = {dtype.name: self.normal(*shape, dtype=dtype) for dtype in LOSSY}
        return {name: self.stepped(array, scale) for name, array in old.items()}, old


def wide(dtype):
    return np.complex128 if dtype.kind == "c" else np.float64


def case(file_name):
    return lambda make: CASES.setdefault(file_name, make)


def run_command(line, folder):
    command = [sys.executable, "-m", "shoestring", *line.split()]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def packed_files(new, old, **options):
    """A checkpoint's packet, of a lone safetensors file."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("new.safetensors", "p.shoe", "old.safetensors")]
        safetensors.numpy.save_file(new, paths[0], {"epoch": "3"})
        safetensors.numpy.save_file(old, paths[2])
        shoestring.pack_path(*paths, threads=1, **options)
        return Case(paths[1].read_bytes(), old)


def packed(tensors, base=None, **options):
    return Case(shoestring.pack(tensors, base=base, threads=1, **options), base)


# The packet


@case("tied.shoe")
def _(draw):
    weight, bias = draw.normal(20, 30), draw.normal(90)
    old = {"embed": weight, "head": weight, "third": weight, "bias": bias}
    new = dict.fromkeys(("head", "embed", "third"), draw.stepped(weight, 0.1))
    return packed(new | {"bias": bias}, old, bits=1, effort="fast")


@case("tied-named.shoe")
def _(draw):
    w, m = draw.normal(10, 30), draw.normal(10, 30)
    policy = ByName({"w*": "topk(0.2)+fp16", "m*": "like(w1)+exp8"})
    return packed({"w1": w, "w2": w, "m1": m, "m2": m}, policy=policy)


@case("tied-forged.shoe")
def _(draw):
    """A chain of ties, each with a base or a `nonnegative` of its own, which no encoder writes."""
    old = [draw.normal(20) for _ in range(3)]
    entries = [
        forge.u8(3) + forge.coded("bf16", forge.u8(0) + draw.normal(20, dtype=BF16).tobytes()),
        forge.u8(0) + forge.layout(20) + forge.coded("tied", 0),
        forge.u8(1) + forge.coded("tied", 1, nonnegative=True),
    ]
    return Case(forge.packet(*entries, base=old, flags=2), old)


@case("raw-dtypes.shoe")
def _(draw):
    return packed({dtype.name: draw.bits(dtype, 2, 3) for dtype in DTYPES}, policy="raw")


@case("raw-header.shoe")
def _(draw):
    names = [f"layers.{i}.{kind}" for i in range(3) for kind in ("weight", "bias")]
    roles = ["parameter", "gradient", "activation", "optimizer", "control_variate", "buffer"]
    tensors = {name: draw.normal(3) for name in names}
    tensors |= {"": draw.normal(), "é": draw.normal(0, 5), "è": draw.normal(*[1] * 64)}
    tensors |= {"n" * 4096: draw.normal(2), "n" * 300: draw.normal(2)}
    return packed(tensors, roles=dict(zip(names, roles, strict=True)), extras=EXTRAS)


@case("raw-nothing.shoe")
def _(_draw):
    return packed({})


@case("raw-list.shoe")
def _(draw):
    return packed([draw.normal(length) for length in range(12)], policy="raw")


@case("lossless-list.shoe")
def _(draw):
    old = [draw.normal(20 + length) for length in range(12)]
    return packed([draw.nudged(array, 0.3) for array in old[:11]], old)


@case("lossless-manifest.shoe")
def _(draw):
    """From the command line, where a tensor may also be new to the base."""
    old = {"z": draw.normal(100), "kept": draw.normal(50), "é": draw.normal(9)}
    new = {"z": draw.nudged(old["z"], 0.2), "new": draw.normal(200), "kept": draw.normal(5, 10)}
    return packed_files(new, old)


@case("lossless-lines.shoe")
def _(draw):
    """Exponents are coded less an offset for each row and each column."""
    squares = np.exp(draw.normal(40, 1, scale=4) + draw.normal(70, scale=3) + draw.normal(40, 70))
    return packed({"squares": squares.astype(BF16), "short": squares.repeat(2)[:5000]})


@case("lossless-resized.shoe")
def _(draw):
    """Axes grow and shrink, and a name has a wrapper."""
    old = {name: draw.normal(6, 5, 4) for name in ("rows", "both", "fewer", "wrapped")}
    new = {name: draw.nudged(array, 0.2) for name, array in old.items()}
    new["rows"] = np.concatenate([new["rows"], draw.normal(2, 5, 4)])
    new["both"] = np.concatenate([new["both"], draw.normal(6, 1, 4)], axis=1)[:, :, :3].copy()
    new["fewer"] = new["fewer"][:4, :3].copy()
    new["module.wrapped"] = new.pop("wrapped")
    return packed_files(new, old)


@case("lowrank-moments.shoe")
def _(draw):
    """Second moments go by their logarithms, and a first moment leaves its stale base."""

    def state(scales):
        squares = scales * np.exp(draw.normal(96, 128, scale=0.3))
        vectors = {f"{dtype}.exp_avg_sq": squares[0].astype(dtype) for dtype in ("f2", "f8")}
        return {"exp_avg": draw.normal(500), "exp_avg_sq": squares, **vectors}

    scales = np.exp(draw.normal(96, 1, scale=2) + draw.normal(1, 128) - 12)
    return packed_files(
        state(scales * np.exp(draw.normal(96, 1, scale=3))), state(scales), ratio=12
    )


@case("lowrank-logarithms.shoe")
def _(draw):
    """Outside a checkpoint too: against a base, and where the base is ignored."""
    scales = np.exp(draw.normal(40, 1, scale=2) + draw.normal(1, 64) - 12)
    old = {"a.exp_avg_sq": scales, "b.exp_avg_sq": 0 * scales, "weight": draw.normal(40, 64)}
    new = {name: scales * np.exp(draw.normal(40, 64, scale=0.3)) for name in list(old)[:2]}
    return packed(new | {"weight": draw.stepped(old["weight"], 0.1)}, old, ratio=12)


@case("tied-base.shoe")
def _(draw):
    """The header names a tie in the base, and an entry has a name of its own."""
    weight, codes = draw.normal(20, 8), draw.bits(np.uint8, 30).view(RECORDS[21])
    old = {"embed": weight, "head": weight, "codes": codes}
    moved = draw.nudged(weight, 0.3)
    return packed({"embed": moved, "head": moved, "_orig_mod.codes": codes[::-1]}, old)


@case("tied.sender")
def _(draw):
    sender, weight = shoestring.Sender(ratio=4), draw.normal(20, 8)
    sender.pack({"embed": weight, "bias": draw.normal(8), "head": weight})
    return Case(sender.save())


@case("tied.publisher")
def _(draw):
    weight = draw.normal(20, 8)
    publisher = shoestring.Publisher({"embed": weight, "bias": draw.normal(8), "head": weight})
    publisher.publish({"embed": weight + 1})
    return Case(publisher.save())


def with_manifest(draw, names, shards, files=None, contents=b""):
    entries = [
        forge.name(name.encode()) + forge.PAIR + forge.coded("raw", b"\0" + values.tobytes())
        for name, values in zip(names, draw.normal(len(names), 2), strict=True)
    ]
    entries.append(forge.name(b"twin") + forge.PAIR + forge.coded("tied", 0))
    line = json.dumps([shards, files or {}]).encode()
    return Case(forge.packet(*entries, manifest=line + b"\n" + contents))


@case("raw-tree.shoe")
def _(draw):
    """A torch checkpoint with every kind of node."""
    versions = ["dict", None, ["", ["dict", None, ["version", 1]]]]
    items = [
        ["model", ["ordered", versions, None]],
        ["trained", ["parameter", True]],
        [7, ["list", ["tensor"], ["same", 0]]],
        ["scalars", ["tuple", 3, float("inf"), None, "text"]],
        ["sequences", ["list", ["set", 1], ["size", 2, 5]]],
        ["mappings", ["list", ["counter", None, ["a", 2]], ["namespace", None, ["rate", 0.5]]]],
        ["others", ["list", ["bytes", "6162"], ["dtype", "float16"], ["device", "cpu"]]],
    ]
    shard = [4, {}, ["dict", None, *items], ""]
    return with_manifest(draw, ["weight", "trained", "7/0"], [shard])


@case("raw-folder.shoe")
def _(draw):
    shards = [[2, {"format": "pt"}, None, "one.safetensors"], [1, {}, None, "two.safetensors"]]
    files = {"config.json": 2, "notes/a.txt": 5}
    return with_manifest(draw, ["a", "b"], shards, files, b"{}hello")


# lossless


@case("lossless-planes.shoe")
def _(draw):
    tensors = {dtype.name: draw.normal(300, dtype=dtype) for dtype in LOSSY}
    tensors |= {dtype.name: draw.random.integers(0, 9, 200).astype(dtype) for dtype in DTYPES[8:18]}
    tensors |= {f"{k} bits": draw.random.integers(0, 2**k, 300, np.uint16) for k in range(1, 8)}
    return packed(
        tensors
        | {
            "signed": draw.normal(400, dtype=np.int32, scale=500),
            "entropy": draw.normal(6000, dtype=BF16),
            "constant": np.full(500, 1.5, np.float32),
            "special": np.tile(np.array([np.nan, np.inf, -np.inf, -0.0, 1e-42], np.float32), 40),
        }
    )


@case("lossless-scattered.shoe")
def _(draw):
    shares = {"few": 0.002, "many": 0.1}
    return packed(
        {name: draw.normal(100, 200) * draw.mask(p, 100, 200) + 0 for name, p in shares.items()}
    )


@case("lossless-running.shoe")
def _(draw):
    old = {dtype.name: draw.normal(150, dtype=dtype) for dtype in LOSSY}
    old |= {dtype.name: draw.bits(dtype, 150) for dtype in DTYPES[8:18]}
    new = {name: draw.nudged(array, 0.3) for name, array in old.items() if name != "bool"}
    return packed(new | {"bool": old["bool"] ^ draw.mask(0.05, 150)}, old)


@case("lossless-bands.shoe")
def _(draw):
    old = {"few": draw.normal(80, 100), "many": draw.normal(200, 200)}
    new = {"few": draw.stepped(old["few"], 2e-5), "many": draw.stepped(old["many"], 4e-4)}
    new, old = ({name: x.astype(BF16) for name, x in model.items()} for model in (new, old))
    for dtype in DTYPES[:3] + DTYPES[4:8]:
        master = draw.normal(1500, dtype=np.float64)
        scale = 0.05 * float(ml_dtypes.finfo(dtype).eps)
        old[dtype.name] = master.astype(dtype)
        new[dtype.name] = draw.stepped(master, scale).astype(dtype)
    return packed(new, old)


@case("lossless-rice.shoe")
def _(draw):
    old = {"w": draw.normal(100, 100, dtype=BF16)} | BALLAST
    return packed(old | {"w": draw.nudged(old["w"], 0.1)}, old)


@case("lossless-voted.shoe")
def _(draw):
    masters = {name: draw.normal(300, 70, scale=0.05) for name in ("columns", "noise")}
    moved = {
        "columns": masters["columns"] + draw.normal(70, scale=4e-6),
        "noise": draw.stepped(masters["noise"], 4e-6),
    }
    new, old = ({name: x.astype(BF16) for name, x in model.items()} for model in (moved, masters))
    for dtype in (np.dtype(np.int8), DTYPES[4]):
        old[dtype.name] = draw.normal(9000, dtype=dtype, scale=9)
        new[dtype.name] = draw.nudged(old[dtype.name], 0.05)
    return packed(new, old)


@case("lossless-result.shoe")
def _(draw):
    old = {"w": draw.normal(20)}
    return Case(shoestring.Publisher(old).publish({"w": draw.stepped(old["w"], 0.1)}), old)


@case("lossless-tokens.shoe")
def _(draw):
    old = {
        "float32": draw.normal(60, 80),
        "float64": draw.normal(40, 80, dtype=np.float64),
        "crossing": draw.normal(80, 80, dtype=BF16),
        "idle": draw.normal(100, 80, dtype=np.float16),
        "shifted": draw.normal(60, 80, dtype=BF16).astype(np.float32),
        "int32": draw.normal(60, 80, dtype=np.int32, scale=1e4),
        "int64": draw.normal(60, 80, dtype=np.int64, scale=100),
    }
    scales = [1e-4, 1e-13, 0.1, 0.01, 0.05, 30, 5]
    new = {
        name: draw.stepped(x, scale) for (name, x), scale in zip(old.items(), scales, strict=True)
    }
    new["idle"] = np.where(draw.mask(0.4, 100, 1), old["idle"], new["idle"])
    new["shifted"] = new["shifted"].astype(BF16).astype(np.float32)
    new["int64"], old["int64"] = new["int64"] * 16, old["int64"] * 16
    return packed(new, old)


def tiled(draw, dtype):
    """Scattered values in two rows of two tiles, of which one is empty, and in a short last row."""
    matrix = np.zeros((1025, 2051), dtype)
    rows, columns = draw.random.integers(0, [[1025], [2051]], (2, 300))
    matrix[rows, columns] = draw.normal(300)
    matrix[:513, 1026:] = 0
    return {
        "matrix": matrix,
        "vector": (draw.normal(1000) * draw.mask(0.05, 1000) + 0).astype(dtype),
    }


@case("lossless-tiles.shoe")
def _(draw):
    return packed(tiled(draw, BF16))


# auto, relative and lowrank


@case("auto-tiles.shoe")
def _(draw):
    return packed(tiled(draw, np.float32), snr=20, effort="fast")


@case("auto-adaptive.shoe")
def _(draw):
    tensors = {
        "classes": draw.update(120, 200),
        "signs": draw.low_rank(100, 100, 1),
        "kernel": draw.update(32, 144).reshape(32, 16, 3, 3),
        "narrow": draw.update(333, 10),
    }
    return packed(tensors, bits=0.25, effort="fast")


@case("auto-ones.shoe")
def _(draw):
    return packed({"w": draw.normal(60, 100)}, max_bytes=90, effort="fast")


@case("auto-rice.shoe")
def _(draw):
    return packed({"w": draw.update(100, 200)} | BALLAST, max_bytes=800, effort="fast")


@case("auto-rice-ones.shoe")
def _(draw):
    return packed({"w": draw.normal(99, 70)} | BALLAST, max_bytes=250, effort="fast")


@case("auto-dense.shoe")
def _(draw):
    return packed({"w": draw.update(200, 200), "v": draw.normal(40001)}, bits=3, effort="fast")


@case("auto-dtypes.shoe")
def _(draw):
    return packed(*draw.model(10, 30), snr=12, effort="fast")


@case("auto-verbatim.shoe")
def _(draw):
    tensors = {"sparse": draw.normal(10, 30), "dense": draw.normal(200, 200)}
    for array in tensors.values():
        array[3, 4:7] = [1e12, -3e11, 1e6]
    return packed(tensors, bits=6, effort="fast")


@case("auto-extremes.shoe")
def _(draw):
    old = {
        "tiny": draw.normal(300, scale=1e-39),
        "huge": draw.normal(300, scale=3e37),
        "tiny64": draw.normal(300, dtype=np.float64, scale=1e-300),
        "huge64": draw.normal(300, dtype=np.float64, scale=1e300),
    }
    new = {name: array[::-1] for name, array in old.items()}
    for dtype in DTYPES[2], *DTYPES[4:8]:
        largest = float(ml_dtypes.finfo(dtype).max)
        old[dtype.name] = draw.normal(300, dtype=dtype, scale=largest / 8)
        new[dtype.name] = np.clip(draw.normal(300, scale=largest), -largest, largest).astype(dtype)
    return packed(new, old, snr=10, effort="fast")


@case("auto-nonnegative.shoe")
def _(draw):
    old = {"v": draw.normal(20, 30), "quiet": draw.normal(50, scale=1e-4)}
    new = {name: np.maximum(array[::-1], 0) for name, array in old.items()}
    return packed(new, old, bits=1, effort="fast")


@case("relative.shoe")
def _(draw):
    old = {f"{dtype.name}.running_mean": draw.normal(64, dtype=dtype) for dtype in LOSSY}
    old["running_var"] = np.exp(draw.normal(64, scale=3))
    new = {name: draw.stepped(array, 0.1) for name, array in old.items()}
    new["running_var"] = old["running_var"] * np.exp(draw.normal(64, scale=0.3))
    return packed(new, old, snr=10)


@case("relative-alone.shoe")
def _(draw):
    largest = np.finfo(np.float32).max
    mean = np.array([*draw.normal(60), largest, -largest, 0, -0.0, 1e-44], np.float32)
    return packed({"running_mean": mean, "running_var": np.abs(mean)}, snr=10)


@case("lowrank.shoe")
def _(draw):
    tensors = {"wide": draw.low_rank(70, 130, 3), "tall": draw.low_rank(150, 20, 2)}
    return packed(tensors | {"square": draw.low_rank(64, 64, 2)}, snr=22)


@case("lowrank-taps.shoe")
def _(draw):
    return packed({"w": draw.smooth(150, 200, 4)}, snr=35)


@case("lowrank-interleaved.shoe")
def _(draw):
    return packed({"w": draw.normal(1024, 10) @ draw.normal(10, 2048)}, snr=10)


@case("lowrank-fine.shoe")
def _(draw):
    left = draw.normal(200, 2)
    left[::67] *= 30
    return packed({"w": left @ draw.normal(2, 100)}, snr=70)


@case("lowrank-dtypes.shoe")
def _(draw):
    old = {dtype.name: draw.normal(24, 64, dtype=dtype, scale=0.1) for dtype in LOSSY}
    old = {name: np.sign(array.real).astype(array.dtype) for name, array in old.items()}
    change = np.outer(draw.normal(24), draw.normal(64))
    new = {name: (x.astype(wide(x.dtype)) + change).astype(x.dtype) for name, x in old.items()}
    return packed(new, old, snr=15)


@case("lowrank-nonnegative.shoe")
def _(draw):
    return packed({"v": np.outer(draw.normal(60), draw.normal(2100)) ** 2}, snr=15)


# Named codecs


def add_quantizer(codec, recipes):
    @case(f"{codec}.shoe")
    def _(draw):
        """Every variant, with no base."""
        shape = (50, 90) if codec == "blockwise8" else (67, 9)
        tensors = {recipe: draw.normal(*shape, scale=0.2) for recipe in recipes}
        return packed(tensors, policy=ByName({recipe: recipe for recipe in recipes}))

    @case(f"{codec}-based.shoe")
    def _(draw):
        """With a base, in other dtypes, and with a selection."""
        dtypes = {"half": np.float16, "complex": np.complex128, "some": np.float32}
        old = {name: draw.normal(8, 25, dtype=dtype) for name, dtype in dtypes.items()}
        new = {name: draw.stepped(array, 0.1) for name, array in old.items()}
        new["some"] = np.abs(new["some"])
        policy = ByName({"some": f"topk(0.4)+{recipes[-1]}"}, default=recipes[-1])
        return packed(new, old, policy=policy)


add_quantizer("fp16", ["fp16", "fp16(scaled)", "fp16(upstream)"])
add_quantizer("bf16", ["bf16"])
for name in "meanstd16", "uniform8", "quantile8", "blockwise8", "signsplit8", "exp8":
    add_quantizer(name, [name, f"{name}(upstream)"])


@case("fp16-extremes.shoe")
def _(draw):
    tensors = {"huge": draw.normal(50, scale=1e37), "tiny": draw.normal(50, scale=1e-41)}
    tensors["huge"][0] = np.finfo(np.float32).max
    return packed(tensors, policy="fp16")


@case("meanstd16-extremes.shoe")
def _(draw):
    rows = draw.normal(3, 70) * np.array([[1e37], [1], [1e-40]], np.float32)
    rows[0, 0] = np.finfo(np.float32).max
    return packed({"w": rows}, policy="meanstd16")


@case("raw-selections.shoe")
def _(draw):
    recipes = {
        "early": "like(top)+bf16",
        "top": "topk(0.05)",
        "overlaps": "topk(0.1, upstream)",
        "given": Indices([0, 7, 8, 299], "raw"),
        "nonzero": "nonzero",
        "late": "like(given)",
    }
    old = {name: draw.normal(10, 30) for name in recipes}
    new = {name: draw.stepped(array, 0.1) for name, array in old.items()}
    new["nonzero"] = np.where(draw.mask(0.1, 10, 30), new["nonzero"], old["nonzero"])
    return packed(new, old, policy=ByName(recipes))


def sparse_tensors(draw):
    dtypes = np.float32, BF16, np.int16, np.complex64, np.bool_
    dense = [(draw.normal(9, 20, scale=50) * draw.mask(0.1, 9, 20) + 0).astype(d) for d in dtypes]
    return {array.dtype.name: array for array in dense} | {"zeros": np.zeros(7, np.float32)}


@case("sparse.shoe")
def _(draw):
    return packed({k: shoestring.Sparse.from_dense(x) for k, x in sparse_tensors(draw).items()})


@case("sparse-based.shoe")
def _(draw):
    new = {k: shoestring.Sparse.from_dense(x) for k, x in sparse_tensors(draw).items()}
    return packed(new, sparse_tensors(draw))


# Saved states


def small_model(draw):
    return {
        "fc.weight": draw.normal(12, 20),
        "half": draw.normal(90, dtype=BF16),
        "double": draw.normal(40, dtype=np.float64),
        "complex": draw.normal(20, dtype=np.complex64),
        "moment": draw.normal(60) ** 2,
        "bn.running_var": draw.normal(8) ** 2,
        "steps": draw.random.integers(0, 100, ()),
    }


def small_list(draw):
    return [draw.normal(20 + length) for length in range(11)]


def saved_sender(draw, model, rounds, **options):
    sender = shoestring.Sender(threads=1, **options)
    for _ in range(rounds):
        sender.pack(model(draw), base=model(draw))
    return Case(sender.save())


def saved_publisher(draw, model, rounds, **options):
    publisher = shoestring.Publisher(model, threads=1, **options)
    for step in range(rounds):
        array = model[0] if isinstance(model, list) else model["fc.weight"]
        array[draw.mask(0.2, *array.shape)] *= 1.5
        publisher.publish(model, extras=EXTRAS | {"step": step})
    return Case(publisher.save())


@case("fresh.sender")
def _(_draw):
    return Case(shoestring.Sender().save())


@case("receipts.sender")
def _(draw):
    return saved_sender(draw, small_model, 3, max_bytes=400, roles={"moment": "optimizer"})


@case("list.sender")
def _(draw):
    policy = ByName(["bf16", Indices([1, 5, 6], "fp16")], default="auto")
    return saved_sender(
        draw, small_list, 2, ratio=3, effort="fast", roles="gradient", policy=policy
    )


@case("policies.sender")
def _(draw):
    by_role = ByRole(gradient="uniform8", optimizer="exp8", default="topk(0.1)+signsplit8")
    policy = ByName({"fc.*": "auto", "*": BySize(50, less="fp16", greater_equal=by_role)})
    return saved_sender(draw, small_model, 2, snr=10, policy=policy)


@case("fresh.publisher")
def _(draw):
    return saved_publisher(draw, small_model(draw), 0)


@case("history.publisher")
def _(draw):
    model = small_model(draw)
    return saved_publisher(draw, model | {"head.weight": model["fc.weight"]}, 4, history=3)


@case("feedback.publisher")
def _(draw):
    return saved_publisher(draw, small_model(draw), 2, bits=4, error_feedback=True)


@case("cast.publisher")
def _(draw):
    return saved_publisher(draw, small_model(draw), 2, dtype="bfloat16")


@case("list.publisher")
def _(draw):
    return saved_publisher(draw, small_list(draw), 2)
