"""The real Lightning, on real gloo ranks."""

import csv
import logging
import warnings

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.utils.data import DataLoader

import shoestring
import shoestring.torch
from language import bytes_written, fingerprint_of, join_as_launched, language_model, texts
from ranks import run
from shoestring.lightning import attach


class Module(lightning.LightningModule):
    """An epoch has ten batches. Lightning saves no random state, so there is no dropout."""

    def __init__(self, optimizer=torch.optim.AdamW):
        super().__init__()
        self.network, self.kind, self.validated = language_model(dropout=0), optimizer, []

    def configure_optimizers(self):
        return self.kind(self.parameters(), 1e-3)

    def train_dataloader(self):
        return DataLoader(texts(40 * self.trainer.world_size), 4)

    def val_dataloader(self):
        return DataLoader(texts(24, 1), 4)

    def training_step(self, batch):
        return self.network(**batch).loss

    def validation_step(self, batch):
        self.log("loss", self.network(**batch).loss, sync_dist=True, batch_size=4)

    def on_validation_end(self):
        self.validated.append(fingerprint_of(self.network))


def trainer_for(folder, **options):
    join_as_launched()
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    usual = {
        "accelerator": "cpu",
        "devices": dist.get_world_size(),
        "strategy": "ddp",
        "plugins": [TorchElasticEnvironment()],
        "max_epochs": 3,
        "gradient_clip_val": 1.0,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "callbacks": [ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
    }
    return lightning.Trainer(default_root_dir=folder, **usual | options)


def fit(_rank, folder, settings, optimizer, options, resume=None):
    trainer, module = trainer_for(folder, **options), Module(optimizer)
    attach(trainer, **settings)
    trainer.fit(module, ckpt_path=resume)
    return fingerprint_of(module.network), float(trainer.callback_metrics["loss"])


@pytest.mark.parametrize(
    ("settings", "optimizer", "options"),
    [
        ({"ratio": 300}, torch.optim.AdamW, {}),
        (
            {"ratio": 300},
            torch.optim.AdamW,
            {"accumulate_grad_batches": 2, "precision": "bf16-mixed"},
        ),
        ({"ratio": 50}, torch.optim.AdamW, {"accumulate_grad_batches": 2}),
        ({"ratio": 50}, shoestring.torch.Shampoo, {}),
    ],
)
def test_ranks_learn_one_model_and_resume_to_the_same_bits(settings, optimizer, options, tmp_path):
    whole = run(2, fit, tmp_path / "whole", settings, optimizer, options)
    ((_, loss),) = set(whole)
    assert loss < 4.2  # It starts at 5.3.
    start = tmp_path / "whole" / "epoch=0.ckpt"
    assert run(2, fit, tmp_path / "resumed", settings, optimizer, options, start) == whole


def test_a_run_resumes_on_other_numbers_of_ranks(tmp_path):
    arguments = {"ratio": 300}, torch.optim.AdamW, {}
    (_, wanted), _ = run(2, fit, tmp_path, *arguments)
    for count in (1, 3):
        results = run(count, fit, tmp_path / "other", *arguments, tmp_path / "epoch=1.ckpt")
        ((_, loss),) = set(results)
        assert loss == pytest.approx(wanted, rel=0.15)


def overflow(rank, folder):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** (10 if rank else 24))
    plugins = [TorchElasticEnvironment(), MixedPrecision("16-mixed", "cpu", scaler)]
    trainer, module = trainer_for(folder, plugins=plugins), Module()
    attach(trainer, ratio=300)
    trainer.fit(module)
    assert scaler.get_scale() < 2**24
    return fingerprint_of(module.network), float(trainer.callback_metrics["loss"])


def test_one_rank_may_skip_steps_under_float16(tmp_path):
    ((_, loss),) = set(run(2, overflow, tmp_path))
    assert loss < 4.4


def keep_the_best(_rank, folder):
    best = ModelCheckpoint(folder / "best", "{epoch}", monitor="loss", save_last="link")
    midway = ModelCheckpoint(folder / "midway", "{step}", every_n_train_steps=27)
    logger = CSVLogger(folder, "logs", "")
    trainer = trainer_for(folder, callbacks=[best, midway], logger=logger, log_every_n_steps=10)
    attachment, module = attach(trainer, link="100kbit"), Module()
    trainer.fit(module)
    assert type(trainer) is lightning.Trainer
    saved = Module.load_from_checkpoint(best.best_model_path)
    assert fingerprint_of(saved.network) == module.validated[-1]
    assert attachment.stats().bytes_sent > 0
    trainer.validate(module, ckpt_path=midway.best_model_path, verbose=False)
    return module.validated


def test_what_is_validated_and_saved_is_the_common_model(tmp_path):
    first, second = run(2, keep_the_best, tmp_path)
    assert first == second
    assert len(set(first)) == 5
    kept = {path.name for path in (tmp_path / "best").iterdir()}
    assert kept == {"epoch=2.ckpt", "epoch=2.ckpt.shoestring", "last.ckpt"}
    rows = csv.DictReader((tmp_path / "logs" / "metrics.csv").read_text().splitlines())
    sent = [float(cell) for row in rows if (cell := row["shoestring/bytes_sent"])]
    assert len(sent) == 3
    assert sent[0] < sent[1] < sent[2]


def count_bytes(_rank, folder, ratio):
    quiet = {"callbacks": [], "enable_checkpointing": False, "limit_val_batches": 0}
    trainer, module = trainer_for(folder, max_epochs=5, **quiet), Module()
    attach(trainer, ratio=ratio)
    before = bytes_written()
    trainer.fit(module)
    return (bytes_written() - before) / sum(p.nbytes for p in module.parameters())


@pytest.mark.parametrize("ratio", [100, 300])
def test_nothing_but_packets_crosses_the_link(ratio, tmp_path):
    for copies in run(2, count_bytes, tmp_path, ratio):
        assert 50 / 600 < copies < 1.3 * 50 / ratio


def fit_alone(_rank, folder, settings):
    trainer = trainer_for(folder, strategy="auto", callbacks=[ModelCheckpoint("memory://one")])
    if settings:
        attach(trainer, **settings)
    trainer.fit(module := Module())
    return fingerprint_of(module.network)


def test_one_device_trains_as_it_would(tmp_path):
    assert run(1, fit_alone, tmp_path, {"ratio": 300}) == run(1, fit_alone, tmp_path, {})


def misuse(_rank, folder):
    trainer, module = trainer_for(folder, gradient_clip_val=None), Module()
    with pytest.raises(shoestring.Error, match=r"expected a lightning\.Trainer"):
        attach(module, ratio=300)
    with pytest.raises(shoestring.Error, match="either a ratio"):
        attach(trainer)
    attach(trainer, ratio=300)
    with pytest.raises(shoestring.Error, match="already"):
        attach(trainer, ratio=300)
    module.automatic_optimization = False
    with pytest.raises(shoestring.Unsupported, match="manual optimization"):
        trainer.fit(module)
    averaging = trainer_for(folder, callbacks=[lightning.pytorch.callbacks.WeightAveraging()])
    attach(averaging, ratio=300)
    with pytest.raises(shoestring.Unsupported, match="a ratio of up to 100"):
        averaging.fit(Module())
    remote = trainer_for(folder, callbacks=[ModelCheckpoint("memory://checkpoints")])
    attach(remote, ratio=300)
    with pytest.raises(shoestring.Unsupported, match="local path"):
        remote.fit(Module())
    return remote.global_step


def test_bad_input_is_refused_before_the_first_step(tmp_path):
    assert run(2, misuse, tmp_path) == [0, 0]
