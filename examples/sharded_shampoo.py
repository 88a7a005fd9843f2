"""Data-parallel training with Shampoo, whose state the ranks share out within a budget.

torchrun --nproc-per-node 2 examples/sharded_shampoo.py [STEPS]
"""

import sys

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import pictures
import shoestring.torch

dist.init_process_group("gloo")
model = DistributedDataParallel(pictures.make_model())
optimizer = shoestring.torch.Shampoo(model.parameters(), 1e-3, budget="10MB", ratio=16)

for loss in pictures.losses(model, int(sys.argv[1]) if sys.argv[1:] else 200, dist.get_rank()):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if dist.get_rank() == 0:
    accuracy, placement = pictures.accuracy(model.module), optimizer.placement
    print(
        f"Blocks of up to {placement.limit}, and {placement.largest.state:,} bytes of state a rank"
    )
    print(f"Accuracy {accuracy:.1%}, with {optimizer.bytes_sent:,} bytes of updates in each step")
dist.destroy_process_group()
