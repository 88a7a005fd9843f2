"""Shampoo in one process, and the faults of the original that it must not have."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import shoestring
from shoestring.torch import Shampoo

METHODS = ["shampoo", "soap_eigh", "soap_qr"]
CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)


def make_model():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(32, 20), nn.Linear(20, 20)
    return nn.Sequential(*layers)


def train(model, optimizer, steps):
    for step in steps:
        inputs = torch.randn(32, 3, 4, 4, generator=torch.Generator().manual_seed(step))
        inputs = inputs.to(model[0].weight)
        optimizer.zero_grad()
        loss = (model(inputs) - inputs.flatten(1)[:, :20]).square().mean()
        loss.backward()
        optimizer.step()
    return float(loss.detach())


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_it_learns_and_a_resumed_run_equals_an_unbroken_one(method, dtype, device):
    def start():
        model = make_model().to(device, dtype)
        settings = {"method": method, "frequency": 3, "block_limit": 16, "ratio": 8}
        return model, Shampoo(model.parameters(), 0.02, **settings)

    (model, optimizer), (resumed, fresh) = start(), start()
    first = train(model, optimizer, range(4))
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    for part, state in zip((resumed, fresh), torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    twin = copy.deepcopy((model, optimizer))
    losses = {train(*run, range(4, 60)) for run in [(model, optimizer), (resumed, fresh), twin]}
    assert max(losses) < 0.5 * first
    assert device == "cuda" or len(losses) == 1


def test_a_pickled_optimizer_still_saves_its_steps():
    model = make_model()
    optimizer = Shampoo(model.parameters(), block_limit=16)
    train(model, optimizer, range(2))
    twin_model, twin = pickle.loads(pickle.dumps((model, optimizer)))
    train(model, optimizer, range(2, 4))
    train(twin_model, twin, range(2, 4))
    assert_same(twin.state_dict()["state"], optimizer.state_dict()["state"])


def roll_back(optimizer, saved):
    optimizer.state.clear()
    optimizer.load_state_dict(saved)


def offload(optimizer, _saved):
    for blocks in optimizer.state.values():
        for block in blocks.values():
            block.update({name: tensor.clone() for name, tensor in block.items()})


def rebind(optimizer, saved):
    """Only the tensors that are put in place hold the state."""
    for index, parameter in enumerate(optimizer.param_groups[0]["params"]):
        for key, block in optimizer.state[parameter].items():
            for name, tensor in block.items():
                tensor.zero_().data = saved["state"][index][key][name]


@pytest.mark.parametrize("touch", [roll_back, offload, rebind])
@pytest.mark.parametrize("then", [range(4, 4), range(4, 7)], ids=["saving", "stepping"])
def test_state_that_is_replaced_is_what_steps_and_what_is_saved(touch, then):
    def saved_after(touch):
        model = make_model()
        optimizer = Shampoo(model.parameters(), frequency=3, block_limit=16)
        train(model, optimizer, range(4))
        touch(optimizer, copy.deepcopy(optimizer.state_dict()))
        for step in then:
            train(model, optimizer, [step])
        return model.state_dict(), optimizer.state_dict()["state"]

    assert_same(saved_after(touch), saved_after(lambda *_: None))


def test_state_that_is_removed_stops_steps_and_saving():
    model = make_model()
    optimizer = Shampoo(model.parameters())
    del optimizer.state[model[3].bias]
    for call in (lambda: train(model, optimizer, [0]), optimizer.state_dict):
        with pytest.raises(shoestring.Error, match="removed from the optimizer's `state`"):
            call()
    assert_same(model.state_dict(), make_model().state_dict())


def test_channels_last_weights_take_the_same_steps():
    plain, strided = make_model(), make_model().to(memory_format=torch.channels_last)
    optimizers = [Shampoo(model.parameters(), frequency=1) for model in (plain, strided)]
    for _ in range(3):
        for own, other in zip(plain.parameters(), strided.parameters(), strict=True):
            own.grad = torch.randn_like(own)
            other.grad = torch.empty_like(other).copy_(own.grad)
        for optimizer in optimizers:
            optimizer.step()
    assert not strided[0].weight.is_contiguous()
    assert_same(strided.state_dict(), plain.state_dict())


def steps_of(gradients, weight=None, **settings):
    weight = nn.Parameter(torch.zeros_like(gradients[0]) if weight is None else weight)
    optimizer, weights = Shampoo([weight], **settings), []
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()
        assert torch.equal(weight.grad, gradient)
        weights.append(weight.detach().clone())
    return torch.stack(weights)


def test_the_mean_is_not_scaled_by_the_rate():
    found = steps_of([torch.ones(())] * 2, lr=0.5, grafting="sgd", bias_correction=False)
    assert found.tolist() == pytest.approx([-0.05, -0.145])


@pytest.mark.parametrize("settings", [{"decay": "l2"}, {"grafting": "sgd", "betas": (0, 1)}])
def test_gradients_are_not_written_to(settings):
    assert (steps_of([torch.ones(3)] * 2, torch.ones(3), weight_decay=0.1, **settings) < 1).all()


@pytest.mark.parametrize("method", METHODS)
def test_a_stale_root_of_a_deficient_factor_does_not_blow_up(method):
    gradients = list(torch.randn(8, 50, generator=torch.Generator().manual_seed(0)))
    assert steps_of(gradients, lr=0.01, frequency=2, method=method).abs().max() < 0.3


def test_the_relative_floor_bounds_the_gain_without_grafting():
    gradients = list(torch.eye(3, dtype=torch.float64))
    settings = {"lr": 1, "frequency": 2, "grafting": None, "betas": (0, 1), "all_sides": True}
    assert steps_of(gradients, relative_eps=0, **settings).min() < -1e5
    assert steps_of(gradients, relative_eps=1e-2, **settings).min() == pytest.approx(-10)


def test_float64_weights_get_float64_scalars():
    found = steps_of([torch.ones((), dtype=torch.float64)], lr=0.1, grafting="sgd")
    assert found.item() == pytest.approx(-0.1, rel=1e-15)


def test_a_block_with_no_gradient_is_left_alone_even_within_a_batch():
    weights = [nn.Parameter(torch.ones(4, 4)) for _ in range(2)] + [nn.Parameter(torch.ones(0, 3))]
    optimizer = Shampoo(weights, 0.1, frequency=1, weight_decay=0.1)
    gradients = list(torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0)))
    for weights[1].grad in gradients:
        optimizer.step()
    assert torch.equal(weights[0], torch.ones(4, 4))
    assert not any(state["mean"].any() for state in optimizer.state[weights[0]].values())
    alone = steps_of(gradients, torch.ones(4, 4), lr=0.1, frequency=1, weight_decay=0.1)
    assert_same(weights[1].detach(), alone[-1])


def test_groups_and_schedulers_set_the_rate():
    slow, fast, late = (nn.Parameter(torch.zeros(1)) for _ in range(3))
    optimizer = Shampoo([{"params": [slow]}, {"params": [fast], "lr": 1.0}], 0.1, grafting="sgd")
    optimizer.add_param_group({"params": [late], "lr": 10.0, "method": "soap_qr"})
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(2):
        optimizer.zero_grad()
        optimizer.step(lambda: (slow + fast + late).backward())
        schedule.step()
    assert [weight.item() for weight in (slow, fast, late)] == pytest.approx([-0.15, -1.5, -15])


@pytest.mark.parametrize("fails_in", [(torch.float32,), (torch.float32, torch.float64)])
def test_a_failed_eigensolve_is_tried_in_float64_and_else_skipped(fails_in, monkeypatch, recwarn):
    gradients, eigh = list(torch.randn(4, 3, 3)), torch.linalg.eigh
    wanted = steps_of(gradients, frequency=2)

    def failing(matrices):
        if matrices.dtype in fails_in:
            raise torch.linalg.LinAlgError
        return eigh(matrices)

    monkeypatch.setattr(torch.linalg, "eigh", failing)
    found = steps_of(gradients, frequency=2)
    assert found.isfinite().all()
    assert torch.allclose(found, wanted, atol=1e-5) == (len(fails_in) == 1)
    assert any("keeps its preconditioner" in str(w.message) for w in recwarn) == (
        len(fails_in) == 2
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"graft_beta2": 1}, r"graft_beta2 must be in \[0, 1\)"),
        ({"lr": -1}, "lr must be"),
        ({"betas": 0.9}, "pair"),
        ({"eps": 0}, "eps must be"),
        ({"frequency": 0}, "frequency"),
        ({"start": 3}, "at least the frequency"),
        ({"method": "muon"}, "unknown method"),
        ({"block_limit": 0}, "limit"),
        ({"ratio": 0}, "ratio"),
        ({"budget": "1kB"}, "the least that works"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises(shoestring.Error, match=cause):
        Shampoo(make_model().parameters(), **settings)


@pytest.mark.parametrize("name", ["block_limit", "budget", "ratio"])
def test_a_group_cannot_have_a_setting_of_the_whole_optimizer(name):
    with pytest.raises(shoestring.Error, match=f"{name} is for the whole optimizer"):
        Shampoo([{"params": make_model().parameters(), name: 16}])


def test_a_state_of_other_blocks_is_refused_and_changes_nothing():
    model = make_model()
    optimizer, other = (Shampoo(model.parameters(), block_limit=n) for n in (1024, 24))
    train(model, optimizer, range(2))
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(shoestring.Error, match="block_limit=24"):
        optimizer.load_state_dict(other.state_dict())
    with pytest.raises(shoestring.Error, match="keeps 'momentum'"):
        optimizer.load_state_dict(Shampoo(model.parameters(), momentum=0.5).state_dict())
    with pytest.raises(shoestring.Error, match="not the state dict"):
        optimizer.load_state_dict(torch.optim.Adam(model.parameters()).state_dict())
    assert_same(optimizer.state_dict()["state"], before["state"])
    with pytest.raises(shoestring.Error, match="not the state dict"):
        optimizer.load_state_dict([])


def test_frozen_parameters_hold_no_state_until_they_thaw():
    model = make_model()
    model[4].requires_grad_(False)
    codes = nn.Parameter(torch.ones(999, 999, dtype=torch.int8), requires_grad=False)
    optimizer = Shampoo([*model.parameters(), codes], budget="100kB")
    train(model, optimizer, range(2))
    assert len(optimizer.state) == 4
    saved, before = optimizer.state_dict(), model[4].requires_grad_().weight.clone()
    train(model, optimizer, range(2))
    assert len(optimizer.state) == 6
    assert not torch.equal(model[4].weight, before)
    with pytest.raises(shoestring.Error, match="parameter 4 is frozen"):
        optimizer.load_state_dict(saved)
    Shampoo([*model.parameters(), codes]).load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_late_parameter_steps_as_a_new_one_would_even_after_a_resume(method, is_frozen):
    def start(*weights):
        return Shampoo(weights, 0.1, method=method, frequency=4, weight_decay=0.1)

    def take(optimizer, weights, steps):
        for step in steps:
            for weight in weights:
                weight.grad = torch.randn(6, 6, generator=torch.Generator().manual_seed(step))
            optimizer.step()

    early, late, new, alone = (nn.Parameter(torch.ones(6, 6)) for _ in range(4))
    optimizer = start(early, late.requires_grad_(not is_frozen))
    take(optimizer, [early], range(7))
    take(optimizer, [early, late.requires_grad_()], range(7, 10))
    resumed = start(early, late)
    resumed.load_state_dict(optimizer.state_dict())
    take(resumed, [early, late], range(10, 17))

    take(start(new), [new], range(7, 17))
    take(start(alone), [alone], range(17))
    assert_same([early, late], [alone, new])


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_given_twice_takes_one_step():
    weight = nn.Parameter(torch.zeros(1))
    Shampoo([weight, weight], 1).step(weight.backward)
    assert weight.item() == pytest.approx(-1)


def test_a_scheduler_cannot_outgrow_the_budget():
    model = make_model()
    free, bound = (Shampoo(model.parameters(), budget=budget) for budget in (None, "1MB"))
    free.param_groups[0]["momentum"] = bound.param_groups[0]["momentum"] = 0.9
    train(model, free, range(1))
    with pytest.raises(shoestring.Error, match="'momentum', which the budget"):
        bound.step()


def test_a_group_that_runs_out_of_memory_or_budget_is_not_added(monkeypatch):
    def failing(*_, **__):
        raise torch.OutOfMemoryError

    optimizer = Shampoo((model := make_model()).parameters(), budget="70kB", all_sides=True)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "zeros_like", failing)
        with pytest.raises(torch.OutOfMemoryError):
            optimizer.add_param_group({"params": nn.Parameter(torch.ones(30, 30))})
    optimizer.add_param_group({"params": nn.Parameter(torch.ones(30, 30))})
    with pytest.raises(shoestring.BudgetTooSmall) as refusal:
        optimizer.add_param_group({"params": nn.Parameter(torch.ones(30))})
    assert refusal.value.minimum == optimizer.placement.largest.state + 21_600 + 7_440
    train(model, optimizer, range(1))
    assert len(optimizer.param_groups) == 2


def state_bytes(optimizer):
    blocks = [block for own in optimizer.state.values() for block in own.values()]
    return sum(tensor.nbytes for block in blocks for tensor in block.values())


def test_an_adapters_state_is_about_adamws():
    adapter = [nn.Parameter(torch.ones(shape)) for shape in [(8, 768), (3072, 8), (768,)]]
    assert state_bytes(Shampoo(adapter)) < 1.02 * 2 * sum(p.nbytes for p in adapter)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("share", [1.6, 1.0, 0.9])
def test_a_budget_near_adamws_state_still_learns_and_resumes(method, share):
    def start(budget):
        torch.manual_seed(0)
        model = nn.Sequential(*make_model()[:3], nn.Linear(32, 320), nn.Tanh(), nn.Linear(320, 20))
        adamw = 2 * sum(p.nbytes for p in model.parameters())
        return model, Shampoo(model.parameters(), 0.01, method=method, budget=budget * adamw), adamw

    model, optimizer, adamw = start(share)
    assert state_bytes(optimizer) == optimizer.placement.largest.state <= share * adamw
    assert train(model, optimizer, range(1)) > 0.9
    assert train(model, optimizer, range(1, 40)) < 0.6
    resumed, roomy, _ = start(100)
    resumed.load_state_dict(model.state_dict())
    roomy.load_state_dict(optimizer.state_dict())
    assert train(resumed, roomy, range(40, 44)) == train(model, optimizer, range(40, 44))


def test_a_saved_state_with_more_sides_than_the_budget_holds_is_refused():
    saved = Shampoo(make_model().parameters(), all_sides=True).state_dict()
    optimizer = Shampoo((model := make_model()).parameters(), budget=12_000)
    with pytest.raises(shoestring.BudgetTooSmall, match="the saved run's blocks"):
        optimizer.load_state_dict(saved)
    train(model, optimizer, range(1))
    assert state_bytes(optimizer) <= 12_000


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("settings", [{}, {"ratio": 4}, {"budget": 17_000}])
def test_steps_too_small_for_a_16_bit_weight_add_up(dtype, settings):
    weight = nn.Parameter(torch.ones(32, 64, dtype=dtype))
    optimizer = Shampoo([weight], 1e-4, start=1000, **settings)
    for _ in range(200):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert weight.float().mean().item() == pytest.approx(0.98, abs=0.002)


def test_a_compact_residual_grows_by_steps_that_are_below_its_own_precision():
    weight = nn.Parameter(torch.ones(32, 64, dtype=torch.bfloat16))
    optimizer = Shampoo([weight], 2e-6, start=10_000, budget=17_000)
    for _ in range(1500):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert weight.float().mean().item() == pytest.approx(1 - 1 / 256, abs=5e-4)


def test_loading_runs_its_hooks():
    optimizer, seen = Shampoo(make_model().parameters()), []
    groups = [{**optimizer.state_dict()["param_groups"][0], "lr": 5}]
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state | {"param_groups": groups})
    optimizer.register_load_state_dict_post_hook(lambda own: seen.append(own.param_groups[0]["lr"]))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [5]


def test_a_step_with_no_gradients_sends_nothing():
    optimizer = Shampoo((model := make_model()).parameters(), ratio=4)
    train(model, optimizer, range(1))
    optimizer.zero_grad()
    optimizer.step()
    assert optimizer.bytes_sent == 0


def test_groups_with_no_parameters_are_refused():
    with pytest.raises(shoestring.Error, match="all empty"):
        Shampoo([{"params": []}])
