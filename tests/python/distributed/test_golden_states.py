"""Saved checkpoints load bit for bit, and their runs go on as they did then."""

from collections.abc import Mapping

import pytest
import torch

import shoestring
from golden_runs import FOLDER, KINDS, go_on, resumed
from ranks import own_in, run

PINS = {
    "ddp": "3c816afae0df8468",
    "diloco": "4081957d92d6f192",
    "shampoo": "bb5e91b504ce3c5e",
    "soap_eigh": "5b9d0a820115a025",
    "soap_qr": "bbd449c0b41cbb05",
    "sync": "f336701f21de5278",
    "ddp_2": "9bf7a998de435df0",
    "diloco_2": "5c5bb9440954a228",
    "shampoo_2": "42823d074a7feac5",
}


def tensors_in(tree, path=""):
    if isinstance(tree, torch.Tensor):
        yield path, tree.clone()
    for key, branch in tree.items() if isinstance(tree, Mapping) else ():
        yield from tensors_in(branch, f"{path}/{key}")


def resume(rank, kind):
    saved = torch.load(FOLDER / f"{kind}.pt")
    is_sharded = kind.startswith(("shampoo", "soap"))
    state = [own["state"] for own in saved] if is_sharded else saved[rank]["state"]
    training = resumed(kind, saved[rank]["model"], state)
    again = training.owner.state_dict()
    if kind in ("ddp", "diloco"):  # Version 1 had all keys side by side, and no moves.
        own = own_in(again)
        again |= dict(own["notes"]["whole"]) | {"residuals": own["residuals"], "own": None}
    loaded = dict(tensors_in(again, "" if is_sharded else str(rank)))
    tolerance = 1e-3 if kind == "sync" else 1e-5
    torch.testing.assert_close(go_on(training), saved[rank]["later"], rtol=0, atol=tolerance)
    return loaded


@pytest.mark.parametrize(("kind", "ranks"), [*((kind, 2) for kind in KINDS), ("shampoo", 1)])
def test_a_checkpoint_resumes(kind, ranks):
    loaded = {name: tensor for own in run(ranks, resume, kind) for name, tensor in own.items()}
    assert kind == "sync" or any(own.any() for name, own in loaded.items() if "residual" in name)
    assert shoestring.fingerprint(loaded) == PINS[kind]
