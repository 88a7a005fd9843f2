"""A process group of this process alone, for the manual's examples."""

import os
import tempfile
from contextlib import contextmanager
from unittest import mock


@contextmanager
def group_of_one(*, is_needed):
    if not is_needed:
        yield
        return
    import torch.distributed as dist

    on_loopback = mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo")
    with on_loopback, tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=1, rank=0)
        try:
            yield
        finally:
            dist.destroy_process_group()
