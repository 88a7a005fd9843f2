"""The model, the text and the training. Nothing here knows of packets."""

from collections.abc import Mapping
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers

Adapter = dict[str, torch.Tensor]


def ranks_of(settings: Mapping[str, Any]) -> list[int]:
    """Gives the ranks that the nodes train. The adapter has the largest."""
    return [int(rank) for rank in str(settings["ranks"]).split(",")]


def make_model(name: str, rank: int) -> Any:
    """Adds an adapter from a fixed seed. Its scale is 1, so that all ranks' rows mean the same."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    torch.manual_seed(0)
    config = peft.LoraConfig("CAUSAL_LM", r=rank, lora_alpha=rank, target_modules="all-linear")
    return peft.get_peft_model(model, config)


def first_adapter(settings: Mapping[str, Any]) -> Adapter:
    """Gives the adapter before any training. The server and every node can make it."""
    return read_adapter(make_model(settings["model"], max(ranks_of(settings))))


def read_adapter(model: Any) -> Adapter:
    """Gives the weights that are trained."""
    return {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}


def load_adapter(model: Any, adapter: Adapter) -> None:
    """Takes as many of the adapter's first rows and columns as the model's rank has."""
    for name, own in read_adapter(model).items():
        own.copy_(adapter[name][: own.shape[0], : own.shape[1]])


def load_share(name: str, share: int, shares: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives one node's part of Python's language reference, to train on and to hold out."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer.encode("\n".join(topics.values()), verbose=False))
    rows = tokens.unfold(0, 64, 64).chunk(shares)[share]
    return rows[:-8], rows[-8:]


def train(model: Any, rows: torch.Tensor, steps: int, seed: int) -> None:
    """Takes steps of AdamW, on batches of two rows."""
    torch.manual_seed(seed)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    for batch in rows[torch.randint(len(rows), (steps, 2))]:
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
