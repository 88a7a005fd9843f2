"""Tensors find their twins in a base that has other names or sizes."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import shoestring
from folders import contents, relative_error, size, trip
from samples import normal

pytestmark = pytest.mark.usefixtures("run")
OLD = {
    "embed": normal(0, 500, 64),
    "layer.w": normal(1, 128, 128),
    "layer.cube": normal(2, 6, 20, 30),
}
NEW = {name: x + normal(9, *x.shape, scale=0.02) for name, x in OLD.items()}


def packed(new, old=OLD, **options):
    safetensors.numpy.save_file(
        {n: np.ascontiguousarray(x) for n, x in new.items()}, "new.safetensors"
    )
    safetensors.numpy.save_file(old, "old.safetensors")
    report = trip("new.safetensors", "out.safetensors", "old.safetensors", **options)
    found = safetensors.numpy.load_file("out.safetensors")
    assert shoestring.fingerprint(
        shoestring.unpack(contents("p.shoe"), old)
    ) == shoestring.fingerprint(found)
    return found, report.notes


@pytest.mark.parametrize(
    ("name", "shape"),
    [("embed", (503, 64)), ("embed", (500, 65)), ("embed", (400, 64)), ("layer.cube", (7, 19, 31))],
)
def test_a_resized_tensor_uses_the_part_in_common(name, shape):
    common = tuple(slice(min(pair)) for pair in zip(shape, OLD[name].shape, strict=True))
    resized, is_rim = normal(5, *shape), np.ones(shape, bool)
    resized[common], is_rim[common] = NEW[name][common], False
    _, notes = packed(NEW | {name: resized})
    assert contents("out.safetensors") == contents("new.safetensors")
    assert notes == [f"resized since the base, and packed against the part in common: {name!r}"]

    found, _ = packed(NEW | {name: resized}, ratio=25)
    assert relative_error(found[name][common], resized[common]) < 0.02
    assert np.array_equal(found[name][is_rim], resized[is_rim])
    for use in (shoestring.Aggregator(OLD).add, lambda data: shoestring.apply(data, OLD)):
        with pytest.raises(shoestring.WrongBase, match=name):
            use(contents("p.shoe"))


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.module.", "model.", "base_model.model."])
@pytest.mark.parametrize("is_in_base", [False, True])
def test_prefixes_are_seen_through(prefix, is_in_base):
    wrapped = {prefix + name: x for name, x in (OLD if is_in_base else NEW).items()}
    new, old = (NEW, wrapped) if is_in_base else (wrapped, OLD)
    found, notes = packed(new, old, ratio=50)
    assert (found.keys(), notes) == (new.keys(), [])
    assert all(relative_error(found[name], x) < 0.02 for name, x in new.items())


@pytest.mark.parametrize(
    "stranger",
    [
        {"head": normal(3, 64, 64)},
        {"layer.w": normal(3, 32, 128)},
        {"layer.cube": NEW["layer.cube"].astype("f8")},
    ],
    ids=["new", "made anew", "of another dtype"],
)
@pytest.mark.parametrize("budget", [{"ratio": 5}, {"snr": 3}])
def test_a_tensor_with_no_twin_is_exact_or_says_what_it_needs(stranger, budget):
    (name,) = stranger
    found, notes = packed(NEW | stranger, **budget)
    assert np.array_equal(found[name], stranger[name])
    assert f"packed whole: {name!r}" in notes[0]
    with pytest.raises(shoestring.BudgetTooSmall, match=f"{name}' has no twin") as refused:
        packed(NEW | stranger, ratio=100)
    found, _ = packed(NEW | stranger, max_bytes=refused.value.minimum)
    assert np.array_equal(found[name], stranger[name])


def test_another_model_under_a_known_file_name_is_no_twin():
    for folder, model in (
        ("old", OLD),
        ("new", NEW),
        ("new/reward", {"layer.w": normal(7, 128, 128)}),
    ):
        Path(folder).mkdir()
        safetensors.numpy.save_file(model, f"{folder}/model.safetensors")
    notes = trip("new", base="old", ratio=4).notes
    assert contents("out/reward") == contents("new/reward")
    assert notes == [
        "with no twin in the base, and packed whole: 'reward/model.safetensors/layer.w'"
    ]


def test_a_tied_embedding_that_has_grown_travels_once_and_stays_tied():
    grown = torch.from_numpy(np.concatenate([NEW["embed"], normal(5, 2, 64)]))
    torch.save({"embed": grown, "head": grown}, "new.pt")
    safetensors.numpy.save_file({"embed": OLD["embed"]}, "old.safetensors")
    trip("new.pt", "out.pt", "old.safetensors", ratio=20)
    assert size("p.shoe") <= grown.nbytes / 20
    found = torch.load("out.pt")
    assert found["embed"].data_ptr() == found["head"].data_ptr()
    assert relative_error(found["head"], grown) < 0.02


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"layer.w": OLD["layer.w"] + 1}, "'layer.w' has other values"),
        ({"layer.w": OLD["layer.w"][:5]}, r"'layer.w' is float32 \(5, 128\)"),
        ({"more": np.ones(2)}, "'more' was not in"),
        ({"layer.w": None}, "lacks tensor 'layer.w'"),
    ],
)
def test_a_wrong_base_is_told_by_its_tensor(change, cause):
    packed(NEW)
    wrong = {name: x for name, x in (OLD | change).items() if x is not None}
    safetensors.numpy.save_file(wrong, "wrong.safetensors")
    with pytest.raises(shoestring.WrongBase, match=cause):
        shoestring.unpack_path("p.shoe", "x.safetensors", "wrong.safetensors")
    with pytest.raises(shoestring.WrongBase, match=cause):
        shoestring.unpack(contents("p.shoe"), wrong)
    if "other values" in cause or "not in" in cause:
        with pytest.raises(shoestring.WrongBase, match=cause):
            shoestring.unpack(shoestring.pack(NEW, OLD), wrong)


def save_list(path, arrays):
    if path.endswith(".npz"):
        np.savez(path, *arrays)
    else:
        torch.save([torch.from_numpy(x) for x in arrays], path)


@pytest.mark.parametrize("base", ["old.npz", "old.pt"])
@pytest.mark.parametrize("suffix", [".npz", ".pt"])
def test_a_saved_list_is_the_list(base, suffix):
    old = [normal(i, 5 + i) for i in range(12)]
    new = [x * 2 for x in old]
    save_list(base, old)
    Path("u.shoe").write_bytes(shoestring.pack(new, old))
    shoestring.unpack_path("u.shoe", "out.npz", base)
    with np.load("out.npz") as found:
        assert all(np.array_equal(found[f"arr_{i}"], x) for i, x in enumerate(new))

    save_list(f"new{suffix}", new)
    assert trip(f"new{suffix}", f"out{suffix}", base).notes == []
    assert contents(f"out{suffix}") == contents(f"new{suffix}")
    shoestring.apply(contents("p.shoe"), old)
    assert shoestring.fingerprint(old) == shoestring.fingerprint(new)


@pytest.mark.parametrize("family", ["GPT2", "T5"])
def test_a_saved_model_and_its_state_dict_are_one_base(family):
    transformers = pytest.importorskip("transformers")
    if family == "GPT2":
        config = transformers.GPT2Config(
            vocab_size=99, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
        )
        model = transformers.GPT2LMHeadModel(config)
    else:
        config = transformers.T5Config(
            vocab_size=99, d_model=16, d_ff=16, num_layers=1, num_heads=2
        )
        model = transformers.T5ForConditionalGeneration(config)
    model.save_pretrained("old")
    old = {name: x.clone() for name, x in model.state_dict().items()}
    model.get_input_embeddings().weight.data += 0.01
    model.save_pretrained("new")
    wanted = shoestring.fingerprint(model.state_dict())

    shoestring.pack_path("new", "p.shoe", "old")
    assert shoestring.fingerprint(shoestring.unpack(contents("p.shoe"), old)) == wanted
    worker = type(model).from_pretrained("old")
    shoestring.apply(contents("p.shoe"), worker.state_dict())
    assert shoestring.fingerprint(worker.state_dict()) == wanted

    Path("u.shoe").write_bytes(shoestring.pack(model.state_dict(), old))
    shoestring.unpack_path("u.shoe", "out", "old")
    assert contents("out") == contents("new")
