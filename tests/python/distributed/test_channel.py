"""A channel that is handed in takes the place of torch.distributed, and gives the same bits."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import shoestring
from ranks import loss_of, make_model, run
from shoestring.torch import DiLoCo, Shampoo
from shoestring.torch._sync.channel import Channel


class ThreadChannel(Channel):
    def __init__(self, rank, barrier, mailboxes):
        self.rank, self.ranks = rank, barrier.parties
        self._barrier, self._mailboxes = barrier, mailboxes

    def all_to_all(self, outgoing, sent, received):
        pieces = np.split(np.frombuffer(outgoing, np.uint8), np.cumsum(sent)[:-1])
        self._mailboxes[self.rank] = pieces
        self._barrier.wait(60)
        incoming = [self._mailboxes[rank][self.rank] for rank in range(self.ranks)]
        self._barrier.wait(60)
        assert [len(piece) for piece in incoming] == received
        return np.concatenate(incoming)


def train_diloco(rank, model=None, group=None):
    model = model or make_model(rank)[:2]
    diloco = DiLoCo(model, 2, ratio=50, sharded=True, group=group)
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for step in range(4):
        optimizer.zero_grad()
        loss_of(model, rank, step).backward()
        optimizer.step()
        diloco.step()
    return shoestring.fingerprint(model.state_dict())


def train_shampoo(rank, model=None, group=None):
    model = model or make_model()[:2]
    optimizer = Shampoo(model.parameters(), block_limit=100, frequency=2, group=group)
    for step in range(3):
        optimizer.zero_grad()
        loss_of(model, 0, step).backward()
        optimizer.step()
    return shoestring.fingerprint(model.state_dict())


@pytest.fixture
def one_thread():
    """As the processes have, so that torch's sums round alike."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize(
    ("train", "seeds"), [(train_diloco, (0, 1, 2)), (train_shampoo, (0, 0, 0))]
)
def test_threads_with_their_own_channel_train_as_gloo_ranks_do(train, seeds):
    barrier, mailboxes = threading.Barrier(3), {}
    models = [make_model(seed)[:2] for seed in seeds]
    channels = [ThreadChannel(rank, barrier, mailboxes) for rank in range(3)]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(train, range(3), models, channels))
    assert len(set(found)) == 1
    assert found == run(3, train)
