"""Real processes that join one group on loopback, and a small task for them."""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shoestring

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "torch._dynamo",
        "shoestring.torch",
        "pytest",
        "lightning",
        "transformers.trainer",
        "transformers.models.gpt2.modeling_gpt2",
    ]
)


def run(count, work, *arguments, backend="gloo"):
    """Gives what `work(rank, *arguments)` returns on each rank, or None where the process died."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = folder, _CONTEXT.Barrier(count), backend, work, arguments
        processes = [_CONTEXT.Process(target=_main, args=(n, *settings)) for n in range(count)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
            process.kill()
        if failures := [path.read_text() for path in sorted(folder.glob("*.failure"))]:
            pytest.fail("\n".join(failures), pytrace=False)
        paths = [folder / f"{rank}.pt" for rank in range(count)]
        return [torch.load(path) if path.exists() else None for path in paths]


def _main(rank, folder, connected, backend, work, arguments):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    shoestring.torch._sync.reducer._BUCKET_VALUES = 100_000  # so that small models have several
    try:
        store = f"file://{folder}/store"
        dist.init_process_group(backend, store, timedelta(seconds=60), connected.parties, rank)
        connected.wait(60)  # A rank with nothing to do must not leave while another connects.
        torch.save(work(rank, *arguments), folder / f"{rank}.pt")
    except BaseException:
        (folder / f"{rank}.failure").write_text(f"rank {rank}: {traceback.format_exc()}")


def own_in(state):
    (own,) = state["own"].values()
    return own


def make_model(seed=0):
    """DDP makes one bucket of it in the first step, and two afterwards."""
    torch.manual_seed(seed)
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(400, 400), nn.Tanh())))


def loss_of(model, rank, step):
    parameter = next(model.parameters())
    generator = torch.Generator().manual_seed(100 * step + rank)
    inputs = torch.randn(16, 400, generator=generator).to(parameter)
    return (model(inputs) - 0.5).square().mean() * 100


def flat(tensors):
    return torch.cat([tensor.detach().reshape(-1).float().cpu() for tensor in tensors])


def error(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


def through_a_file(state):
    with tempfile.TemporaryFile() as file:
        torch.save(state, file)
        file.seek(0)
        return torch.load(file)
