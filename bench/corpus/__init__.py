"""Real updates to measure on, made by training and kept between runs."""

import importlib
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from safetensors.numpy import load_file, save

from corpus.update import Update
from shoestring._output import replacing

# Each is made by the function of its name in the module given.
RECIPES = {
    "mlp": "perceptrons",
    "cnn": "small_models",
    "gpt_adamw": "small_models",
    "gpt_grad": "small_models",
    "wide_mlp": "perceptrons",
    "resnet50": "hub_models",
    "distilgpt2": "hub_models",
    "distilgpt2_small_step": "hub_models",
    "distilgpt2_step": "hub_models",
}


def load(names: Sequence[str], cache: Path) -> Iterator[Update]:
    """Gives each update in turn, and names those that lack a package or the hub."""
    cache.mkdir(parents=True, exist_ok=True)
    for name in names:
        paths = [cache / f"{name}.{age}.safetensors" for age in ("new", "old")]
        if not all(path.exists() for path in paths):
            print(f"Training {name}.", file=sys.stderr)
            try:
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    pool.submit(_train, name, paths).result()
            except (ImportError, OSError) as error:
                print(f"{name} is missing: {str(error).splitlines()[0]}\n")
                continue
        yield Update(name, *map(load_file, paths))


def _train(name: str, paths: Sequence[Path]) -> None:
    models = getattr(importlib.import_module(f"corpus.{RECIPES[name]}"), name)()
    for model, path in zip(models, paths, strict=True):
        with replacing(path) as file:
            file.write(save(model))
