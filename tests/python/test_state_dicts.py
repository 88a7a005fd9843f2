"""Any real state dict works unprepared."""

import subprocess
import sys
import threading
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

import shoestring
from samples import DTYPES, FLOATS, assert_same_bits, model_pair, normal, snr


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("with_base", [False, True])
def test_any_bits_of_any_dtype_round_trip(dtype, with_base):
    random = np.random.default_rng(0)
    top = 2 if dtype is np.bool_ else 256
    new, old = ({"x": random.integers(0, top, (37, 64), np.uint8).view(dtype)} for _ in range(2))
    old = old if with_base else None
    assert_same_bits(shoestring.unpack(shoestring.pack(new, old), old), new)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_float_dtype_takes_a_budget(dtype):
    new = {"x": normal(0, 100, 100, dtype=dtype)}
    found = shoestring.unpack(shoestring.pack(new, bits=3))
    assert found["x"].dtype == dtype
    assert snr(new["x"], found["x"]) > 15


def test_complex_tensors_take_a_budget():
    new = {"x": normal(0, 100, 100).view(np.complex64).T}
    found = shoestring.unpack(shoestring.pack(new, ratio=8))
    assert min(snr(part(new["x"]), part(found["x"])) for part in (np.real, np.imag)) > 20


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_float64_keeps_its_range(scale):
    new = {"x": normal(0, 100, 100, dtype=np.float64, scale=scale)}
    assert snr(new["x"], shoestring.unpack(shoestring.pack(new, bits=4))["x"]) > 20


LAYOUTS = {
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[::2, 1::3],
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "big-endian": lambda x: x.astype(">f4"),
    "unaligned": lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "field": lambda x: np.rec.fromarrays([x, x > 0])["f0"],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("budget", [{}, {"ratio": 20}])
def test_layout_does_not_change_the_packet(layout, budget):
    new, old = ({"x": layout(normal(seed, 90, 130))} for seed in (0, 1))
    plain_new, plain_old = ({"x": np.array(m["x"], np.float32, order="C")} for m in (new, old))
    data = shoestring.pack(new, old, **budget)
    assert data == shoestring.pack(plain_new, plain_old, **budget)
    assert_same_bits(shoestring.unpack(data, old), shoestring.unpack(data, plain_old))


def test_arrays_are_neither_copied_nor_written_to():
    new = {"a": normal(0, 1000, 1000).T, "b": normal(1, 1000, 1000, dtype=ml_dtypes.bfloat16)}
    before = shoestring.fingerprint(new)
    for array in new.values():
        array.flags.writeable = False
    tracemalloc.start()
    shoestring.Sender(ratio=300).pack(new)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000
    assert shoestring.fingerprint(new) == before


def test_results_are_the_callers_own():
    old = {"same": normal(0, 50_000), "other": normal(1, 50_000)}
    found = shoestring.unpack(shoestring.pack(old, old), old)
    found["same"] += 1
    assert not np.shares_memory(found["same"], old["same"])
    assert np.array_equal(found["other"], old["other"])


def test_names_keep_their_order_and_meet_the_base_by_name():
    old = {
        name: normal(i, 20) for i, name in enumerate(["z", "", "é\n", "êa", "a" * 300, "a" * 301])
    }
    new = {name: old[name] + 1 for name in reversed(list(old)[1:])}
    shuffled = dict(sorted(old.items()))
    assert_same_bits(shoestring.unpack(shoestring.pack(new, old), shuffled), new)
    assert_same_bits(shoestring.unpack(shoestring.pack(new)), new)


def test_a_list_comes_back_as_a_list():
    old = [normal(i, 3 + i) for i in range(12)]
    new = [array * 2 for array in old]
    for base in (None, old):
        found = shoestring.unpack(shoestring.pack(new, base), base)
        assert isinstance(found, list)
        assert_same_bits(dict(enumerate(found)), dict(enumerate(new)))
    assert shoestring.unpack(shoestring.pack([])) == []
    assert shoestring.unpack(shoestring.pack({})) == {}


def test_integers_and_frozen_tensors_are_exact_under_any_cap():
    new, old = model_pair()
    new["mask"], old["mask"] = normal(0, 500) > 0, normal(1, 500) > 0
    new["frozen"] = old["frozen"] = np.append(normal(2, 100_000), [np.float32(-np.inf), -0.0])
    data = shoestring.pack(new, old, max_bytes=500)
    found = shoestring.unpack(data, old)
    for name in ("mask", "frozen", "bn.num_batches_tracked"):
        assert found[name].tobytes() == new[name].tobytes()
    assert shoestring.inspect(data, old).entries[-1].nbytes <= 4


@pytest.mark.parametrize("tie", [lambda x: x, np.copy], ids=["shared", "copied"])
def test_tied_tensors_are_sent_once_and_stay_equal(tie):
    weight, start = normal(0, 300, 100), normal(1, 300, 100)
    new, old = {"embed": weight, "head": tie(weight)}, {"embed": start, "head": start.copy()}
    sender, total = shoestring.Sender(ratio=20), shoestring.Aggregator(old)
    for data in (shoestring.pack(new, old), sender.pack(new, old), sender.pack(new, old)):
        head = shoestring.inspect(data).entries[1]
        assert (head.codec, head.nbytes) == ("tied", 3)
        total.add(data)
        for found in (shoestring.unpack(data, old), total.finish()):
            assert np.array_equal(found["embed"], found["head"])


def torch_model(seed, dtype):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Conv2d(8, 32, 3), torch.nn.BatchNorm2d(32))
    model(torch.randn(2, 8, 5, 5))
    return model.to(dtype=dtype, memory_format=torch.channels_last)


CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_torch_results_take_after_their_base(dtype, device):
    new, old = (torch_model(seed, dtype).to(device).state_dict(keep_vars=True) for seed in (0, 1))
    data = shoestring.pack(new, old)
    total = shoestring.Aggregator(old)
    total.add(data)
    for found in (shoestring.unpack(data, old), total.finish()):
        torch.testing.assert_close(found, dict(new), rtol=0, atol=0)
    assert isinstance(shoestring.unpack(data, old, framework="numpy")["0.weight"], np.ndarray)


@pytest.mark.parametrize("dtype", [np.dtype(dtype).name for dtype in DTYPES])
def test_torch_and_numpy_agree_on_every_dtype(dtype):
    arrays = {"x": np.arange(1, 7).reshape(2, 3).astype(dtype), "scalar": np.array(2).astype(dtype)}
    tensors = shoestring.unpack(shoestring.pack(arrays), framework="torch")
    assert tensors["x"].dtype == getattr(torch, dtype)
    assert tensors["scalar"].shape == ()
    transposed = {"x": tensors["x"].T.contiguous().T, "scalar": tensors["scalar"]}
    assert shoestring.pack(transposed) == shoestring.pack(arrays)


def test_decoding_ignores_a_frameworks_flushing_of_denormals():
    new = {"x": normal(0, 1000, scale=1e-40)}
    data = shoestring.pack(new, bits=6)
    wanted = shoestring.unpack(data)
    torch.set_flush_denormal(True)
    try:
        again, found = shoestring.pack(new, bits=6), shoestring.unpack(data)
    finally:
        torch.set_flush_denormal(False)
    assert again == data
    assert_same_bits(found, wanted)
    assert snr(new["x"], found["x"]) > 30


def test_anything_with_dlpack_is_an_array():
    class Foreign:
        def __dlpack__(self, **options):
            return tensor.__dlpack__(**options)

        def __dlpack_device__(self):
            return tensor.__dlpack_device__()

    tensor = torch.arange(12, dtype=torch.bfloat16).reshape(3, 4).T
    assert shoestring.pack([Foreign()]) == shoestring.pack([tensor])


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (np.array(["a"]), "dtype <U1"),
        (np.array(["a"], "T"), "dtype StringDType"),
        (np.array([None]), "dtype object"),
        (np.zeros(2, ml_dtypes.int4), "dtype int4"),
        (np.ma.masked_all(2), "masked"),
        (None, "NoneType"),
        ({"nested": 1}, "dict"),
        (torch.ones(2, device="meta"), "no values"),
    ],
)
def test_what_cannot_be_packed_is_named(value, cause):
    with pytest.raises(shoestring.Unsupported, match=f"tensor 'odd'.*{cause}"):
        shoestring.pack({"odd": value})


@pytest.mark.parametrize("tensors", [np.ones(3), torch.nn.ReLU(), {1: np.ones(3)}, {"\ud800": 1}])
def test_what_is_not_a_model_is_refused(tensors):
    with pytest.raises(shoestring.Error, match="must be"):
        shoestring.pack(tensors)


def test_other_threads_run_meanwhile():
    new = {"w": normal(0, 2000, 2000)}
    packets = []
    worker = threading.Thread(target=lambda: packets.append(shoestring._core.pack(*arguments)))
    options = shoestring._core.PackOptions(
        None, None, None, 40.0, "fast", {}, shoestring._core.Policy("auto"), 1
    )
    arguments = (shoestring._arrays.to_core(new), None, options, {})
    # With no forced switches, this thread can only go on early if the call lets go of the GIL.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        worker.start()
        done_at_once = bool(packets)
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert not done_at_once
    assert packets


def test_importing_needs_no_framework():
    code = "import sys, shoestring._cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
