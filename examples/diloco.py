"""DiLoCo: ranks meet once in 20 steps, and then send a hundredth of the bytes.

torchrun --nproc-per-node 2 examples/diloco.py [STEPS]
"""

import sys

import torch
import torch.distributed as dist

import pictures
import shoestring.torch

dist.init_process_group("gloo")
model = pictures.make_model()
diloco = shoestring.torch.DiLoCo(model, local_steps=20, ratio=100)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

for loss in pictures.losses(model, int(sys.argv[1]) if sys.argv[1:] else 600, dist.get_rank()):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    diloco.step()
diloco.sync()  # in case the steps have ended between two meetings

if dist.get_rank() == 0:
    accuracy = pictures.accuracy(model)
    print(f"Accuracy {accuracy:.1%}, with {diloco.bytes_sent:,} bytes sent in each meeting")
dist.destroy_process_group()
