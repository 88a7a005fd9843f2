"""Files find their twins in a base that has other files, other steps or other shards."""

import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

import shoestring
from folders import contents, relative_error, size, trip
from samples import normal

pytestmark = pytest.mark.usefixtures("run")


def weights(seed, step, rows=100):
    return torch.from_numpy(normal(seed, rows, 128) + normal(99, rows, 128, scale=0.01 * step))


def save(path, tensors):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (safetensors.torch.save_file if path.endswith(".safetensors") else torch.save)(tensors, path)


@pytest.mark.parametrize(
    "pattern",
    [
        "step{step}/rank{rank}/model.pt",
        "model_step{step}_rank{rank}.pt",
        "c{step}/g{step}/{rank}.pt",
    ],
)
def test_each_rank_meets_its_own_file(pattern):
    for age, step in (("old", 1), ("new", 2)):
        for rank in range(4):
            save(f"{age}/{pattern.format(step=100 * step, rank=rank)}", {"w": weights(rank, step)})
    assert trip("new", base="old", ratio=20).notes == []
    for rank in range(4):
        found = torch.load(f"out/{pattern.format(step=200, rank=rank)}")["w"]
        assert relative_error(found, weights(rank, 2)) < 0.01


@pytest.mark.parametrize(
    ("name", "later"),
    [
        ("checkpoint-1/model.safetensors", "checkpoint-3/model.safetensors"),
        ("adapter_model.safetensors", "value_head.safetensors"),
        ("model.pt", "ema.pt"),
        ("weights.pt", "converted.safetensors"),
    ],
)
def test_a_base_may_gain_files(name, later):
    for age, step in (("old", 1), ("new", 2)):
        save(f"{age}/{name}", {"w": weights(0, step)})
    shoestring.pack_path("new", "p.shoe", "old")
    save(
        f"old/{later}",
        {"w": weights(0, 3), "v": weights(1, 3)} if "/" in later else {"v": weights(1, 3, 200)},
    )
    shoestring.unpack_path("p.shoe", "out", "old")
    assert contents("out") == contents("new")


@pytest.mark.parametrize("name", ["checkpoint.pt", "unet/diffusion_pytorch_model.safetensors"])
def test_a_stray_head_is_not_taken_for_the_model(name):
    for age, step in (("old", 1), ("new", 2)):
        save(f"{age}/{name}", {"w": weights(0, step)})
    save("new/value_head.safetensors", {"v": torch.ones(128)})
    trip("new", base="old", ratio=20)
    assert contents("out/value_head.safetensors") == contents("new/value_head.safetensors")
    shoestring.unpack_path("p.shoe", "out.pt", "old")
    assert relative_error(torch.load("out.pt")["w"], weights(0, 2)) < 0.01


def test_the_optimizer_meets_its_twin_when_the_model_is_left_out():
    for age, step in (("old", 1), ("new", 2)):
        save(f"{age}/model.safetensors", {"w": weights(0, step)})
        save(f"{age}/optimizer.pt", {"state": {0: {"exp_avg": weights(1, step)}}})
    trip("new", base="old", ratio=10, exclude=Path("model.safetensors"))
    assert (
        relative_error(torch.load("out/optimizer.pt")["state"][0]["exp_avg"], weights(1, 2)) < 0.01
    )


@pytest.mark.parametrize("budget", [{}, {"ratio": 1}])
def test_a_base_with_no_tensors_will_do(budget):
    save("new/model.pt", {"w": weights(0, 1)})
    Path("old").mkdir()
    trip("new", base="old", **budget)
    assert torch.equal(torch.load("out/model.pt")["w"], weights(0, 1))


class RowShards(dcp.DefaultSavePlanner):
    """Cuts every tensor as so many ranks would, in one process."""

    def __init__(self, count):
        super().__init__()
        self.count = count

    def create_local_plan(self):
        self.pieces, items = {}, []
        for name, tensor in self.state_dict.items():
            row = 0
            for piece in tensor.chunk(self.count):
                index = MetadataIndex(name, offsets := torch.Size([row, 0]))
                chunk = ChunkStorageMetadata(offsets, piece.size())
                data = TensorWriteData(
                    chunk, TensorProperties.create_from_tensor(piece), tensor.size()
                )
                items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
                self.pieces[name, offsets] = piece
                row += len(piece)
        return dcp.SavePlan(items, planner_data=self.mappings)

    def resolve_data(self, item):
        return self.pieces[item.index.fqn, item.index.offset].clone()


def save_sharded(folder, tensor, count):
    if count == 0:
        save(f"{folder}/model.safetensors", {"embed": tensor})
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(
            {"model": {"embed": tensor}},
            checkpoint_id=folder,
            planner=RowShards(count),
            no_dist=True,
        )


@pytest.mark.parametrize(
    ("new", "old", "rows"), [(2, 2, 400), (2, 2, 402), (3, 2, 400), (2, 0, 400), (0, 3, 400)]
)
def test_shards_meet_a_base_that_is_cut_otherwise_and_are_joined_on_converting(new, old, rows):
    wanted = torch.cat([weights(0, 2, 400), weights(1, 0, rows - 400)])
    save_sharded("new", wanted, new)
    save_sharded("old", weights(0, 1, 400), old)
    trip("new", base="old")
    assert contents("out") == contents("new")
    assert size("p.shoe") < 0.75 * wanted.nbytes
    trip("new", "out.pt", "old", ratio=20)
    (found,) = torch.load("out.pt").values()
    assert relative_error(found, wanted) < 0.01


def test_extra_state_in_a_file_is_exact_and_no_part_of_the_base():
    def state(step):
        return {
            "0.weight": weights(0, step),
            "0._extra_state": {"amax": weights(1, step, 4), "n": step},
        }

    for age, step in (("old", 1), ("new", 2)):
        torch.save(
            {"model": state(step), "ema": {"_extra_state": weights(2, step, 2)}}, f"{age}.pt"
        )
    trip("new.pt", "out.pt", "old.pt", ratio=10)
    found = torch.load("out.pt")
    assert torch.equal(found["model"]["0._extra_state"]["amax"], weights(1, 2, 4))
    assert torch.equal(found["ema"]["_extra_state"], weights(2, 2, 2))
    assert torch.equal(
        shoestring.unpack(contents("p.shoe"), state(1))["0.weight"], found["model"]["0.weight"]
    )
