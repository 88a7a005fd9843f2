"""How far replicas drift apart when hivemind's averagers exchange their gradients as packets."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context, set_start_method

import torch
from hivemind import compression

import transformer
from shoestring.hivemind import BudgetedCompression
from swarm import average, swarm
from tables import print_table

_PEERS, _STEPS, _RATIOS = 3, 150, (4, 8, 16, 32)


def report() -> None:
    """Prints the loss and the drift at each ratio, beside two of hivemind's own codecs."""

    def row(name: str, codec: str | int) -> list[str]:
        # hivemind does not always start again in a process in which it has been shut down.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return [name, *pool.submit(_train, codec).result()]

    codecs: dict[str, str | int] = {
        "NONE": "NoCompression",
        "UNIFORM_8BIT": "Uniform8BitQuantization",
    }
    codecs |= {f"packets at {ratio}×": ratio for ratio in _RATIOS}
    rows = (row(*pair) for pair in codecs.items())
    print_table(["Codec", "Worst peer's loss", "Drift"], rows)


def _train(kind: str | int) -> list[str]:
    """Drift is the farthest peer's distance from the mean, over the way that the mean has come."""
    set_start_method("fork", force=True)  # A spawned process would spawn hivemind's, which fails.
    codec = BudgetedCompression(kind) if isinstance(kind, int) else getattr(compression, kind)()
    models = [transformer.Transformer(width=128, depth=2) for _ in range(_PEERS)]
    start = _flat(models[0])
    optimizers = [transformer.adamw(model, _STEPS) for model in models]
    batches = [transformer.batches(peer) for peer in range(_PEERS)]
    for model in models:
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
    gradients = [[parameter.grad for parameter in model.parameters()] for model in models]
    with swarm(gradients, [codec] * _PEERS) as averagers:
        for _ in range(_STEPS):
            for model, own in zip(models, batches, strict=True):
                model.zero_grad(set_to_none=False)
                model(next(own)).backward()
            average(averagers)
            for optimizer, schedule in optimizers:
                optimizer.step()
                schedule.step()

    weights = torch.stack([_flat(model) for model in models])
    drift = (weights - weights.mean(0)).norm(dim=1).max() / (weights.mean(0) - start).norm()
    return [f"{max(model.held_out_loss() for model in models):.3f}", f"{drift:.1%}"]


def _flat(model: torch.nn.Module) -> torch.Tensor:
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()
