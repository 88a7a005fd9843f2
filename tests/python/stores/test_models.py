"""torch's modules, casts, quantized weights, and Hugging Face's folders."""

import copy
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import shoestring
from shoestring import Error, Publisher, Subscriber, fingerprint
from training import files_in, start, train, weights

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 200}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, **layers, tie_word_embeddings=True)
    )


def descend(model):
    tokens = torch.randint(200, (2, 8))
    model(tokens, labels=tokens).loss.backward()
    torch.optim.AdamW(model.parameters(), 1e-5).step()


def in_bfloat16(model):
    return copy.deepcopy(model).bfloat16().state_dict()


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("target", FLOATS[1:])
def test_a_cast_has_the_bits_of_torchs(source, target):
    torch.manual_seed(0)
    codes = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    halves = codes.short().view(torch.float16).float()
    bits = torch.cat([(codes << 16) + low for low in (0, 0x7FFF, 0x8000, 0x8001)])
    values = torch.cat([bits.view(torch.float32), halves, (halves[1:] + halves[:-1]) / 2])
    values = values.to(source)[:-1].view(-1, 2).T
    publisher = Publisher({"w": torch.zeros_like(values)}, dtype=target)
    publisher.publish({"w": values})
    expected = values.to(target)
    for found in (publisher.replica["w"], Publisher({"w": values}, dtype=target).replica["w"]):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(*(x.nan_to_num().signbit() for x in (found, expected)))


def test_a_cast_keeps_ties_and_counts_the_published_bytes():
    model = llama()
    publisher = Publisher(model, dtype=torch.bfloat16, ratio=10)
    replica = publisher.replica
    assert replica["lm_head.weight"].data_ptr() == replica["model.embed_tokens.weight"].data_ptr()
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    loaded = Publisher.load(publisher.save())
    patch = publisher.publish(model)
    assert 0.95 <= len(patch) / (2 * model.num_parameters() / 10) <= 1
    assert loaded.publish(model) == patch


def test_quantized_weights_and_their_scales_are_not_cast(folder):
    def quantized(weight):
        blocks = weight.view(2, 128, 3, 128)
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes = (blocks / scales).view(256, 384).to(torch.float8_e4m3fn)
        return {"mlp.weight": codes, "mlp.weight_scale_inv": scales.squeeze()}

    torch.manual_seed(0)
    weight = torch.randn(256, 384)
    others = {name: torch.randn(256) for name in ("mlp.bias", "norm.scale", "router.bias")}
    publisher = Publisher(
        quantized(weight) | others, store=folder, dtype=torch.bfloat16, uncast="router.*"
    )
    subscriber = Subscriber(folder, framework="torch")
    held = dict(subscriber.fetch().tensors())
    new = quantized(weight + 1e-4 * torch.randn_like(weight)) | others
    assert len(publisher.publish(new)) < weight.numel() / 50
    for name, indices, values, _ in subscriber.fetch().changes():
        held[name].view(-1)[indices] = values
    cast = {name: others[name].bfloat16() for name in ("mlp.bias", "norm.scale")}
    assert fingerprint(held) == fingerprint(new | cast)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, "float64", "half a byte"])
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(Error, match="dtype must be bfloat16, float16 or float32"):
        Publisher({"w": torch.ones(3)}, dtype=dtype)


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
        ),
    ],
)
def test_a_module_is_patched_in_place_whatever_wraps_the_trainers(store, device):
    model, worker = llama(), llama().to(device, torch.bfloat16)
    descend(model)
    publisher = Publisher(nn.DataParallel(model).cpu(), store=store, dtype=torch.bfloat16)
    subscriber, weight = Subscriber(store, model=worker), worker.lm_head.weight
    address = weight.data_ptr()
    for step in range(3):
        version = weight._version
        assert "lm_head.weight" in subscriber.wait(step).apply()
        assert fingerprint(worker.state_dict()) == fingerprint(in_bfloat16(model))
        assert weight.data_ptr() == address
        assert weight._version > version
        descend(model)
        publisher.publish(model)


def test_an_engine_with_fused_weights_loads_what_has_changed(folder):
    model = llama()
    publisher = Publisher(model, store=folder, dtype=torch.bfloat16)
    subscriber = Subscriber(folder, framework="torch", only="*.0.self_attn.[qkv]_proj.weight")
    fused = torch.zeros(3, 32, 32, dtype=torch.bfloat16)
    for _ in range(2):
        descend(model)
        publisher.publish(model)
        for name, tensor in subscriber.fetch().tensors():
            fused["qkv".index(name.split(".")[-2][0])] = tensor
        parts = [in_bfloat16(model)[f"model.layers.0.self_attn.{x}_proj.weight"] for x in "qkv"]
        assert torch.equal(fused, torch.stack(parts))


