"""What is trained: five tasks, each with its model, its data and its number of ranks."""

import sysconfig
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from contest.models import CONTEXT, Convolutional, Decoder, Perceptron
from shoestring._demo import fashion_mnist

Batch = tuple[torch.Tensor, ...]

_HUB_MODEL = "google/bert_uncased_L-2_H-128_A-2"
_HELD_OUT = 1024  # windows of text
_MASKED = 8  # tokens in a window


class Task(NamedTuple):
    """`examples` gives those to train on and those held out. A model takes a batch of them."""

    title: str
    ranks: int
    batch: int  # of one rank
    rate: float  # near the methods' best learning rates
    clips: bool  # gradients, to a norm of 1
    model: Callable[[], nn.Module]
    examples: Callable[[], tuple[Batch, Batch]]
    compiles: bool = False  # where that makes the runs quicker


class _MaskedWords(nn.Module):
    """A pretrained BERT, which restores the words at some places of each window."""

    def __init__(self) -> None:
        import transformers  # The other tasks need no hub.

        super().__init__()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.network = transformers.AutoModelForMaskedLM.from_pretrained(
            _HUB_MODEL,
            attn_implementation="eager",
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
        )

    def forward(
        self, windows: torch.Tensor, places: torch.Tensor, words: torch.Tensor
    ) -> torch.Tensor:
        hidden = self.network.bert(windows).last_hidden_state
        logits = self.network.cls(hidden.take_along_dim(places[..., None], 1))
        return nn.functional.cross_entropy(logits.flatten(0, 1), words.flatten())


def _source_code() -> bytes:
    """The top level of Python's standard library, some 4 MB of code and prose."""
    return b"".join(map(Path.read_bytes, sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))))


def _shuffled(windows: torch.Tensor) -> torch.Tensor:
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]


def _split(*columns: torch.Tensor) -> tuple[Batch, Batch]:
    return tuple(c[_HELD_OUT:] for c in columns), tuple(c[:_HELD_OUT] for c in columns)


@cache
def _bytes() -> tuple[Batch, Batch]:
    text = torch.frombuffer(bytearray(_source_code()), dtype=torch.uint8)
    return _split(_shuffled(text.unfold(0, CONTEXT + 1, CONTEXT).long()))


@cache
def _words() -> tuple[Batch, Batch]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(_HUB_MODEL)
    tokens = tokenizer.encode(_source_code().decode(errors="replace"), verbose=False)
    windows = _shuffled(torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT))
    draws = torch.rand(windows.shape, generator=torch.Generator().manual_seed(0))
    places = draws.topk(_MASKED).indices
    masked = windows.scatter(1, places, tokenizer.mask_token_id)
    return _split(masked, places, windows.gather(1, places))


@cache
def _pictures() -> tuple[Batch, Batch]:
    train, test = (
        (torch.from_numpy(part.images).view(-1, 1, 28, 28), torch.tensor(part.labels).long())
        for part in fashion_mnist.load(fashion_mnist.find(announce=print))
    )
    return train, test


TASKS = {
    "gpt": Task("GPT", 2, 8, 4e-3, True, lambda: Decoder(is_llama=False), _bytes, compiles=True),
    "llama": Task("Llama", 3, 8, 2e-3, True, lambda: Decoder(is_llama=True), _bytes, compiles=True),
    "cnn": Task("CNN", 4, 16, 2e-3, False, Convolutional, _pictures),
    "bert": Task("BERT, fine-tuned", 2, 4, 1e-3 / 8**0.5, True, _MaskedWords, _words),
    "mlp": Task("Perceptron", 2, 32, 1e-3, False, Perceptron, _pictures),
}
