"""The docs' Python examples run."""

import re
from pathlib import Path

import pytest
import torch.distributed as dist

ROOT = Path(__file__).parents[2]


def code_in(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    return "\n".join(blocks)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/api.md",
        "docs/codecs.md",
        "docs/replicas.md",
        "docs/flower.md",
        "docs/recompute.md",
        "docs/shampoo.md",
    ],
)
def test_examples_run(page):
    if "flwr" in (code := code_in(page)):
        pytest.importorskip("flwr", reason="needs Python 3.11")
    exec(code, {})


def test_distributed_examples_run(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        exec(code_in("docs/distributed.md"), {})
    finally:
        dist.destroy_process_group()
