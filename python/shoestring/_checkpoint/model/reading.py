"""A checkpoint's model as arrays, for commands that only read it."""

from pathlib import Path

from shoestring._checkpoint.files.inputs import Inputs
from shoestring._checkpoint.files.regions import Array
from shoestring._checkpoint.model import shards
from shoestring._checkpoint.model.contents import Contents
from shoestring._views import to_numpy


def read_model(path: Path, inputs: Inputs | None = None) -> dict[str, Array]:
    """Gives mapped arrays, of which `inputs` can tell if they changed. A list's have numbers."""
    contents = Contents(path, inputs or Inputs(), is_base=True)
    contents.require_model()
    arrays = {name: located.array for name, located in contents.model_tensors().items()}
    return {name: to_numpy(name, array) for name, array in shards.joined(arrays).items()}
