"""A model that any process can work out for any step, and ways to look into a store."""

import functools

import fsspec
import ml_dtypes
import numpy as np

import shoestring

SHAPES = {"embedding": (300, 96), "layers.0.weight": (96, 200), "layers.0.bias": (200,)}


@functools.cache
def _start_and_pace():
    random = np.random.default_rng(0)
    return {
        name: random.standard_normal((2, *shape), np.float32) * np.float32(0.05)
        for name, shape in SHAPES.items()
    }


def masters(step):
    """About 1% of the values change in bfloat16 with each step. The head is the embedding."""
    pairs = _start_and_pace().items()
    model = {name: start + np.float32(2e-5 * step) * pace for name, (start, pace) in pairs}
    frozen = np.linspace(-1, 1, 500, dtype=np.float32)
    return {**model, "frozen": frozen, "count": np.array(step), "head": model["embedding"]}


def weights(step):
    model = masters(step)
    cast = {n: x.astype(ml_dtypes.bfloat16) if x.dtype.kind == "f" else x for n, x in model.items()}
    return cast | {"head": cast["embedding"]}


def blank():
    """Gives a worker's model before its first update."""
    model = {name: np.zeros_like(array) for name, array in weights(0).items()}
    return model | {"head": model["embedding"]}


def is_at(model, step):
    return shoestring.fingerprint(model) == shoestring.fingerprint(weights(step))


def start(store, steps=0, **options):
    """Gives a Publisher that has published the steps up to this one."""
    publisher = shoestring.Publisher(masters(0), store=store, dtype="bfloat16", **options)
    train(publisher, 1, steps)
    return publisher


def train(publisher, first, last):
    return [publisher.publish(masters(step), step=step) for step in range(first, last + 1)]


def system_of(store):
    return fsspec.url_to_fs(store, skip_instance_cache=True, use_listings_cache=False)[0]


def files_in(store, folder="packets"):
    """Gives their sizes by their paths, the oldest first."""
    entries = system_of(store).ls(f"{store}/{folder}", detail=True)
    return dict(sorted((entry["name"], entry["size"]) for entry in entries))


def full_copies_in(store):
    return {path: size for path, size in files_in(store).items() if ".full." in path}


class Engine:
    """A worker that takes its updates in one of the three ways."""

    WAYS = ("tensors", "changes", "apply")

    def __init__(self, store, way, **options):
        self.way, self.model, self.step = way, blank(), None
        model = self.model if way == "apply" else None
        self.subscriber = shoestring.Subscriber(store, model=model, **options)

    def fetch(self):
        return self.take(self.subscriber.fetch())

    def take(self, update):
        if update is None:
            return None
        if self.way == "apply":
            update.apply()
        elif self.way == "tensors":
            for name, tensor in update.tensors():
                self.model[name][...] = tensor
        else:
            for name, indices, values, shape in update.changes():
                assert shape == self.model[name].shape
                self.model[name].reshape(-1)[indices] = values
        self.step = update.step
        return update

    def is_exact(self):
        return is_at(self.model, self.step)
