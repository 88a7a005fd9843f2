"""Checkpoints that were once packed give their files for ever."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import shoestring

FIRST = Path(__file__).parent / "first_release"
FOLDERS = Path(__file__).parent / "folders"


def files_in(folder):
    found = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in found}


@pytest.mark.parametrize(("packet", "wanted"), [("exact.shoe", "new"), ("budget.shoe", "lossy")])
def test_a_folder_comes_back(tmp_path, packet, wanted):
    shoestring.unpack_path(FOLDERS / packet, tmp_path / "out", FOLDERS / "old")
    assert files_in(tmp_path / "out") == files_in(FOLDERS / wanted)


def test_a_torch_file_of_the_first_release_finds_its_base(tmp_path):
    torch = pytest.importorskip("torch")
    shoestring.unpack_path(FIRST / "torch.shoe", tmp_path / "out.pt", FIRST / "old.pt")
    found, wanted = (
        torch.load(x, weights_only=False) for x in (tmp_path / "out.pt", FIRST / "new.pt")
    )
    assert found.pop("seen")["x"][0].equal(wanted.pop("seen")["x"][0])
    assert repr(found) == repr(wanted)


def test_a_folder_of_the_first_release_finds_what_that_took_for_its_model(tmp_path):
    shoestring.unpack_path(FIRST / "folder.shoe", tmp_path / "out", FIRST / "old")
    assert files_in(tmp_path / "out") == files_in(FIRST / "new")


def test_a_saved_list_of_the_first_release_comes_back(tmp_path):
    shoestring.unpack_path(FIRST / "list.shoe", tmp_path / "out.npz", FIRST / "old.npz")
    with np.load(tmp_path / "out.npz") as found, np.load(FIRST / "new.npz") as wanted:
        assert shoestring.fingerprint(dict(found)) == shoestring.fingerprint(dict(wanted))


def test_the_first_release_counted_extra_state_in_its_base():
    w = safetensors.numpy.load_file(FIRST / "w.safetensors")["w"]
    base = {"w": w, "a._extra_state": np.zeros(2, "f4"), "b._extra_state": 1}
    found = shoestring.unpack((FIRST / "extra-state.shoe").read_bytes(), base)
    assert [x.tolist() for x in found.values()] == [(w + 1).tolist(), [1, 1], 2]
