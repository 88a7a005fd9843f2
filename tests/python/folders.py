"""Checkpoints on disk for the tests, and ways to compare them."""

import json
import os
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

import shoestring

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


def contents(path):
    """A file's bytes, or all that is in a folder."""
    path = Path(path)
    if path.is_symlink():
        return "link", str(path.readlink())
    if path.is_dir():
        return {name: contents(path / name) for name in sorted(os.listdir(path))}  # noqa: PTH208
    return path.read_bytes()


def size(path):
    return Path(path).stat().st_size


def trip(path, output="out", base=None, **options):
    """Packs to p.shoe and unpacks, and gives what packing reported."""
    report = shoestring.pack_path(path, "p.shoe", base, **options)
    shoestring.unpack_path("p.shoe", output, base)
    return report


def relative_error(found, wanted):
    found, wanted = (torch.as_tensor(x).double() for x in (found, wanted))
    return float((found - wanted).norm() / wanted.norm())
