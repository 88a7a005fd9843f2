"""A model that the server and the nodes hold before the run, such as a pretrained one."""

from shoestring._arrays import Arrays, named_items
from shoestring._views import to_numpy
from shoestring.flower._wire.tensors import Tensors


def read_base(arrays: Arrays) -> Tensors:
    """Views a state dict or a list as NumPy arrays by name."""
    return {name: to_numpy(name, tensor) for name, tensor in named_items(arrays, "base")}


def name_base(base: Tensors, form: str) -> Tensors:
    """Names the base's tensors as a model of this form names its own."""
    return {str(place): v for place, v in enumerate(base.values())} if form == "list" else base
