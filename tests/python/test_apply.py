"""Patching tensors where they lie."""

import platform
import re
import sys

import numpy as np
import pytest
import torch

import shoestring
from samples import DTYPES, assert_same_bits, bfloat16_step, copied, model_pair, noise, normal

LINUX = tuple(map(int, re.findall(r"\d+", platform.release()))) if sys.platform == "linux" else ()
SETTINGS = [
    {},
    {"ratio": 4},
    {"ratio": 100},
    {"ratio": 100, "effort": "fast"},
    {"policy": "topk(0.1)+signsplit8"},
    {"policy": "fp16"},
]
LAYOUTS = {
    "row-major": np.copy,
    "transposed": lambda x: x.T.copy().T,
    "reversed": lambda x: np.flip(np.flip(x).copy()) if x.ndim else x.copy(),
    "strided": lambda x: np.stack([x, x], -1)[..., 0],
}


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("has_base", [True, False])
def test_apply_gives_what_unpack_gives(setting, layout, has_base):
    new, old = model_pair()
    data = shoestring.pack(new, old if has_base else None, **setting)
    live = {name: LAYOUTS[layout](array) for name, array in old.items()}
    shoestring.apply(data, live)
    assert_same_bits(live, shoestring.unpack(data, old))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_patched_in_a_list(dtype):
    old = [noise(0, dtype, shape) for shape in ((), (0, 3), (50, 70), (9,))]
    new = [noise(1, dtype, ()), old[1], old[2].copy(), np.zeros(9, np.uint8).astype(dtype)]
    new[2][7, :5] = old[2][8, :5]
    shoestring.apply(shoestring.pack(new, old), old)
    assert [x.tobytes() for x in old] == [x.tobytes() for x in new]


def test_a_full_copy_clears_what_is_zero_or_sparse():
    live = {"zero": normal(0, 40, 40), "sparse": normal(1, 2, 3), "other": np.ones(2)}
    sparse = shoestring.Sparse(np.float32([5]), np.array([[1, 2]]), (2, 3))
    shoestring.apply(shoestring.pack({"zero": live["zero"] * 0 + 0, "sparse": sparse}), live)
    assert not live["zero"].any()
    assert live["sparse"].tolist() == [[0, 0, 0], [0, 0, 5]]
    assert live["other"].tolist() == [1, 1]


DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="GPU")),
]


def tied_model(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Embedding(300, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 300)
    )
    model[2].weight = model[0].weight
    return model.bfloat16()


@pytest.mark.parametrize("setting", SETTINGS[:2], ids=str)
@pytest.mark.parametrize("device", DEVICES)
def test_a_live_model_keeps_its_memory_and_its_ties(setting, device):
    model = tied_model(0).to(device)
    data = shoestring.pack(tied_model(1).state_dict(), model.state_dict(), **setting)
    wanted = shoestring.fingerprint(shoestring.unpack(data, model.state_dict()))
    place = model[0].weight.data_ptr()
    shoestring.apply(data, model.state_dict())
    assert shoestring.fingerprint(model.state_dict()) == wanted
    assert model[2].weight.data_ptr() == place


@pytest.mark.parametrize("device", DEVICES)
def test_ctrl_c_at_the_end_leaves_no_tensor_behind(monkeypatch, device):
    presses, postponed = [KeyboardInterrupt], []

    def announce(*arguments, whole=shoestring._apply.announce):
        if presses:
            raise presses.pop()
        whole(*arguments)

    monkeypatch.setattr(shoestring._apply, "announce", announce)
    monkeypatch.setattr(shoestring._core, "postpone_ctrl_c", lambda: postponed.append(True))
    weights = [torch.ones(3, device=device), torch.ones(3, device=device)]
    shoestring.apply(shoestring.pack([torch.zeros(3), torch.zeros(3)]), weights)
    assert all(weight._version > 0 and not weight.any() for weight in weights)
    assert postponed == [True]


def test_autograd_sees_the_change():
    weight = torch.nn.Parameter(torch.ones(3))
    loss = (weight * weight).sum()
    shoestring.apply(shoestring.pack([torch.zeros(3)]), [weight])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        frozen = torch.ones(3)
    shoestring.apply(shoestring.pack([torch.zeros(3)]), [frozen])
    assert not frozen.any()


def views_of(memory):
    return {
        "whole": memory,
        "transposed": memory.T,
        "rows": memory[10:20],
        "even": memory[:, ::2],
        "repeated": np.lib.stride_tricks.as_strided(memory[0], (3, 60), (0, 4)),
    }


def test_overlapping_views_are_patched_once():
    new, old = normal(0, 50, 60), normal(1, 50, 60)
    shoestring.apply(shoestring.pack(views_of(new), views_of(old)), views_of(old))
    assert np.array_equal(old, new)


@pytest.mark.parametrize("name", ["whole", "rows", "repeated"])
def test_two_values_for_one_place_change_nothing(name):
    memory = normal(1, 50, 60)
    live = {"apart": normal(2, 9), "tied": memory, **views_of(memory)}
    new, before = copied(live), copied(live)
    new["apart"] += 1
    new[name][1, 1] += 1
    with pytest.raises(shoestring.Error, match="two different values"):
        shoestring.apply(shoestring.pack(new, live), live)
    assert_same_bits(live, before)


@pytest.mark.parametrize(
    "array",
    [
        np.frombuffer(bytes(12), np.float32),
        np.zeros(3, ">f4"),
        np.float32(0),
        torch.zeros(3, dtype=torch.complex64).conj(),
        torch.zeros(3).to_sparse(),
    ],
    ids=["read-only", "big-endian", "scalar", "conjugate", "sparse"],
)
def test_what_cannot_be_written_is_named(array):
    live = {"first": np.zeros(3), "odd": array}
    with pytest.raises(shoestring.Unsupported, match="'odd'"):
        shoestring.apply(shoestring.pack({"first": np.ones(3)}), live)
    assert not live["first"].any()


@pytest.mark.skipif(LINUX < (5, 14), reason="the system does not tell what is read-only")
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_torch_tensor_in_a_map_is_patched_unless_that_is_read_only(tmp_path):
    np.save(tmp_path / "mapped.npy", np.zeros(3))
    data = shoestring.pack({"first": np.ones(3), "mapped": np.ones(3)})
    live = {"first": np.zeros(3)}

    live["mapped"] = torch.from_numpy(np.load(tmp_path / "mapped.npy", mmap_mode="r"))
    with pytest.raises(shoestring.Unsupported, match="'mapped' is in read-only memory"):
        shoestring.apply(data, live)
    assert not live["first"].any()

    live["mapped"] = torch.from_numpy(np.load(tmp_path / "mapped.npy", mmap_mode="r+"))
    shoestring.apply(data, live)
    assert np.load(tmp_path / "mapped.npy").all()


def test_a_full_copy_of_another_model_changes_nothing():
    live = {"a": np.zeros(3), "b": np.zeros(3)}
    for other in ({"b": np.ones(4)}, {"b": np.ones(3, np.float32)}, {"c": np.ones(3)}):
        with pytest.raises(shoestring.WrongBase):
            shoestring.apply(shoestring.pack({"a": np.ones(3), **other}), live)
    assert not live["a"].any()


@pytest.mark.parametrize("threads", [1, 3])
def test_more_changes_than_are_remembered_are_decoded_again(threads):
    new, old = bfloat16_step(0, 3000, 3000, rate=4e-6)
    shoestring.apply(shoestring.pack([new], [old]), [old], threads=threads)
    assert old.tobytes() == new.tobytes()
