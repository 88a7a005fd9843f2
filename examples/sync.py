"""Sync: the usual loop without DDP, in which a rank sends a thousandth of the model for each step.

torchrun --nproc-per-node 2 examples/sync.py [STEPS]
"""

import sys

import torch
import torch.distributed as dist

import pictures
import shoestring.torch

dist.init_process_group("gloo")
model = pictures.make_model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
sync = shoestring.torch.Sync(model, optimizer, ratio=1000)

for loss in pictures.losses(model, int(sys.argv[1]) if sys.argv[1:] else 600, dist.get_rank()):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
sync.finish()

if dist.get_rank() == 0:
    accuracy, stats = pictures.accuracy(model), sync.stats()
    print(f"Accuracy {accuracy:.1%}, with {stats.bytes_sent // stats.steps:,} bytes sent a step")
dist.destroy_process_group()
