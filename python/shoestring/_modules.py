"""A torch module, where a state dict would do."""

import copy
import re
import sys
from collections.abc import MutableMapping
from typing import Any

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def is_module(model: Any) -> bool:
    """Says so without importing torch."""
    return hasattr(model, "set_extra_state")


def state_of(model: Any) -> Any:
    """Gives a module's state dict, as it would be without DDP and torch.compile. Others pass."""
    if not is_module(model):
        return model
    return {_WRAPPERS.sub("", name): x for name, x in _unwrapped(model).state_dict().items()}


def set_extra_state(model: Any, name: str, value: Any) -> None:
    """Takes a name from `state_of`."""
    if is_module(model):
        _unwrapped(model).get_submodule(name.rpartition(".")[0]).set_extra_state(value)
    elif isinstance(model, MutableMapping):
        model[name] = value


def config_of(model: Any, dtype: str | None) -> str | None:
    """Gives the config.json that `save_pretrained` would write, for a Hugging Face model."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if not is_module(model) or not isinstance(model := _unwrapped(model), base):
        return None
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = dtype or str(model.dtype).removeprefix("torch.")
    return str(config.to_json_string())


def _unwrapped(model: Any) -> Any:
    nn = sys.modules["torch"].nn
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif hasattr(model, "_orig_mod"):
            model = model._orig_mod
        else:
            return model
