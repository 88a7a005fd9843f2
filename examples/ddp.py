"""Data-parallel training with a hundredth of the bytes.

torchrun --nproc-per-node 2 examples/ddp.py [STEPS]
"""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import pictures
import shoestring.torch

dist.init_process_group("gloo")
model = DistributedDataParallel(pictures.make_model())
compression = shoestring.torch.compress_gradients(model, ratio=100)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

for loss in pictures.losses(model, int(sys.argv[1]) if sys.argv[1:] else 200, dist.get_rank()):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if dist.get_rank() == 0:
    accuracy = pictures.accuracy(model.module)
    print(f"Accuracy {accuracy:.1%}, with {compression.bytes_sent:,} bytes sent in each step")
dist.destroy_process_group()
