"""Short fine-tunes of pretrained models from the Hugging Face hub."""

from collections.abc import Callable

import torch
import transformers
from torch.nn.functional import interpolate

from corpus import training
from shoestring._demo.network import Weights

WARM_UP_STEPS = 5
STEPS = 20

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def distilgpt2(rate: float = 5e-5, steps: int = STEPS) -> tuple[Weights, Weights]:
    """Gives AdamW steps on batches of 4 times 128 tokens."""
    training.begin()
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_kernels=False)
    text = torch.tensor(transformers.AutoTokenizer.from_pretrained(name).encode(training.TEXT))

    def loss() -> torch.Tensor:
        batch = training.windows(text, 4, 128)
        return model(batch, labels=batch).loss

    return _fine_tune(model, torch.optim.AdamW(model.parameters(), rate), loss, steps)


def distilgpt2_step() -> tuple[Weights, Weights]:
    """Gives one such step."""
    return distilgpt2(steps=1)


def distilgpt2_small_step() -> tuple[Weights, Weights]:
    """Gives one step at a rate that is usual in reinforcement learning."""
    return distilgpt2(3e-6, steps=1)


def resnet50() -> tuple[Weights, Weights]:
    """Gives AdamW steps on batches of 16 Fashion-MNIST images, enlarged to 112."""
    training.begin()
    model = transformers.AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-50", num_labels=10, ignore_mismatched_sizes=True, use_kernels=False
    )
    images, labels = training.pictures()

    def loss() -> torch.Tensor:
        batch = torch.randint(len(images), (16,))
        pixels = interpolate(images[batch], 112, mode="bilinear").expand(-1, 3, -1, -1)
        return model(pixels, labels=labels[batch]).loss

    return _fine_tune(model, torch.optim.AdamW(model.parameters(), 1e-4), loss, STEPS)


def _fine_tune(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    loss: Callable[[], torch.Tensor],
    steps: int,
) -> tuple[Weights, Weights]:
    model.train()
    training.descend(optimizer, loss, WARM_UP_STEPS)
    old = training.snapshot(model)
    training.descend(optimizer, loss, steps)
    return training.snapshot(model), old
