"""Sync under torchft: through faults, and beside torchft's own Streaming DiLoCo."""

import statistics
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from typing import Any

import torch

import real_ranks
import shoestring.torch
from processes import loopback_bytes
from real_ranks import STEPS
from replicas import CONTEXT, Fault, lighthouse, manager_for, new_store, trial
from tables import print_table

_TRIALS, _SEEDS, _RATIO = 30, (0, 1, 2), 1000
_ABSENCE = range(2 * STEPS // 5, 3 * STEPS // 5)
_OUTER_STEPS = ((0.7, 0.9), (1.0, 0.5))  # the paper's, and one for short runs
_RATES = (5e-4, 1e-3, 2e-3)  # for Streaming DiLoCo, which does badly at all-reduce's
_PATIENCE = timedelta(seconds=60)


def report() -> None:
    """Prints three tables. Nothing else should use the loopback interface meanwhile."""
    CONTEXT.set_forkserver_preload(["torch._dynamo", __name__])
    report_trials()
    report_absence()
    report_streaming()


def report_trials() -> None:
    """A trial that hangs raises."""
    counts = Counter[tuple[str, str]]()
    for fault in map(Fault.draw, range(_TRIALS)):
        ends = [result[0] for result in trial(fault) if result]
        counts[fault.kind, "Trials"] += 1
        counts[fault.kind, "Replicas that ended"] += len(ends)
        counts[fault.kind, "Trials that ended with one model"] += len(set(ends)) == 1
    kinds, titles = (list(dict.fromkeys(each)) for each in zip(*counts, strict=True))
    print_table(["Fault", *titles], ([k, *(str(counts[k, t]) for t in titles)] for k in kinds))


def report_absence() -> None:
    """Both runs see the same number of samples."""
    steps = STEPS - len(_ABSENCE) // 3
    calm = [_run(_sync, [(n, seed, steps) for n in range(3)])[0] for seed in _SEEDS]
    lives = [(0, None), (1, None), (2, "leaves"), (2, "returns")]
    lost = [_run(_sync, [(n, seed, STEPS, life) for n, life in lives])[0] for seed in _SEEDS]
    rows = [["undisturbed", str(steps), _spread(calm), ""]]
    change = statistics.fmean(lost) / statistics.fmean(calm) - 1
    rows.append(["one is away for a fifth", str(STEPS), _spread(lost), f"{change:+.1%}"])
    print_table(["Three replicas", "Steps", "Loss", "Change"], rows)


def report_streaming() -> None:
    """The bytes are all on the interface, those of the quorums too."""

    def row(name: str, work: Callable[..., float], *settings: object) -> list[str]:
        runs = [_run(work, [(n, seed, *settings) for n in range(2)]) for seed in _SEEDS]
        losses, nbytes = zip(*runs, strict=True)
        return [name, f"{statistics.fmean(nbytes) / 2 / STEPS / 1e3:.1f}", _spread(list(losses))]

    def first_loss(setting: tuple[float, ...]) -> float:
        return _run(_streaming, [(n, _SEEDS[0], *setting) for n in range(2)])[0]

    best = min(((rate, *outer) for rate in _RATES for outer in _OUTER_STEPS), key=first_loss)
    rows = [row(f"Streaming DiLoCo, at its best rates and momentum: {best}", _streaming, *best)]
    rows.append(row(f"Sync at {_RATIO:,}×", _sync, STEPS))
    print_table(["Two replicas", "kB a step", "Loss"], rows)


def _spread(losses: list[float]) -> str:
    return f"{statistics.fmean(losses):.3f} ± {statistics.stdev(losses):.3f}"


def _run(work: Callable[..., float], replicas: list[tuple[Any, ...]]) -> tuple[float, int]:
    """Gives the first replica's loss, and the bytes of all."""
    starters = len({arguments[0] for arguments in replicas})
    with lighthouse() as address, CONTEXT.Manager() as shared:
        signals, before = (shared.Barrier(starters), shared.Event()), loopback_bytes()
        with ProcessPoolExecutor(len(replicas), CONTEXT) as pool:
            jobs = [pool.submit(work, address, signals, *arguments) for arguments in replicas]
            losses = [job.result() for job in jobs]
        return losses[0], loopback_bytes() - before


def _sync(
    address: str, signals: Any, replica: int, seed: int, steps: int, life: str | None = None
) -> float:
    (ready, may_return), model, store = signals, real_ranks.new_model(seed), new_store()
    optimizer = real_ranks.adamw(model)
    if life == "returns":
        real_ranks.take_step(model, optimizer, replica, 0)  # so that it is quick to start
        may_return.wait()
    heals = {"load_state_dict": optimizer.load_state_dict, "state_dict": optimizer.state_dict}
    manager = manager_for(address, replica, store, timeout=_PATIENCE, init_sync=False, **heals)
    if life != "returns":
        ready.wait()
    sync = shoestring.torch.Sync(model, optimizer, ratio=_RATIO, manager=manager)
    while (step := sync.stats().steps) < (_ABSENCE.start if life == "leaves" else steps):
        if replica == 0 and step == _ABSENCE.stop:
            may_return.set()
        real_ranks.take_step(model, optimizer, 10 * seed + replica, step, steps)
    if life == "leaves":
        manager._pg.abort()
    else:
        sync.finish()
    manager.shutdown()
    return real_ranks.held_out_loss(model)


def _streaming(
    address: str, signals: Any, replica: int, seed: int, rate: float, *outer: float
) -> float:
    """Two fragments, each of which meets once in 20 steps and lands two steps later."""
    from torchft.local_sgd import DiLoCo

    model: Any = real_ranks.new_model(seed)
    optimizer, store = real_ranks.adamw(model, rate), new_store()
    manager = manager_for(address, replica, store, timeout=_PATIENCE, init_sync=False)
    halves = (
        [model.tokens, model.places, model.blocks[0]],
        [model.blocks[1], model.norm, model.head],
    )
    fragments = [torch.nn.ModuleList(half) for half in halves]
    outers = [torch.optim.SGD(f.parameters(), *outer, nesterov=True) for f in fragments]
    signals[0].wait()
    with DiLoCo(manager, fragments, optimizer, outers, 20, pin_memory=False, fragment_sync_delay=2):
        for step in range(STEPS):
            real_ranks.take_step(model, optimizer, 10 * seed + replica, step)
    manager.shutdown()
    return real_ranks.held_out_loss(model)
