"""What a Sender and a Publisher report of their last packet, against decoding it."""

import ml_dtypes
import numpy as np
import pytest

import shoestring
from samples import copied, model_pair, normal

OPTIONS = [
    {"ratio": 4},
    {"ratio": 40},
    {"ratio": 40, "effort": "fast"},
    {"snr": 10},
    {"policy": "topk(0.05)"},
    {"policy": shoestring.BySize(1000, "lossless", "uniform8")},
]
DTYPES = [np.float32, np.float64, ml_dtypes.bfloat16]


def gap(tensors, others):
    floats = [name for name, values in tensors.items() if values.dtype.kind in "fV"]
    floats = [name for name in floats if tensors[name].ndim and "running" not in name]
    gaps = [tensors[name].astype(float) - others[name].astype(float) for name in floats]
    return np.sqrt(sum(np.square(each).sum() for each in gaps))


def tied_pair(dtype):
    old, new = model_pair(dtype=dtype)
    largest = max(old, key=lambda name: old[name].size)
    return old | {"tied": old[largest]}, new | {"tied": new[largest]}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", OPTIONS)
def test_a_sender_reports_what_a_receiver_would_measure(options, dtype):
    old, new = tied_pair(dtype)
    sender = shoestring.Sender(**options)
    assert sender.error == 0
    for _ in range(3):
        received = shoestring.unpack(sender.pack(new, old), old)
        assert sender.error == pytest.approx(gap(new, received) / gap(new, old), 1e-5)
        assert sender.error > 0


@pytest.mark.parametrize("error_feedback", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", OPTIONS)
def test_a_publisher_reports_what_its_replica_lacks(options, dtype, error_feedback):
    old, new = tied_pair(dtype)
    publisher = shoestring.Publisher(old, error_feedback=error_feedback, **options)
    for _ in range(2):
        before = publisher.replica
        publisher.publish(new)
        wanted = gap(new, publisher.replica) / gap(new, before)
        assert publisher.error == pytest.approx(wanted, 1e-5)


def test_an_exact_packet_or_an_unchanged_model_has_no_error():
    old, new = model_pair()
    exact, lossy, publisher = (
        shoestring.Sender(),
        shoestring.Sender(ratio=20),
        shoestring.Publisher(old),
    )
    exact.pack(new, old)
    lossy.pack(copied(old), old)
    publisher.publish(new)
    assert exact.error == lossy.error == publisher.error == 0


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(np.float32, 1e-30), (np.float32, 1e30), (np.float64, 1e-200), (np.float64, 1e200)],
)
def test_the_error_does_not_depend_on_the_scale(dtype, scale):
    values = normal(0, 100, 100, dtype=dtype)
    errors = []
    for factor in 1, scale:
        sender = shoestring.Sender(bits=2, effort="fast")
        sender.pack({"w": values * dtype(factor)})
        errors.append(sender.error)
    assert 0.1 < errors[0] < 0.5
    assert errors[1] == pytest.approx(errors[0], 0.05)


def test_a_refused_update_leaves_the_error_as_it_was():
    sender = shoestring.Sender(ratio=10)
    sender.pack({"w": normal(0, 50, 50)})
    before = sender.error
    with pytest.raises(shoestring.NonFinite):
        sender.pack({"w": np.full((50, 50), np.nan, np.float32)})
    assert sender.error == before > 0


def test_running_statistics_and_scalars_do_not_hide_the_weights_error():
    update = {"w": normal(0, 100, 100, scale=1e-3)}
    large = {"bn.running_mean": normal(1, 8, scale=100), "step": np.array(1e3, np.float32)}
    sender = shoestring.Sender(ratio=40)
    sender.pack(update | large)
    assert 0.5 < sender.error < 1


def test_a_packet_of_the_residual_alone_is_not_reported_as_exact():
    model, sender = {"w": normal(0, 100, 100)}, shoestring.Sender(ratio=30)
    sender.pack(model, {"w": np.zeros((100, 100), np.float32)})
    sender.pack(model, model)
    assert sender.error == np.inf
