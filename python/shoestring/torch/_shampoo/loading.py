"""Loading this rank's blocks from the states that any number of ranks have saved."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shoestring import Error
from shoestring.torch._saved import check_tensors
from shoestring.torch._shampoo.direction import State
from shoestring.torch._shampoo.views import Views


def is_stripped(state: object) -> bool:
    """Says whether it is Shampoo's as torch's `get_state_dict` leaves it, with no label."""
    if not isinstance(state, Mapping) or state.keys() != {"state", "param_groups"}:
        return False
    return any("waited" in group for group in state["param_groups"])


def saved_cut(shard: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the run's arguments of `placement.place`. In version 1, every axis had a factor."""
    first = {"all_sides": True, "width": None, "is_compact": False}
    return {name: shard.get(name, value) for name, value in first.items()} | {
        "limit": shard["block_limit"]
    }


def load(
    shards: Sequence[Mapping[str, Any]],
    groups: Sequence[dict[str, Any]],
    frozen: Sequence[int],
    views: Views,
) -> None:
    """Writes to `groups` and through `views`. If it raises, nothing has changed."""
    saved_groups = shards[0]["param_groups"]
    if [len(g["params"]) for g in saved_groups] != [len(g["params"]) for g in groups]:
        raise Error("the saved parameter groups are of other sizes than this optimizer's")
    if any(shard["param_groups"] != saved_groups for shard in shards):
        raise Error("these states are not all from one step of one run")
    if odd := set(shards[0]["frozen"]) ^ set(frozen):
        raise Error(
            f"parameter {min(odd)} is frozen in only one of the saved run and this one; "
            "set requires_grad as it was saved before making the optimizer"
        )

    copies = []
    indices = [index for group in saved_groups for index in group["params"]]  # or names
    parameters = [parameter for group in groups for parameter in group["params"]]
    for index, parameter in zip(indices, parameters, strict=True):
        saved = {k: v for shard in shards for k, v in shard["state"].get(index, {}).items()}
        for key, own in views.get(parameter, {}).items():
            if key not in saved:
                raise Error(
                    f"the saved state lacks the block {key} in parameter {index}; if that has the "
                    "shape it had, give a list of every rank's state, `min_axes` and `even` as in "
                    f"that run, and block_limit={shards[0]['block_limit']}"
                )
            copies += _copies_for(key, own, saved[key])
    for view, tensor in copies:
        view.copy_(tensor)
    for group, saved_group in zip(groups, saved_groups, strict=True):
        group.update(saved_group, params=group["params"])


def _copies_for(
    key: str, own: State, saved: Mapping[str, Any]
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Lets a run go on with packets or without, whichever it had."""
    arrays = {name: tensor for name, tensor in saved.items() if name != "residual"}
    if "residual" in own:
        arrays["residual"] = saved.get("residual", torch.zeros_like(own["residual"]))
    if unshared := arrays.keys() ^ own.keys():
        raise Error(
            f"only one of the saved run and this one keeps {min(unshared)!r}; make the "
            "optimizer with that run's method, betas, grafting, momentum, sides and width"
        )
    return [(own[name], tensor) for name, tensor in check_tensors(key, {key: arrays}, own).items()]
