"""A perceptron with ReLU, trained by plain SGD on cross-entropy."""

from itertools import pairwise
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

Floats: TypeAlias = npt.NDArray[np.float32]
Weights: TypeAlias = dict[str, Floats]


def initialise(widths: list[int], random: np.random.Generator) -> Weights:
    """Draws weights and biases as torch.nn.Linear does."""
    weights = {}
    for layer, (inputs, outputs) in enumerate(pairwise(widths)):
        for name, shape in (("weight", (outputs, inputs)), ("bias", (outputs,))):
            drawn = random.uniform(-1, 1, shape) / np.sqrt(inputs)
            weights[f"{layer}.{name}"] = drawn.astype(np.float32)
    return weights


def predict(weights: Weights, images: Floats) -> npt.NDArray[np.intp]:
    """Gives each image's most likely class."""
    classes: npt.NDArray[np.intp] = _activations(weights, images)[-1].argmax(axis=1)
    return classes


def gradients(
    weights: Weights, images: Floats, labels: npt.NDArray[np.uint8], scale: float = 1
) -> Weights:
    """Gives `scale` times the gradient of a batch's mean loss."""
    *inputs, logits = _activations(weights, images)
    slope = np.exp(logits - logits.max(axis=1, keepdims=True))
    slope /= slope.sum(axis=1, keepdims=True)
    slope[np.arange(len(labels)), labels] -= 1
    slope *= scale / len(labels)
    found = {}
    for layer in reversed(range(len(inputs))):
        found[f"{layer}.weight"] = slope.T @ inputs[layer]
        found[f"{layer}.bias"] = slope.sum(axis=0)
        if layer > 0:
            slope = (slope @ weights[f"{layer}.weight"]) * (inputs[layer] > 0)
    return found


def descend(weights: Weights, images: Floats, labels: npt.NDArray[np.uint8], rate: float) -> None:
    """Takes one step on a batch, in place."""
    for name, step in gradients(weights, images, labels, rate).items():
        weights[name] -= step


def _activations(weights: Weights, images: Floats) -> list[Floats]:
    layers = len(weights) // 2
    values = [images]
    for layer in range(layers):
        sums = values[-1] @ weights[f"{layer}.weight"].T + weights[f"{layer}.bias"]
        values.append(sums if layer == layers - 1 else np.maximum(sums, 0))
    return values
