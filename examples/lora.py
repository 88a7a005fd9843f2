"""Fine-tunes distilgpt2 with LoRA under Hugging Face's Trainer, on Python's language reference.

torchrun --nproc-per-node 2 examples/lora.py [--plain]

`make example-lora` runs it over a link of 10 Mbit/s.
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import peft
import torch
import transformers

import shoestring.transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="on the hub, or a folder")
parser.add_argument("--steps", type=int, default=40, help="0 only fetches the model")
parser.add_argument("--plain", action="store_true", help="leave shoestring out")
flags = parser.parse_args()

transformers.set_seed(0)  # so that the ranks' adapters start out alike
tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
model = transformers.AutoModelForCausalLM.from_pretrained(flags.model)
if flags.steps == 0:
    raise SystemExit
model = peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", target_modules="all-linear"))

tokens = torch.tensor(tokenizer.encode("\n".join(topics.values()), verbose=False))
examples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 64, 64)]

with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=flags.steps,
        learning_rate=1e-3,
        per_device_train_batch_size=2,
        logging_steps=10,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
        report_to=[],
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=examples[:-32], eval_dataset=examples[-32:]
    )
    if not flags.plain:
        shoestring.transformers.attach(trainer, ratio=300)
    before = trainer.evaluate()["eval_loss"]
    seconds = trainer.train().metrics["train_runtime"]
    after = trainer.evaluate()["eval_loss"]

if trainer.is_world_process_zero():
    print(f"The held-out loss went from {before:.3f} to {after:.3f}, in {seconds:.0f} seconds.")
trainer.accelerator.end_training()
