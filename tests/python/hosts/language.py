"""A tiny GPT-2 and made-up text, for the hosts' tests. They need no hub."""

from pathlib import Path

import torch
import transformers

import shoestring
from processes import pass_as_launched
from sites import gathered


def join_as_launched():
    """Tells the hosts of the group that `ranks.run` has made."""
    pass_as_launched()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def language_model(seed=0, dropout=0.1):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 200, "n_positions": 16, "n_embd": 128, "n_layer": 2, "n_head": 2}
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = transformers.GPT2Config(**sizes, **drops, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def texts(count, seed=0):
    """Each counts upwards."""
    starts = torch.randint(30, (count, 1), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in starts + torch.arange(16)]


def trainer_for(folder, model=None, kind=transformers.Trainer, callbacks=(), **arguments):
    usual = {
        "max_steps": 24,
        "learning_rate": 1e-3,
        "per_device_train_batch_size": 4,
        "save_strategy": "no",
        "logging_steps": 8,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    }
    arguments = transformers.TrainingArguments(folder, **usual | arguments)
    model = language_model() if model is None else model
    data = {"train_dataset": texts(80), "eval_dataset": texts(16, 1)}
    return kind(model, arguments, callbacks=list(callbacks), **data)


def fingerprint_of(model):
    return shoestring.fingerprint(gathered(model.state_dict()))


def bytes_written():
    """By this process, to files and sockets. gloo writes with `writev`, which counts here."""
    return int(Path("/proc/self/io").read_text().split()[3])
