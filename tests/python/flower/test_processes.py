"""Flower as it is deployed, and its simulation engine."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from deployment import Deployment, kill

HERE = Path(__file__).parent


def test_supernodes_train_though_one_is_killed(tmp_path):
    with ThreadPoolExecutor() as pool, Deployment(tmp_path / "home") as flower:
        flower.add_node(0, 2)
        victim = flower.add_node(1, 2)
        log = pool.submit("".join, flower.run(HERE / "app", 240, folder=str(tmp_path)))
        while not log.done() and not (tmp_path / "round-2-node-1").exists():
            time.sleep(0.1)
        kill(victim)
        flower.add_node(1, 2)
        log = log.result()

    assert (tmp_path / "report.json").exists(), log
    report = json.loads((tmp_path / "report.json").read_text())
    assert not list((tmp_path / "state").iterdir())
    assert report["left"] < 0.08  # Four halvings leave 0.0625.
    assert len({(tmp_path / f"round-1-node-{n}").read_text() for n in (0, 1)}) == 1
    full, patch = 360_000, 3600 + 300
    down = [metrics["shoestring/bytes-down"] for metrics in report["metrics"]]
    assert 2 * full / 8 < down[0] < 2 * full / 4
    assert down[1] <= 2 * patch
    assert full / 13 < down[2] < full / 9 + patch  # The successor gets a lossy copy.
    assert down[3] < full / 4
    assert all(metrics["shoestring/bytes-up"] <= 2 * patch for metrics in report["metrics"])


def test_the_example_learns_in_the_simulation_engine(tmp_path):
    with Deployment(tmp_path, is_simulation=True) as flower:
        log = "".join(flower.run(HERE.parents[2] / "examples" / "flower", 240, rounds=2, steps=30))
    assert "shoestring/bytes-up" in log, log
    assert float(re.search(r"Final accuracy: ([\d.]+)%", log)[1]) > 55
