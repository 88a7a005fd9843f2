"""Reading the recorded vectors."""

import json
import os
from pathlib import Path

import ml_dtypes  # noqa: F401 - for the name bfloat16
import numpy as np
import pytest

FOLDER = Path(os.environ.get("SHOESTRING_VECTORS") or Path(__file__).parents[1] / "vectors")

# hivemind's codecs by our names.
CODECS = {
    "NONE": "raw",
    "FLOAT16": "fp16",
    "MEANSTD_16BIT": "meanstd16",
    "UNIFORM_8BIT": "uniform8",
    "QUANTILE_8BIT": "quantile8",
    "BLOCKWISE_8BIT": "blockwise8",
}


def recorded(file):
    return json.loads((FOLDER / f"{file}.json").read_text())


def each(file, group="cases"):
    """Runs a test once for every case of a group."""
    cases = recorded(file)[group]
    assert cases, f"{file} has no {group}"
    names = [case.get("name", str(position)) for position, case in enumerate(cases)]
    return pytest.mark.parametrize("case", cases, ids=names)


def floats(values, shape=-1):
    return np.array(values, np.float32).reshape(shape)


def tensor(fields):
    return np.array(fields["data"], fields["dtype"]).reshape(fields["shape"])


def assert_identical(found, wanted):
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    assert found.tobytes() == wanted.tobytes()
