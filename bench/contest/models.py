"""The networks that are trained from scratch. Each gives its mean loss on a batch."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn.functional import cross_entropy, gelu, silu

CONTEXT = 64
_WIDTH, _HEADS, _DEPTH, _BYTES = 128, 4, 2, 256


class _Attention(nn.Module):
    def __init__(self, *, is_llama: bool) -> None:
        super().__init__()
        self.is_rotary = is_llama
        self.query, self.key, self.value, self.out = (
            nn.Linear(_WIDTH, _WIDTH, bias=not is_llama) for _ in range(4)
        )
        self.future = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        pairs = _WIDTH // _HEADS // 2
        angles = torch.arange(CONTEXT)[:, None] * 1e4 ** (-torch.arange(pairs) / pairs)
        self.cosines, self.sines = angles.cos()[:, None], angles.sin()[:, None]

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            layer(hidden).unflatten(-1, (_HEADS, -1))
            for layer in (self.query, self.key, self.value)
        )
        if self.is_rotary:
            query, key = self._turned(query), self._turned(key)
        # On a CPU, torch's own attention takes longer than the rest of such a small model.
        scores = torch.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
        shares = (scores + self.future).softmax(-1)
        return self.out(torch.einsum("bhqk,bkhd->bqhd", shares, value).flatten(2))

    def _turned(self, heads: torch.Tensor) -> torch.Tensor:
        x, y = heads.chunk(2, -1)
        return torch.cat([x * self.cosines - y * self.sines, x * self.sines + y * self.cosines], -1)


class _GptBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)
        self.attention = _Attention(is_llama=False)
        self.up, self.down = nn.Linear(_WIDTH, 4 * _WIDTH), nn.Linear(4 * _WIDTH, _WIDTH)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden + self.attention(self.first(hidden))
        return hidden + self.down(gelu(self.up(self.second(hidden))))


class _LlamaBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.RMSNorm(_WIDTH), nn.RMSNorm(_WIDTH)
        self.attention = _Attention(is_llama=True)
        self.gate, self.up = (nn.Linear(_WIDTH, 3 * _WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * _WIDTH, _WIDTH, bias=False)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden + self.attention(self.first(hidden))
        normal = self.second(hidden)
        return hidden + self.down(silu(self.gate(normal)) * self.up(normal))


class Decoder(nn.Module):
    """Predicts bytes, with the layers of GPT-2 or of Llama."""

    def __init__(self, *, is_llama: bool) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_BYTES, _WIDTH)
        self.places = None if is_llama else nn.Embedding(CONTEXT, _WIDTH)
        block = _LlamaBlock if is_llama else _GptBlock
        self.blocks = nn.Sequential(*(block() for _ in range(_DEPTH)))
        self.norm = nn.RMSNorm(_WIDTH) if is_llama else nn.LayerNorm(_WIDTH)
        self.head = nn.Linear(_WIDTH, _BYTES, bias=False)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """In nats for each byte."""
        hidden = self.tokens(windows[:, :-1])
        if self.places:
            hidden = hidden + self.places.weight
        logits = self.head(self.norm(self.blocks(hidden)))
        return cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


class Convolutional(nn.Module):
    """Sorts Fashion-MNIST's pictures, with BatchNorm."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for inputs, outputs in pairwise((1, 32, 64, 128)):
            convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
            self.layers.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU()])
        self.layers.extend([nn.Flatten(), nn.Linear(2048, 128), nn.ReLU(), nn.Linear(128, 10)])

    def forward(self, pictures: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """In nats for each picture."""
        return cross_entropy(self.layers(pictures), labels)


class Perceptron(nn.Module):
    """Sorts the same pictures, with two hidden layers."""

    def __init__(self) -> None:
        super().__init__()
        hidden = nn.Linear(784, 384), nn.ReLU(), nn.Linear(384, 384), nn.ReLU()
        self.layers = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(384, 10))

    def forward(self, pictures: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """In nats for each picture."""
        return cross_entropy(self.layers(pictures), labels)
