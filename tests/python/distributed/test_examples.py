"""The examples start with torchrun, learn and end cleanly."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize(
    ("name", "steps", "ratio"),
    [
        ("sync.py", 100, 1000),
        ("ddp.py", 20, 100),
        ("diloco.py", 110, 100),
        ("sharded_shampoo.py", 20, 16),
    ],
)
def test_an_example_learns(name, steps, ratio):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, *address, EXAMPLES / name, str(steps)],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    accuracy, sent = re.search(r"Accuracy ([\d.]+)%, with ([\d,]+) bytes", done.stdout).groups()
    assert float(accuracy) > 55
    assert int(sent.replace(",", "")) <= 2_678_824 / ratio


def test_a_replica_is_killed_and_comes_back():
    command = [sys.executable, EXAMPLES / "torchft_replicas.py", "40"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-5000:]
    assert "among 2" in done.stdout.partition("killed")[2]
    ends = re.findall(r"holds (\w+), with an accuracy of ([\d.]+)%", done.stdout)
    assert ends == [ends[0]] * 3
    assert float(ends[0][1]) > 70
