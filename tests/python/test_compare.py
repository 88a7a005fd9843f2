"""`shoestring compare` tells the truth about a user's own files."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch

import shoestring
from samples import low_rank, model_pair, nbytes, normal, snr
from shoestring import _core

BOTH = "compare new.safetensors --base old.safetensors"


def test_the_figures_are_those_of_real_packets(run):
    found = json.loads(run(f"{BOTH} --ratio 20x --max-bytes 3 kB --json"))
    new, old = (safetensors.numpy.load_file(f"{age}.safetensors") for age in ("new", "old"))
    assert found["nbytes"] == nbytes(model_pair()[0])
    trials = {(trial["codec"], trial["budget"]): trial for trial in found["trials"]}
    assert trials["lossless", None]["snr"] is None

    trial = trials["best", "3 kB"]
    data = shoestring.pack(new, old, max_bytes=3000)
    decoded = shoestring.unpack(data, old)
    floats = [name for name, array in new.items() if array.ndim]
    joined = (np.concatenate([model[k].ravel() for k in floats]) for model in (new, decoded, old))
    assert trial["nbytes"] == len(data)
    assert trial["snr"] == pytest.approx(snr(*joined))
    seconds = trial["pack_seconds"] + trial["unpack_seconds"]
    link = trial["pays_below_bits_per_second"] / 8
    assert seconds + len(data) / link == pytest.approx(found["nbytes"] / link)
    assert trials["fast", "20x"]["snr"] > trial["snr"]


def test_it_lists_budgets_names_the_worst_tensor_first_and_plots(run):
    lines = run(BOTH).splitlines()
    assert sum(line.startswith("best ") for line in lines) == 5
    worst = lines.index(next(line for line in lines if line.startswith("tensor")))
    assert lines[worst + 2].startswith("fc.weight")
    assert Path("shoestring-compare.png").read_bytes().startswith(b"\x89PNG")


def test_a_budget_that_is_too_small_is_named_and_the_others_go_on(run):
    out = run(f"{BOTH} --max-bytes 20 --ratio 10")
    assert "a cap of 20 bytes is too small" in out
    assert "10x" in out


def test_any_dtype_and_any_name_will_do(run):
    name = "$\\bad{$ [red]\x1b[2J\n重み"
    model = {
        name: torch.from_numpy(low_rank(0, 100, 200, rank=2)).bfloat16().T,
        "mask": torch.tensor([1.0, -torch.inf, torch.nan]),
        "z": torch.ones(50, dtype=torch.complex64),
        "huge": torch.from_numpy(normal(1, 50, dtype=np.float64, scale=1e300)),
        "none": torch.zeros(0, 3),
        "flag": torch.tensor(True),
    }
    torch.save(model, "$\\bad{$重.pt")
    out = run("compare --ratio 10 -o plot.svg", "$\\bad{$重.pt")
    assert "\x1b" not in out
    assert "nan" not in out
    assert Path("plot.svg").stat().st_size > 0


def test_an_unchanged_model_is_exact_at_every_budget(run):
    safetensors.numpy.save_file(
        {"w": normal(0, 300, 300, dtype=ml_dtypes.bfloat16)}, "a.safetensors"
    )
    assert run("compare a.safetensors --base a.safetensors").count("exact") == 13 + len(
        _core.codec_names()
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("new.safetensors -o plot.txt", "must end in .png"),
        ("new.safetensors --base other.safetensors", "shape"),
        ("empty.safetensors", "no tensors"),
        ("new.safetensors --ratio 0", "above 0"),
    ],
)
def test_bad_input_is_one_line(run, flags, words):
    safetensors.numpy.save_file(model_pair()[1] | {"fc.bias": normal(0, 3)}, "other.safetensors")
    safetensors.numpy.save_file({}, "empty.safetensors")
    assert words in run(f"compare {flags}", fails=True)
