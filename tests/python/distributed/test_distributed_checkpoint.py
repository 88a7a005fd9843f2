"""torch.distributed.checkpoint, on the same ranks and on others."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

import shoestring.torch
from ranks import error, flat, own_in, run
from sites import fingerprint_of, gathered, sharded_model, train, whole_model


class Training:
    def __init__(self, rank, kind, shards, seed=0):
        self.rank, self.site, self.after_step = rank, rank // shards, lambda: None
        self.model, group = sharded_model("fsdp" if shards > 1 else "whole", shards, seed)
        self.forward = self.model
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, foreach=False)
        if kind == "Sync":
            self.owner = shoestring.torch.Sync(self.model, self.optimizer, ratio=100, group=group)
        elif kind == "DiLoCo":
            self.owner = shoestring.torch.DiLoCo(self.model, 4, ratio=50, group=group)
            self.after_step = self.owner.step
        elif shards > 1:
            self.owner = shoestring.torch.compress_gradients(self.model, ratio=50, group=group)
        else:
            self.forward = DistributedDataParallel(self.model)
            if kind == "hook":
                self.owner = shoestring.torch.compress_gradients(self.forward, ratio=50)
            else:
                settings = {"block_limit": 128, "frequency": 3, "ratio": 10, "momentum": 0.5}
                self.owner = shoestring.torch.Shampoo(self.model.parameters(), **settings)
                self.optimizer = self.owner
        self.state = {"model": self.model, kind: self.owner}

    def train(self, steps):
        train(self.forward, self.optimizer, self.rank, steps, self.after_step)
        return self

    def end(self):
        getattr(self.owner, "finish", getattr(self.owner, "sync", lambda: None))()
        return flat(gathered(self.model.state_dict()).values())

    def owed(self):
        own = own_in(self.owner.state_dict())
        fields = [gathered(own[field]) for field in sorted(own.keys() - {"notes"})]
        return flat(field[name].float() for field in fields for name in sorted(field))


def save(rank, kind, shards, folder):
    training = Training(rank, kind, shards).train(range(14))
    dcp.save(training.state, checkpoint_id=folder)
    owed = None if kind == "Shampoo" else training.owed()
    return owed, training.train(range(14, 24)).end()


def load(rank, kind, shards, folder, has_planner):
    training = Training(rank, kind, shards, seed=1)
    planner = shoestring.torch.load_planner() if has_planner else None
    dcp.load(training.state, checkpoint_id=folder, planner=planner)
    owed = None if kind == "Shampoo" else training.owed()
    return owed, training.train(range(14, 24)).end()


@pytest.mark.parametrize("kind", ["Sync", "DiLoCo", "hook"])
def test_no_residual_is_lost_on_any_number_of_ranks_and_shards(kind, tmp_path):
    saved = run(4, save, kind, 2, tmp_path)
    mean = torch.stack([owed for owed, _ in saved]).mean(0)
    assert error(saved[0][0], saved[2][0]) > 0.3
    for (owed, later), (wanted_owed, wanted) in zip(
        run(4, load, kind, 2, tmp_path, False), saved, strict=True
    ):
        assert error(owed, wanted_owed) < 1e-5
        assert error(later, wanted) < 1e-4
    for count, shards in ((3, 1), (3, 3)):
        loaded = run(count, load, kind, shards, tmp_path, True)
        assert error(torch.stack([owed for owed, _ in loaded]).mean(0), mean) < 0.02
        assert all(torch.equal(later, loaded[0][1]) for _, later in loaded)
        assert error(loaded[0][1], saved[0][1]) < 0.1


def load_without_the_planner(rank, folder):
    with pytest.raises(shoestring.Error, match="load_planner"):
        load(rank, "Sync", 1, folder, False)
    return "refused"


def test_fewer_ranks_need_the_planner(tmp_path):
    run(2, save, "Sync", 1, tmp_path)
    assert run(1, load_without_the_planner, tmp_path) == ["refused"]


def load_and_end(rank, folder):
    training = Training(rank, "Sync", 1, seed=1)
    dcp.load(training.state, checkpoint_id=folder, planner=shoestring.torch.load_planner())
    return training.end()


def save_alone(rank, folder):
    training = Training(rank, "Sync", 1).train(range(14))
    dcp.save(training.state, checkpoint_id=folder)
    return training.end()


def test_what_one_rank_has_trained_is_shared_by_the_ranks_that_load_it(tmp_path):
    (trained,), start = run(1, save_alone, tmp_path), flat(whole_model().parameters())
    assert torch.equal(*run(1, load_and_end, tmp_path), trained)
    for loaded in run(2, load_and_end, tmp_path):
        assert error(loaded - start, trained - start) < 1e-4


def load_the_model_alone(_rank):
    model = whole_model()
    optimizer = torch.optim.AdamW(model.parameters())
    sync = shoestring.torch.Sync(model, optimizer)
    weights, moments = get_state_dict(model, optimizer)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    for call in (optimizer.step, sync.finish):
        with pytest.raises(shoestring.Error, match="loaded after Sync was made"):
            call()
    return "refused"


def test_torchs_recipe_for_loading_does_not_hide_that_syncs_state_is_missing():
    assert run(2, load_the_model_alone) == ["refused"] * 2


def blocks_of(optimizer):
    state = optimizer.state_dict()["state"]
    return {(i, key): flat(block.values()) for i in state for key, block in state[i].items()}


def move_shampoo(rank, folder, is_saving, by_names):
    training = Training(rank, "Shampoo", 1, seed=not is_saving).train(range(5 * is_saving))
    state = training.state
    if by_names:
        state = dict(zip("mo", get_state_dict(training.forward, training.optimizer), strict=True))
    (dcp.save if is_saving else dcp.load)(state, checkpoint_id=folder)
    if by_names and not is_saving:
        loaded = {"model_state_dict": state["m"], "optim_state_dict": state["o"]}
        set_state_dict(training.forward, training.optimizer, **loaded)
    assert training.optimizer.param_groups[0]["step"] == 5
    result = blocks_of(training.optimizer), fingerprint_of(training.model)
    training.train([5])
    return result


@pytest.mark.parametrize("by_names", [False, True])
def test_shampoo_loses_no_block_on_other_ranks(by_names, tmp_path):
    saved = run(2, move_shampoo, tmp_path, True, by_names)
    wanted = {key: block for blocks, _ in saved for key, block in blocks.items()}
    loaded = run(3, move_shampoo, tmp_path, False, by_names)
    found = {key: block for blocks, _ in loaded for key, block in blocks.items()}
    assert found.keys() == wanted.keys()
    assert all(torch.equal(found[key], wanted[key]) for key in wanted)
    assert loaded[0][1] == saved[0][1] != shoestring.fingerprint(whole_model().state_dict())
