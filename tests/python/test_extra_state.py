"""What layers keep under `_extra_state`, and 4-bit floats, travel exactly."""

import io

import numpy as np
import pytest
import torch

import shoestring

KINDS = {
    "None": lambda _: None,
    "a number": lambda step: step,
    "a stream": lambda step: io.BytesIO(b"scale %d" % step),
    "a growing tensor": lambda step: torch.arange(40 * step, dtype=torch.uint8),
    "floats": lambda step: torch.linspace(0, step, 500),
    "a dict": lambda step: {
        "amax": torch.ones(step).bfloat16(),
        3: [b"x", (np.float32(step), torch.half)],
    },
}


class Layer(torch.nn.Linear):
    def __init__(self, state):
        super().__init__(64, 64)
        self.state = state

    def get_extra_state(self):
        return self.state.clone() if torch.is_tensor(self.state) else self.state

    def set_extra_state(self, state):
        self.state = state


def network(kind, step):
    torch.manual_seed(0)
    layer = Layer(KINDS[kind](step))
    layer.weight.data[::5] += step
    return torch.nn.Sequential(layer)


def shown(state):
    if isinstance(state, io.BytesIO):
        return "stream", state.getvalue()
    return (state.dtype, state.tolist()) if torch.is_tensor(state) else repr(state)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"ratio": 5}, {"policy": "topk(0.1)+exp8"}], ids=str)
def test_it_is_unpacked_and_averaged_as_it_was(kind, options):
    old, sender = network(kind, 0).state_dict(), shoestring.Sender(**options)
    total = shoestring.Aggregator(old)
    for step in (1, 2):
        data = sender.pack(network(kind, step).state_dict(), old)
        assert shown(shoestring.unpack(data, old)["0._extra_state"]) == shown(KINDS[kind](step))
        total.add(data)
    sender.reclaim(data)
    mean = total.finish()["0._extra_state"]
    if kind == "floats":
        torch.testing.assert_close(mean, KINDS[kind](1.5))
    else:
        assert shown(mean) == shown(KINDS[kind](2))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("takes_module", [False, True])
def test_a_worker_follows_a_publisher(kind, takes_module):
    publisher, worker = shoestring.Publisher(network(kind, 0).state_dict()), network(kind, 0)
    for step in (1, 2, 3):
        trainer, state = network(kind, step), worker.state_dict()
        shoestring.apply(publisher.publish(trainer.state_dict()), worker if takes_module else state)
        assert torch.equal(worker[0].weight, trainer[0].weight)
        found = worker[0].state if takes_module else state["0._extra_state"]
        assert shown(found) == shown(trainer[0].state)
        assert shoestring.fingerprint(worker.state_dict()) == publisher.fingerprint
        publisher = shoestring.Publisher.load(publisher.save(), framework="torch")
    (full_copy,) = publisher.catch_up(None)
    found = shoestring.unpack(full_copy, framework="torch")["0._extra_state"]
    assert shown(found) == shown(publisher.replica["0._extra_state"]) == shown(trainer[0].state)


def test_what_only_a_pickle_could_carry_is_refused_by_name():
    with pytest.raises(shoestring.Unsupported, match=r"'a\._extra_state' holds a range"):
        shoestring.pack({"a._extra_state": {"steps": range(3)}})


@pytest.mark.parametrize(
    "text", [b"", b"{}x", b'["bytes",9]\nab', b'["array",1,"O",[1]]\nx', b'["eval",1]\n']
)
def test_opaque_bytes_are_not_trusted(text):
    data = shoestring.pack({"_extra_state": np.frombuffer(text, [("opaque", "u1")])})
    with pytest.raises(shoestring.CorruptPacket):
        shoestring.unpack(data)


@pytest.mark.parametrize("budget", [{}, {"ratio": 4}])
def test_fp4_and_its_scales_are_exact(budget):
    torch.manual_seed(0)
    codes, scales = (
        torch.randint(256, (128, 64), dtype=torch.uint8),
        torch.full((128, 4), 120).byte(),
    )

    def model(codes, scales):
        return {"w": codes.view(torch.float4_e2m1fn_x2), "scale": scales.view(torch.float8_e8m0fnu)}

    old, new = model(codes, scales), model(codes ^ (torch.rand(128, 64) < 0.02), scales + 1)
    data = shoestring.pack(new, old, **budget)
    assert shoestring.unpack(data, old)["w"].dtype == torch.float4_e2m1fn_x2
    assert shoestring.fingerprint(
        shoestring.unpack(data, old, framework="numpy")
    ) == shoestring.fingerprint(new)
    shoestring.apply(data, old)
    assert torch.equal(codes, new["w"].view(torch.uint8))
    assert scales.unique().tolist() == [121]
