"""The reference reads what the library writes today as the library does."""

import numpy as np
import pytest

import cases
import reference
import shoestring
from readers import GOLDEN, LIBRARY, REFERENCE, contents
from reference.tensors import DTYPES

QUANTIZERS = ["fp16", "meanstd16", "uniform8", "quantile8", "blockwise8", "signsplit8", "exp8"]
VALUE_CODECS = ["raw", "bf16", "fp16(scaled)", *QUANTIZERS, *(f"{x}(upstream)" for x in QUANTIZERS)]
SELECTIONS = ["", "", "nonzero+", "topk(0.1)+", "topk(0.3, global)+", "topk(0.2, upstream)+"]


def pick(draw, choices):
    return choices[draw.random.integers(len(choices))]


def any_pair(draw):
    """A tensor and its base."""
    dtype = pick(draw, [*DTYPES, *cases.LOSSY, *DTYPES[:4]])
    shape = draw.random.integers(1, pick(draw, [4, 13, 13]), 3).tolist()
    shape = pick(draw, [shape, shape, [shape[0] * 9, shape[1] * 5], [np.prod(shape)], [], [0, 3]])
    if dtype not in cases.LOSSY:
        old = draw.bits(dtype, *shape)
        return np.where(draw.mask(0.2, *shape), draw.bits(dtype, *shape), old), old
    old = draw.normal(*shape, dtype=dtype)
    new = draw.stepped(old, pick(draw, [1e-3, 0.1, 3]))
    new = np.where(draw.mask(pick(draw, [0, 0.05, 1, 1]), *shape), new, old)
    if len(shape) == 2 and new.size:
        new = (new.astype(cases.wide(dtype)) + draw.low_rank(*shape, 2) / 8).astype(dtype)
    return pick(draw, [new, new, np.asarray(np.abs(new)).astype(dtype)]), old


def any_options(draw):
    effort, roles = pick(draw, ["best", "fast"]), pick(draw, ["gradient", "gradient", "buffer"])
    budget = {"snr": draw.random.uniform(3, 60), "effort": effort, "roles": roles}
    recipe = {"policy": pick(draw, SELECTIONS) + pick(draw, VALUE_CODECS)}
    return pick(draw, [{}, budget, budget, recipe, recipe])


@pytest.mark.parametrize("name", cases.CASES)
def test_each_case_with_other_values(name):
    case, suffix = cases.CASES[name](cases.Draw(1)), (GOLDEN / name).suffix
    assert contents(LIBRARY.read(suffix, *case)) == contents(REFERENCE.read(suffix, *case))


@pytest.mark.parametrize("seed", range(200))
def test_any_packet(seed):
    draw = cases.Draw(seed)
    new, old = map(list, zip(*(any_pair(draw) for _ in range(4)), strict=True))
    if draw.mask(0.5):
        new, old = (dict(zip("dcab", arrays, strict=True)) for arrays in (new, old))
    case = cases.packed(new, pick(draw, [old, None]), **any_options(draw))
    assert contents(LIBRARY.unpack(*case)) == contents(REFERENCE.unpack(*case))


@pytest.mark.parametrize("seed", range(20))
def test_a_receipt_gives_back_what_the_library_reclaims(seed):
    draw = cases.Draw(seed)
    sender = shoestring.Sender(**any_options(draw))
    data = sender.pack(cases.small_model(draw), base=pick(draw, [cases.small_model(draw), None]))
    before = reference.load_sender(sender.save())
    sender.reclaim(data)

    given = reference.reclaim(before, data)
    for name, residual in reference.load_sender(sender.save()).residuals.items():
        wanted = before.residuals[name].values + given.get(name, 0)
        np.testing.assert_array_equal(residual.values, wanted, err_msg=name)
