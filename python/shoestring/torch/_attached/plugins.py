"""What Accelerate may have been set up with, under Trainer too."""

from typing import Any

from shoestring import Unsupported

_OWN_EXCHANGES = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


def check_plugins(accelerator: Any) -> None:
    """Raises for an engine whose all-reduce cannot be replaced."""
    kind = accelerator.distributed_type.name
    if kind in _OWN_EXCHANGES:
        raise Unsupported(
            f"{_OWN_EXCHANGES[kind]} exchanges gradients by itself, and has no hook for packets; "
            "use DDP, or FSDP2 with replicas"
        )
    if kind == "FSDP" and not getattr(accelerator, "is_fsdp2", False):
        raise Unsupported("the first FSDP is not supported; set fsdp_version to 2")
