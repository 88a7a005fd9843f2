"""Mistakes that would give a wrong model with no error, if they were not seen."""

import copy
import itertools
import mmap

import numpy as np
import pytest
import torch

import shoestring
from samples import normal
from shoestring import ByName, BySize


def steps(kind):
    steady, drift = normal(1, 150, 150), normal(2, 150, 3) @ normal(3, 3, 150) / 2
    running = steady
    for turn in range(10, 50):
        fresh = normal(turn, 150, 150)
        running = 0.9 * running + 0.44 * fresh
        kinds = {"noise": fresh, "steady": steady, "momentum": running, "drift": drift + fresh / 2}
        yield 0.01 * kinds[kind]


def publish_all(kind, *, follows, **options):
    model = normal(0, 150, 150)
    publisher = shoestring.Publisher([model], ratio=100, **options)
    for step in steps(kind):
        model = (publisher.replica[0] if follows else model) + step
        before = publisher.save()
        try:
            publisher.publish([model])
        except shoestring.Error as error:
            assert publisher.save() == before
            return str(error)
    return ""


@pytest.mark.parametrize("kind", ["noise", "steady", "momentum", "drift"])
def test_a_publisher_tells_which_feedback_its_models_need(kind):
    assert "error_feedback=True" in publish_all(kind, follows=True)
    assert "driving the receiver away" in publish_all(kind, follows=False, error_feedback=True)
    assert not publish_all(kind, follows=False)
    assert not publish_all(kind, follows=True, error_feedback=True)
    assert not publish_all(kind, follows=True, error_feedback=False)


@pytest.mark.parametrize("ratio", [30, 100, 300])
@pytest.mark.parametrize("jitter", [0.5, 2, 100])
def test_a_model_that_drifts_and_jitters_is_not_taken_to_follow(ratio, jitter):
    model, drift = normal(0, 150, 150), normal(1, 150, 3) @ normal(2, 3, 150) / 200
    publisher = shoestring.Publisher([model], ratio=ratio)
    for turn in range(3, 33):
        patch = publisher.publish(
            [model + turn * drift + normal(turn, 150, 150, scale=jitter / 100)]
        )
    assert len(patch) <= model.nbytes / ratio


def test_a_sender_of_an_exact_model_is_told_to_publish():
    model, sender = normal(0, 150, 150), shoestring.Sender(ratio=100)
    replica = [model.copy()]

    def send_all():
        for exact in itertools.accumulate(steps("noise"), initial=model):
            shoestring.apply(sender.pack([exact], replica), replica)

    with pytest.raises(shoestring.Error, match="use pack, or a Publisher"):
        send_all()


def test_a_lone_client_that_trains_from_the_base_is_left_alone():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(50, 100), torch.nn.Tanh(), torch.nn.Linear(100, 50))
    sgd, goal = torch.optim.SGD(net.parameters(), 0.5), torch.randn(50, 50) / 7
    sender, losses = shoestring.Sender(ratio=50), []
    for _ in range(60):
        base = copy.deepcopy(net.state_dict())
        for inputs in torch.randn(3, 32, 50):
            sgd.zero_grad()
            losses.append((net(inputs) - inputs @ goal).square().mean())
            losses[-1].backward()
            sgd.step()
        net.load_state_dict(shoestring.unpack(sender.pack(net.state_dict(), base), base))
    assert losses[-1] < losses[0] / 4


@pytest.mark.parametrize("pack", [shoestring.pack, shoestring.Sender(ratio=2).pack])
def test_a_base_that_was_never_copied_is_refused(pack):
    net, arrays = torch.nn.BatchNorm1d(300), {"w": normal(0, 300)}
    for tensors, base in [
        (net.state_dict(), net.state_dict()),
        ([p.detach().numpy() for p in net.parameters()], [p.data for p in net.parameters()]),
        (arrays | {"step": np.array(1)}, arrays | {"step": np.array(0)}),
        ({f"module.{name}": x for name, x in net.state_dict().items()}, net.state_dict()),
        (dict(net.named_parameters()), dict(list(net.state_dict().items())[:3])),
    ]:
        with pytest.raises(shoestring.WrongBase, match="its base's own memory"):
            pack(tensors, base)