class Counting(nn.Linear):
    calls = ()

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_extra_state_arrives_even_if_no_weight_has_changed(folder):
    model, worker = (nn.Sequential(Counting(3, 3)) for _ in range(2))
    publisher = Publisher(model, store=folder)
    in_place, copying = Subscriber(folder, model=worker), Subscriber(folder, framework="torch")
    for calls in ((1,), (1, 2)):
        model[0].calls = calls
        publisher.publish(model)
        in_place.fetch().apply()
        assert worker[0].calls == calls
        assert dict(copying.fetch().tensors())["0._extra_state"] == {"calls": calls}


def test_apply_names_what_it_has_changed_and_inspect_what_that_leads_to():
    publisher = Publisher(weights(0))
    (full_copy,), live = publisher.catch_up(None), weights(0)
    assert shoestring.inspect(full_copy).result_fingerprint == fingerprint(live)
    assert shoestring.apply(full_copy, live) == []
    patch = publisher.publish(weights(9))
    changed = [name for name in live if name != "frozen"]
    assert shoestring.apply(patch, live) == changed
    assert shoestring.inspect(patch).result_fingerprint == fingerprint(live)
    assert publisher.catch_up(fingerprint(weights(0))) == [patch]
    assert shoestring.apply(full_copy, live) == changed


def test_follow_keeps_a_folder_for_from_pretrained(store, run, tmp_path):
    model = llama()
    publisher = Publisher(model, store=store, dtype=torch.bfloat16)
    for step in (1, 2):
        descend(model)
        patch = publisher.publish(model, step=step)
        printed = run(f"follow {store} -o served --until {step}")
        loaded = transformers.AutoModelForCausalLM.from_pretrained("served", dtype="auto")
        assert fingerprint(loaded.state_dict()) == fingerprint(in_bfloat16(model))
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert printed == f"step 2: fetched {len(patch) / 1000:.3g} kB\n"
    assert {path.name for path in (tmp_path / "served").iterdir()} == {
        "config.json",
        "model.safetensors",
    }


def test_follow_replaces_only_what_it_has_written(folder, run, tmp_path):
    assert "holds no version" in run(f"follow {folder} -o served --once", fails=True)
    start(folder, 1)
    assert "did not write" in run(f"follow {folder} -o . --once", fails=True)
    run(f"follow {folder} -o served --once")
    assert "has no config.json" in run.notes
    Publisher({"w": torch.ones(3)}, store=f"{folder}2")
    run(f"follow {folder}2 -o served --once")
    assert [*safetensors.torch.load_file(tmp_path / "served/model.safetensors")] == ["w"]


def test_inspect_shows_a_stores_versions_and_bytes(store, run):
    assert "neither a packet nor a store" in run("inspect .", fails=True)
    publisher = start(store)
    patches = train(publisher, 1, 4)
    shown = json.loads(run(f"inspect {store} --json"))
    assert (shown["step"], shown["fingerprint"]) == (4, publisher.fingerprint)
    assert shown["nbytes"] == sum(files_in(store).values())
    assert [row["patches"][:1] for row in shown["versions"]] == [[], *([len(x)] for x in patches)]
    subscriber = Subscriber(store)
    subscriber.fetch()
    assert shown["bytes_to_join"] == subscriber.bytes_fetched
    assert f"{store}: step 4, as version 4" in run(f"inspect {store}")


def test_the_example_learns_through_both_of_its_workers():
    example = Path(__file__).parents[3] / "examples" / "weight_sync.py"
    printed = subprocess.check_output([sys.executable, example], text=True)
    first, *_, last = re.findall(r"rewards of ([\d.]+) and ([\d.]+)", printed)
    assert max(map(float, first)) < 0.2
    assert min(map(float, last)) > 0.9


def test_a_tensor_that_is_tied_to_an_uncast_one_is_not_cast():
    weight = torch.ones(3)
    publisher = Publisher({"embedding": weight, "head": weight}, dtype="bfloat16", uncast="head")
    publisher.publish({"embedding": 2 * weight})
    assert publisher.fingerprint == fingerprint({"embedding": 2 * weight, "head": 2 * weight})


def test_follow_replaces_its_own_config_and_keeps_the_users(folder, run, tmp_path):
    model, path = llama(), tmp_path / "served/config.json"
    for number, activation in enumerate(("silu", "relu")):
        model.config.hidden_act = activation
        Publisher(model, store=f"{folder}{number}")
        run(f"follow {folder}{number} -o served --once")
        assert json.loads(path.read_text())["hidden_act"] == activation
    path.write_text("{}")
    run(f"follow {folder}0 -o served --once")
    assert path.read_text() == "{}"
    assert "is not the store's" in run.notes
