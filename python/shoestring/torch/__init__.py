"""Training with torch on a byte budget: Sync, a hook for DDP, DiLoCo, recomputation and Shampoo."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError("shoestring.torch needs torch: pip install torch", name="torch")

from shoestring.torch._attached.attachment import Attachment
from shoestring.torch._memory.fit import fit_memory
from shoestring.torch._shampoo.optimizer import Shampoo
from shoestring.torch._sync.ddp.hook import GradientCompression, compress_gradients
from shoestring.torch._sync.diloco import DiLoCo
from shoestring.torch._sync.load_planner import load_planner
from shoestring.torch._sync.overlapped.sync import Sync
from shoestring.torch._sync.stats import Stats

__all__ = [
    "Attachment",
    "DiLoCo",
    "GradientCompression",
    "Shampoo",
    "Stats",
    "Sync",
    "compress_gradients",
    "fit_memory",
    "load_planner",
]
