"""Two hivemind peers on this machine train apart, and average what they have learnt as packets.

python examples/hivemind_peers.py [ROUNDS]
"""

import sys

import hivemind
import torch

import pictures
import shoestring.hivemind

torch.set_num_threads(1)  # hivemind forks, and OpenMP's threads do not survive that.
compression = shoestring.hivemind.BudgetedCompression(ratio=8)
models = [pictures.make_model(), pictures.make_model()]
optimizers = [torch.optim.SGD(model.parameters(), 0.05) for model in models]

averagers = []
known_peers: list[object] = []
for model in models:
    on_loopback = {"host_maddrs": ["/ip4/127.0.0.1/tcp/0"], "nat_port_map": False}
    dht = hivemind.DHT(known_peers, start=True, **on_loopback)
    known_peers = dht.get_visible_maddrs()
    changes = [torch.zeros_like(parameter) for parameter in model.parameters()]
    settings = {"target_group_size": 2, "min_matchmaking_time": 1.0, "request_timeout": 0.5}
    averagers.append(
        hivemind.DecentralizedAverager(
            changes, dht, start=True, prefix="example", compression=compression, **settings
        )
    )

for turn in range(int(sys.argv[1]) if sys.argv[1:] else 10):
    starts = [[p.detach().clone() for p in model.parameters()] for model in models]
    for peer, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
        for loss in pictures.losses(model, 30, seed=2 * turn + peer):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with averagers[peer].get_tensors() as changes, torch.no_grad():
            for change, now, start in zip(changes, model.parameters(), starts[peer], strict=True):
                change.copy_(now - start)

    for step in [averager.step(wait=False, timeout=60) for averager in averagers]:
        step.result()
    for peer, model in enumerate(models):
        with averagers[peer].get_tensors() as changes, torch.no_grad():
            for change, now, start in zip(changes, model.parameters(), starts[peer], strict=True):
                now.copy_(start + change)

print("Accuracy", " and ".join(f"{pictures.accuracy(model):.1%}" for model in models))
for averager in averagers:
    averager.shutdown()
    averager.dht.shutdown()
