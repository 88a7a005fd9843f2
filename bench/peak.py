"""A step's peak memory, by other means than `fit_memory` has. The tests use this too."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch


def peak_of(step: Callable[[], object], device: str = "cpu") -> int:
    """Gives by how many bytes the allocator's own running total rises at most."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return int(torch.cuda.max_memory_allocated() - before)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True, acc_events=True) as run:
        step()
    with tempfile.TemporaryDirectory() as folder:
        run.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    changes = sorted((e for e in events if e["name"] == "[memory]"), key=lambda e: e["ts"])
    totals = [change["args"]["Total Allocated"] for change in changes]
    return int(max(totals) - (totals[0] - changes[0]["args"]["Bytes"]))