def test_a_base_may_be_given_as_its_own_model_to_send_the_residual():
    base, sender = {"w": normal(0, 50, 50)}, shoestring.Sender(ratio=20)
    assert len(sender.pack(base, base)) < 40
    sender.pack({"w": normal(1, 50, 50)}, base)
    assert len(sender.pack(dict(base), base)) > 400


@pytest.mark.parametrize("order", [1, -1])
def test_with_no_base_every_sender_must_have_every_tensor(order):
    ones = np.ones(5, np.float32)
    first, second = [{"body": ones, "head": ones}, {"head": 3 * ones}][::order]
    total = shoestring.Aggregator()
    total.add(shoestring.pack(first))
    with pytest.raises(shoestring.Error, match=r"'body'.*the divisor \"tensor\""):
        total.add(shoestring.pack(second))
    assert shoestring.fingerprint(total.finish()) == shoestring.fingerprint(first)


@pytest.mark.parametrize("bad", [np.nan, -np.inf, [1.0, np.inf]])
def test_an_extra_that_is_not_finite_is_not_counted(bad):
    total = shoestring.Aggregator()
    total.add(shoestring.pack([np.ones(1)], extras={"bound": 1.0}))
    with pytest.raises(shoestring.NonFinite, match="extra 'bound'"):
        total.add(shoestring.pack([np.zeros(1)], extras={"bound": bad}))
    assert (total.extras, total.finish()[0][0]) == ({"bound": 1.0}, 1)


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        (ByName({"fc.bais": "raw"}, default="auto"), "'fc.bais', which matches no tensor"),
        (BySize(9, "raw", ByName({"*.bais": "raw"}, default="fp16")), r"'\*.bais'"),
        (ByName(["raw", "fp16", "raw"]), "list of 3, but there are only 2"),
    ],
)
def test_a_key_that_matches_no_tensor_is_refused(policy, cause, tmp_path):
    model = {"fc.weight": normal(0, 9, 9), "fc.bias": normal(1, 9)}
    np.savez(tmp_path / "model.npz", **model)
    for call in (
        lambda: shoestring.pack(model, policy=policy),
        lambda: shoestring.Sender(policy=policy).pack(model),
        lambda: shoestring.Publisher(model, policy=policy),
        lambda: policy.estimate(model),
        lambda: shoestring.pack_path(tmp_path / "model.npz", tmp_path / "p.shoe", policy=policy),
    ):
        with pytest.raises(shoestring.Error, match=cause):
            call()


def test_a_key_may_name_a_tensor_that_this_packet_leaves_out():
    model, policy = {"a": normal(0, 9), "b": normal(1, 9)}, ByName({"a": "raw"}, default="fp16")
    sender = shoestring.Sender(policy=policy)
    sender.pack(model)
    for data in (
        sender.pack({"b": model["b"]}),
        shoestring.pack({"b": -model["b"]}, model, policy=policy),
    ):
        assert shoestring.inspect(data).entries[0].codec == "fp16"


def test_a_role_reaches_its_tensor_through_a_wrapper():
    data = shoestring.pack({"module.c": normal(0, 9)}, {"c": normal(1, 9)}, roles={"c": "gradient"})
    assert shoestring.inspect(data).entries[0].role == "gradient"


def test_a_reader_with_a_base_counts_the_tensors_before_it_reads_them():
    many, base = [np.zeros((), np.float32)] * 5000, [np.zeros(4, np.float32)]
    alone, against = shoestring.pack(many), shoestring.pack([x + 1 for x in many], many)
    for call in (
        lambda: shoestring.Aggregator(base).add(alone),
        lambda: shoestring.apply(alone, base),
        lambda: shoestring.unpack(against, base),
    ):
        with pytest.raises(shoestring.WrongBase, match="5000 tensors or more, but the base has 1"):
            call()


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_a_tensor_in_read_only_memory_is_refused_before_any_is_written():
    memory = mmap.mmap(-1, 8192, prot=mmap.PROT_READ)
    tensors = [torch.zeros(3), torch.frombuffer(memory, dtype=torch.float32).view(32, 64).T]
    with pytest.raises(shoestring.Unsupported, match="'1' is in read-only memory"):
        shoestring.apply(shoestring.pack([tensor + 1 for tensor in tensors]), tensors)
    assert not tensors[0].any()


def test_empty_tensors_are_not_taken_for_a_live_base():
    assert shoestring.pack({"a": torch.zeros(0)}, {"a": torch.zeros(0)})
