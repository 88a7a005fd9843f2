"""Named codecs, selections and policies in real packets."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shoestring
from samples import FLOATS, assert_same_bits, low_rank, model_pair, normal, snr, update
from shoestring import ByName, ByRole, BySize, Indices, Policy, _core

CODECS = _core.codec_names()
VARIANTS = [
    *CODECS,
    "fp16(scaled)",
    *(f"{c}(upstream)" for c in CODECS if c not in ("raw", "bf16")),
]


def codecs_of(data, base=None):
    return {entry.name: entry.codec for entry in shoestring.inspect(data, base).entries}


@pytest.mark.parametrize("codec", VARIANTS)
def test_a_codec_has_its_precision_its_size_and_any_threads(codec):
    old = {"w": normal(0, 270, 2100)}
    new = {"w": old["w"] + normal(1, 270, 2100, scale=0.01)}
    data = shoestring.pack(new, old, policy=codec, threads=1)
    assert data == shoestring.pack(new, old, policy=codec, threads=3)
    assert len(data) == Policy(codec).estimate(new, old)
    assert codecs_of(data, old) == {"w": codec}
    floor = 20 if "exp8" in codec else 30 if "8" in codec else 54
    assert snr(new["w"], shoestring.unpack(data, old)["w"], old["w"]) > floor


@pytest.mark.parametrize("codec", VARIANTS)
def test_half_precision_ones_come_back_as_ones(codec):
    ones = [np.ones((5, 10), np.float16)]
    assert (shoestring.unpack(shoestring.pack(ones, policy=codec))[0] == 1).all()


@pytest.mark.parametrize("shape", [(70, 90), (300, 4100)])
@pytest.mark.parametrize("share", [0.0001, 0.07, 0.999])
def test_top_k_is_exactly_the_largest(shape, share):
    array = update(0, *shape).round(2)
    data = shoestring.pack([array], policy=f"topk({share})")
    kept = np.argsort(-np.abs(array).ravel(), kind="stable")[
        : int(np.ceil(round(share * array.size, 6)))
    ]
    wanted = np.zeros_like(array)
    wanted.flat[kept] = array.flat[kept]
    assert np.array_equal(shoestring.unpack(data)[0], wanted)
    assert len(data) <= Policy(f"topk({share})").estimate([array])


def test_global_top_k_has_one_threshold_for_each_role():
    new = {"big": normal(0, 100, 100), "small": normal(1, 100, 100, scale=1e-3)}
    for roles, counts in ((None, [2000, 0]), ({"small": "optimizer"}, [1000, 1000])):
        found = shoestring.unpack(
            shoestring.pack(new, policy="topk(0.1, global)+fp16", roles=roles)
        )
        assert [np.count_nonzero(array) for array in found.values()] == counts


def test_borrowed_indices_cost_nothing_and_may_come_first():
    new = {
        "m": normal(0, 100, 100),
        "w": normal(1, 100, 100),
        "b": normal(2, 100),
        "mb": normal(3, 100),
    }
    policy = ByName({"m": "like(w)+fp16", "mb": "like(b)+fp16"}, "topk(0.1, matrices)+fp16")
    data = shoestring.pack(new, policy=policy)
    found = shoestring.unpack(data)
    assert np.array_equal(found["m"] != 0, found["w"] != 0)
    assert found["mb"].all()
    assert shoestring.inspect(data).entries[0].nbytes < 2000 + 20


def test_policies_nest_and_what_is_left_to_auto_fills_the_cap():
    new, old = model_pair()
    policy = ByName({"*.bias": "raw"}, BySize(10_000, ByRole(parameter="uniform8"), "auto"))
    data = shoestring.pack(new, old, policy=policy, max_bytes=12_000)
    assert 0.98 * 12_000 <= len(data) <= 12_000
    codecs = codecs_of(data, old)
    assert [codecs[name] for name in ("fc.bias", "conv.weight", "fc.weight")] == [
        "raw",
        "uniform8",
        "auto",
    ]
    with pytest.raises(shoestring.BudgetTooSmall, match=r"'conv\.weight' has the recipe") as error:
        shoestring.pack(new, old, policy=policy, max_bytes=3000)
    assert (
        len(shoestring.pack(new, old, policy=policy, max_bytes=error.value.minimum))
        <= error.value.minimum
    )
    assert codecs_of(shoestring.pack(new, old, policy=policy), old)["fc.weight"] == "lossless"


def test_a_name_comes_before_globs_and_globs_go_in_order():
    policy = ByName(
        {"*.w": "fp16", "a.*": "bf16", "a.w": "raw", "x[0]": "exp8", "l?.[bc]": "uniform8"}
    )
    recipes = [policy.choose(name, (9,)).recipe for name in ("a.w", "a.b.w", "a.b", "x[0]", "l1.c")]
    assert recipes == ["raw", "fp16", "bf16", "exp8", "uniform8"]


def test_running_statistics_are_exact_unless_they_are_singled_out():
    new, old = model_pair()
    for policy, codec in (("topk(0.1)", "lossless"), (ByRole(buffer="bf16"), "bf16")):
        assert codecs_of(shoestring.pack(new, old, policy=policy), old)["bn.running_var"] == codec


def test_unchanged_and_tied_tensors_stay_cheap():
    old = dict.fromkeys("abc", normal(0, 50, 50))
    new = {"a": old["a"], "b": old["b"] + 1, "c": old["c"] + 1}
    info = shoestring.inspect(shoestring.pack(new, old, policy="fp16"), old)
    assert [entry.nbytes < 5 for entry in info.entries] == [True, False, True]


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        (
            "fp61",
            "column 1: unknown codec or selection 'fp61'; choose from auto, lossless, raw, fp16",
        ),
        ("topk(0.01)+auto", "column 12: unknown value codec 'auto'; choose from raw, fp16"),
        ("topk", "column 5: expected '\\(' and the share"),
        ("topk(1%)", "column 7: expected '\\)'"),
        ("topk(0.1, globl)", "column 11: .* choose from global, matrices, upstream"),
        ("bf16(upstream)", "bf16 has no options"),
        ("exp8(scaled)", "choose from upstream"),
        ("fp16+topk(0.1)", "column 5: expected the end"),
        ("like(a", "expected '\\)' after the name"),
        ("", "unknown codec or selection ''"),
        (3, "not int"),
    ],
)
def test_a_mistake_is_named_with_its_place(recipe, words):
    with pytest.raises(shoestring.Error, match=words):
        shoestring.pack([], policy=recipe)


def test_a_policy_pickles_and_is_saved_with_its_sender():
    new = {"a": normal(0, 40, 40), "b": normal(1, 40, 40), "c": low_rank(2, 40, 40, rank=2)}
    by_position = ByName(["topk(0.1)+exp8", Indices([1, 500], "bf16")], "auto")
    policy = pickle.loads(
        pickle.dumps(ByRole({"buffer": "raw"}, BySize(9, "fp16", ByName({"*": by_position}))))
    )
    sender = shoestring.Sender(policy=policy, max_bytes=1000)
    sender.pack(new)
    assert shoestring.Sender.load(sender.save()).pack(new) == sender.pack(new)


def test_error_feedback_gets_everything_through_top_k():
    array, sender = normal(0, 30, 30), shoestring.Sender(policy="topk(0.1)+signsplit8")
    updates = [array] + [np.zeros_like(array)] * 12
    assert snr(array, sum(shoestring.unpack(sender.pack([x]))[0] for x in updates)) > 40


@settings(max_examples=400)
@given(
    st.sampled_from(VARIANTS),
    st.sampled_from(["", "topk(0.3)+", "topk(drop=0.5, global, upstream)+", "nonzero+"]),
    st.sampled_from([np.float32, np.float32, np.complex64, *FLOATS]),
    st.sampled_from([(1,), (3000,), (50, 70), (9, 8, 3, 3), (2, 2500)]),
    st.sampled_from([1, 1e-3, 1e-39, 3e38]),
    st.sampled_from(["none", "near", "opposite"]),
    st.booleans(),
)
def test_any_recipe_is_finite_and_every_receiver_agrees(
    codec, selection, dtype, shape, scale, base, positive
):
    top = min(float(ml_dtypes.finfo(dtype).max), 1e38 if dtype == np.float64 else np.inf)
    values = normal(0, *shape, dtype=np.float64, scale=scale) * (normal(1, *shape) > -1)
    values = (np.abs(values) if positive else values).clip(-top, top)
    new = [values.astype(dtype).T]
    old = None if base == "none" else [(values * (0.9 if base == "near" else -1)).astype(dtype).T]
    sender = shoestring.Sender(policy=selection + codec)
    data = sender.pack(new, old)
    assert data == shoestring.pack(new, old, policy=selection + codec)
    (found,) = shoestring.unpack(data, old)
    wide = found.astype(np.complex128)
    assert np.isfinite(wide).all()
    assert not positive or wide.real.min() >= 0
    if codec == "raw" and "topk" not in selection:
        assert np.array_equal(found, new[0])

    total = shoestring.Aggregator(old)
    total.add(data)
    np.testing.assert_allclose(total.finish()[0].astype(np.complex128), wide, 1e-6, 1e-9 * scale)
    sender.reclaim(data)


def test_a_reclaimed_packet_is_sent_again():
    new, old = model_pair()
    for policy in ("raw", "topk(0.1)+raw", "topk(0.1)+signsplit8", "blockwise8"):
        sender = shoestring.Sender(policy=policy)
        data = sender.pack(new, old)
        sender.reclaim(data)
        first, again = (
            shoestring.unpack(x, old)["fc.weight"] for x in (data, sender.pack(old, old))
        )
        assert snr(first, again, old["fc.weight"]) > 50


def test_no_policy_is_still_lossless():
    new, old = model_pair()
    assert_same_bits(shoestring.unpack(shoestring.pack(new, old, policy=ByRole()), old), new)


@pytest.mark.parametrize("codec", VARIANTS)
@pytest.mark.parametrize(
    "selection", ["topk(1)", "topk(drop=0, upstream)", "topk(0.5, matrices, upstream)", "nonzero"]
)
def test_a_selection_of_everything_goes_with_every_codec(selection, codec):
    tensors = {"w": normal(0, 40, 50), "b": normal(1, 3000), "m": normal(2, 3000)}
    policy = ByName({"m": f"like( b )+{codec}"}, f"{selection}+{codec}")
    received = shoestring.unpack(shoestring.Sender(policy=policy).pack(tensors))
    for name, array in tensors.items():
        assert snr(array, received[name]) > 8


def test_global_top_k_goes_by_the_recipe_and_not_by_its_spelling():
    tensors = {"a": normal(0, 100, 10, scale=100), "b": normal(1, 100, 10)}
    policy = ByName({"a": "topk(0.1,global)", "b": "topk(0.10, global)+raw"})
    received = shoestring.unpack(shoestring.pack(tensors, policy=policy))
    assert [np.count_nonzero(array) for array in received.values()] == [200, 0]


def test_a_glob_leaves_running_statistics_exact():
    tensors = {"bn.running_var": np.abs(normal(0, 64)), "w": normal(1, 64, 64)}
    data = shoestring.pack(tensors, policy=ByName({"*": "topk(0.01)+signsplit8"}))
    assert np.array_equal(shoestring.unpack(data)["bn.running_var"], tensors["bn.running_var"])


def test_top_k_refuses_magnitudes_that_it_cannot_tell_apart():
    with pytest.raises(shoestring.Error, match="works in float32"):
        shoestring.pack({"w": np.array([1e100, 1e300, 1e200])}, policy="topk(0.25)")
