"""The door to the planner, whose part of torch takes long to import."""

from typing import Any


def load_planner() -> Any:
    """Makes a planner with which `torch.distributed.checkpoint.load` may change the ranks.

    The state of a `Sync`, a `GradientCompression` or a `DiLoCo` then loads on any number of ranks
    and shards. The saved ranks' residuals are divided among the new ones, so that none is lost.
    All else is loaded as by torch's default planner.

    Returns:
        A planner for one call, to give as its `planner`.

    Examples:
        After `torch.distributed.init_process_group`, on every rank:

        >>> import shoestring.torch, torch
        >>> import torch.distributed.checkpoint as dcp
        >>> diloco = shoestring.torch.DiLoCo(torch.nn.Linear(100, 100), local_steps=20)
        >>> _ = dcp.save({"diloco": diloco}, checkpoint_id="saved")
        >>> planner = shoestring.torch.load_planner()
        >>> dcp.load({"diloco": diloco}, checkpoint_id="saved", planner=planner)
    """
    from shoestring.torch._sync.planner import LoadPlanner

    return LoadPlanner()
