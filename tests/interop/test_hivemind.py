"""hivemind's own codecs, and its averagers over its daemon on loopback."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hivemind import compression as theirs
from hivemind.averaging import allreduce, averager
from hivemind.compression import CompressionInfo, TensorRole, serialization

import shoestring
import shoestring.hivemind as ours
from swarm import average, peer, swarm

# Each type's error on Gaussian values, at most.
TYPES = {
    "NoCompression": 1e-6,
    "Float16Compression": 1e-3,
    "ScaledFloat16Compression": 1e-3,
    "Uniform8BitQuantization": 0.04,
    "Quantile8BitQuantization": 0.04,
    "BlockwiseQuantization": 0.04,
}


@pytest.fixture(autouse=True)
def _unchanged_hivemind(monkeypatch):
    """Undoes what `register` and `BudgetedCompression` do to this process."""
    types = dict(serialization._BASE_COMPRESSION_TYPES)
    monkeypatch.setattr(serialization, "_BASE_COMPRESSION_TYPES", types)
    monkeypatch.setattr(averager, "AllReduceRunner", allreduce.AllReduceRunner)
    monkeypatch.setattr(averager.DecentralizedAverager, "state_compression", None, raising=False)
    for module in (allreduce, averager):
        monkeypatch.setattr(module, "deserialize_torch_tensor", theirs.deserialize_torch_tensor)
    torch.set_num_threads(1)  # OpenMP's pool hangs a forked averager.


def gaussian(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def error(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


def model(seed):
    """The first tensor is in several parts, whatever the codec."""
    return [
        gaussian(1200, 4, seed=seed) @ gaussian(4, 1001, seed=seed + 9),
        gaussian(70, seed=seed),
    ]


def means_of(models):
    return [torch.stack(tensors).mean(0) for tensors in zip(*models, strict=True)]


@pytest.mark.parametrize("name", TYPES)
def test_each_side_reads_the_other(name):
    our, their, tensor = getattr(ours, name)(), getattr(theirs, name)(), gaussian(90, 100)
    info, before = CompressionInfo.from_tensor(tensor), tensor.clone()
    written, expected = our.compress(tensor, info, True), their.compress(tensor, info)
    assert torch.equal(tensor, before)
    assert (written.compression, written.ByteSize()) == (expected.compression, expected.ByteSize())
    assert error(theirs.deserialize_torch_tensor(written), tensor) < TYPES[name]
    torch.testing.assert_close(our.extract(expected), their.extract(expected))
    assert our.estimate_compression_ratio(info) == their.estimate_compression_ratio(info)


@pytest.mark.parametrize("name", [*TYPES, "BudgetedCompression"])
@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(5),
        torch.tensor([1, torch.inf, 2]),
        torch.tensor(3.0),
        torch.zeros(0, 3),
        torch.ones(5, 10, dtype=torch.float16),
        torch.ones(4, 4, dtype=torch.bfloat16),
    ],
    ids=["integers", "overflow", "scalar", "empty", "float16", "bfloat16"],
)
def test_awkward_tensors_come_through(name, tensor):
    codec = getattr(ours, name)(*[8] * (name == "BudgetedCompression"))
    message = codec.compress(tensor, CompressionInfo.from_tensor(tensor))
    torch.testing.assert_close(codec.extract(message), tensor)
    if name in TYPES:
        torch.testing.assert_close(theirs.deserialize_torch_tensor(message), tensor)


def adaptive(module):
    large = theirs.RoleAdaptiveCompression(default=module.Uniform8BitQuantization())
    by_size = theirs.SizeAdaptiveCompression(1000, module.Float16Compression(), large)
    return theirs.PerTensorCompression([by_size, by_size])


def test_adaptive_classes_choose_among_ours():
    for key, tensor in enumerate(model(0)):
        info = CompressionInfo.from_tensor(tensor, key=key, role=TensorRole.GRADIENT)
        found, wanted = (adaptive(module).compress(tensor, info) for module in (ours, theirs))
        assert found.compression == wanted.compression


@pytest.mark.parametrize("name", [*TYPES, "adaptive"])
def test_a_peer_on_our_codecs_averages_with_an_unchanged_one(name):
    def codec(module):
        return adaptive(module) if name == "adaptive" else getattr(module, name)()

    models = [model(0), model(1)]
    wanted = means_of(models)
    with peer(models[0], codec(theirs), 2, []) as unchanged:
        ours.register()  # The first peer has forked already.
        with peer(models[1], codec(ours), 2, unchanged.dht.get_visible_maddrs()) as changed:
            average([unchanged, changed])
    for tensors in models:
        assert max(map(error, tensors, wanted)) < 3 * TYPES.get(name, 0.04)


def refill(averagers, models):
    for each, fresh in zip(averagers, models, strict=True):
        with each.get_tensors() as tensors:
            for tensor, values in zip(tensors, fresh, strict=True):
                tensor.copy_(values)


def test_a_packet_keeps_to_its_budget():
    matrix = model(0)[0]
    info = CompressionInfo.from_tensor(matrix)
    message = ours.BudgetedCompression(50).compress(matrix.ravel()[:500_000], info)
    assert len(message.buffer) <= 4 * 500_000 / 50 + 128


def test_peers_that_average_packets_end_with_one_mean():
    models, later = ([model(seed) for seed in seeds] for seeds in ([0, 1, 2], [3, 4, 5]))
    later[1][1][0] = torch.inf
    wanted = means_of(later)
    with swarm(models, [ours.BudgetedCompression(50)] * 3) as averagers:
        average(averagers)
        refill(averagers, later)
        average(averagers)
    assert 1e-4 < error(models[0][0], wanted[0]) < 0.05
    assert max(error(tensors[0], models[0][0]) for tensors in models) < 1e-6
    assert not any(tensors[1].isfinite().all() for tensors in models)


@pytest.mark.parametrize("role", [TensorRole.UNSPECIFIED, TensorRole.PARAMETER])
def test_weights_are_averaged_exactly(role):
    models = [[gaussian(300, 300)] for _ in range(2)]
    infos = [CompressionInfo.from_tensor(models[0][0], role=role)]
    with swarm(models, [ours.BudgetedCompression(50)] * 2, tensor_infos=infos) as averagers:
        for _ in range(3):
            trained = [[weight + 0.01 * torch.randn_like(weight)] for (weight,) in models]
            refill(averagers, trained)
            average(averagers)
            assert max(error(weight, means_of(trained)[0]) for (weight,) in models) < 1e-6


def test_a_new_peer_downloads_exact_weights():
    models, codec = (
        [[gaussian(300, 300, seed=seed)] for seed in (0, 1)],
        ours.BudgetedCompression(50),
    )
    with swarm(models, [codec] * 2, state_compression=codec, declare_state_period=1) as averagers:
        average(averagers)
        _, (weights,) = averagers[1].load_state_from_peers(timeout=30)
    assert error(weights, models[0][0]) < 1e-6


def test_a_peer_without_shoestring_refuses_a_packet():
    tensor = gaussian(50, 50)
    message = ours.BudgetedCompression(8).compress(tensor, CompressionInfo.from_tensor(tensor))
    with pytest.raises(ValueError, match="no name defined"):
        theirs.deserialize_torch_tensor(message)


def test_bad_input_is_refused():
    for ratio in (0, 2.5, 5000, "8"):
        with pytest.raises(shoestring.Error, match="whole number from 1 to 1023"):
            ours.BudgetedCompression(ratio)
    tensor = gaussian(50, 50)
    for codec in (ours.BudgetedCompression(8), ours.Uniform8BitQuantization()):
        message = codec.compress(tensor, CompressionInfo.from_tensor(tensor))
        message.size[0] += 1
        with pytest.raises(shoestring.CorruptPacket):
            codec.extract(message)


def test_the_example_learns():
    example = Path(__file__).parents[2] / "examples" / "hivemind_peers.py"
    output = subprocess.check_output([sys.executable, example, "3"], text=True, timeout=200)
    assert min(map(float, re.search(r"Accuracy (\S+)% and (\S+)%", output).groups())) > 55
