"""Training with torch on a byte budget: a hook for DDP, DiLoCo, recomputation and Shampoo."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError("shoestring.torch needs torch: pip install torch", name="torch")

from shoestring.torch._memory.fit import fit_memory
from shoestring.torch._shampoo.optimizer import Shampoo
from shoestring.torch._sync.ddp.hook import GradientCompression, compress_gradients
from shoestring.torch._sync.diloco import DiLoCo

__all__ = ["DiLoCo", "GradientCompression", "Shampoo", "compress_gradients", "fit_memory"]
