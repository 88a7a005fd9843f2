"""The bfloat16 weights of a hub model over many steps of AdamW, at the rate of RL."""

from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save

from corpus import hub_models, training
from shoestring._output import replacing

Weights = dict[str, torch.Tensor]

_RATE = 3e-6


def replay(name: str, steps: int, cache: Path) -> Iterator[Weights]:
    """Gives one dict for step 0 and for each later step. Its tensors change in place."""
    path = cache / f"{name.rpartition('/')[2]}.{steps}.safetensors"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(save(_record(name, steps)))
        torch.set_num_threads(1)
    saved = load_file(path)
    weights = {key[2:]: saved[key].clone() for key in saved if key.startswith("0/")}
    yield weights
    for step in range(1, steps + 1):
        for key, tensor in weights.items():
            tensor.view(-1)[saved[f"{step}/{key}/at"]] = saved[f"{step}/{key}"]
        yield weights


def _record(name: str, steps: int) -> Weights:
    """Gives the first weights, and what each step has changed."""
    training.begin()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    text = torch.tensor(transformers.AutoTokenizer.from_pretrained(name).encode(training.TEXT))
    optimizer = torch.optim.AdamW(model.parameters(), _RATE, fused=True)

    def loss() -> torch.Tensor:
        batch = training.windows(text, 4, 128)
        return model(batch, labels=batch).loss

    def after(count: int) -> Weights:
        training.descend(optimizer, loss, count)
        return {key: weight.detach().bfloat16() for key, weight in model.named_parameters()}

    old = after(hub_models.WARM_UP_STEPS)
    record = {f"0/{key}": tensor for key, tensor in old.items()}
    for step in range(1, steps + 1):
        new = after(1)
        for key, tensor in new.items():
            at = (tensor != old[key]).view(-1).nonzero().view(-1)
            record |= {f"{step}/{key}/at": at.int(), f"{step}/{key}": tensor.view(-1)[at]}
        old = new
    return record
