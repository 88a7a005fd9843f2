"""Data-parallel training between two network namespaces, over a link of limited rate."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from data_parallel import Job
from tables import print_table

_STEPS = 600
_PLAIN = "all-reduce"
_METHODS = (_PLAIN, "fp16 hook", "PowerSGD", "our hook, 100×", "our hook, 1000×", "Sync, 1000×")
_MBITS = (10, 100, 1000)
_WARM_UP = 2  # steps: DDP rebuilds its buckets, and PowerSGD and Sync start

Pairs = list[list[float]]


class _Method(NamedTuple):
    steps: list[float]
    losses: list[float]
    seconds: dict[int, float]  # for a step, by the link's rate
    nbytes: float  # that a rank sends in a step

    def steps_to(self, loss: float) -> float:
        """Gives NaN if it never gets there."""
        least = np.minimum.accumulate(self.losses)
        return float(np.interp(-loss, -least, self.steps, right=np.nan))


def report(plot: Path) -> None:
    """Prints the tables, and plots the loss against time and against bytes.

    The link does not change a run's values. So each method is trained once at full speed, and its
    steps are timed apart at each rate.
    """
    if not _can_make_links():
        return
    curves = _run([Job(name, _STEPS) for name in _METHODS])
    timings = {rate: _run([_timed(name, rate) for name in _METHODS], rate) for rate in _MBITS}
    methods = {}
    for place, name in enumerate(_METHODS):
        timed = {rate: np.array(timings[rate][place][_WARM_UP:]) for rate in _MBITS}
        seconds = {rate: float(pairs[:, 0].mean()) for rate, pairs in timed.items()}
        steps, losses = np.transpose(curves[place]).tolist()
        methods[name] = _Method(steps, losses, seconds, float(timed[100][:, 1].mean()))
    _print(methods)
    _plot(methods, plot)


def _can_make_links() -> bool:
    if not (is_able := os.geteuid() == 0 and bool(shutil.which("tc"))):
        print("Network namespaces need root and iproute2, so this part is left out.\n")
    return is_able


def _timed(name: str, rate: int) -> Job:
    is_slow = rate == 10 and name in _METHODS[:2]
    return Job(name, _WARM_UP + (3 if is_slow else 20), is_timed=True)


def _print(methods: dict[str, _Method]) -> None:
    plain, rates = methods[_PLAIN], [f"{rate:,} Mbit/s" for rate in _MBITS]
    rows = (
        [
            name,
            f"{method.losses[-1]:.3f}",
            f"{method.losses[-1] / plain.losses[-1] - 1:+.1%}",
            f"{method.nbytes / 1e3:,.0f}",
            *(f"{method.seconds[rate]:.2f}" for rate in _MBITS),
        ]
        for name, method in methods.items()
    )
    print_table(
        ["Method", "Final loss", "Change", "kB a step", *(f"s at {r}" for r in rates)], rows
    )

    def speed_up(method: _Method, rate: int) -> str:
        loss = max(min(method.losses), min(plain.losses))
        ours, theirs = (m.steps_to(loss) * m.seconds[rate] for m in (method, plain))
        return f"{theirs / ours:.1f}×"

    rows = ([name, *(speed_up(methods[name], rate) for rate in _MBITS)] for name in _METHODS[1:])
    print_table(["All-reduce's time to the same loss, over that of", *rates], rows)


def _plot(methods: dict[str, _Method], path: Path) -> None:
    figure = Figure((13, 3.4), layout="constrained")
    *by_time, by_bytes = figure.subplots(1, len(_MBITS) + 1, sharey=True)
    for name, method in methods.items():
        steps = np.array(method.steps)
        for axes, rate in zip(by_time, _MBITS, strict=True):
            axes.semilogx(steps * method.seconds[rate], method.losses)
            axes.set_xlabel(f"Seconds at {rate:,} Mbit/s")
        by_bytes.semilogx(steps * method.nbytes / 1e6, method.losses, label=name)
    by_bytes.set_xlabel("MB sent by a rank")
    by_time[0].set_ylabel("Held-out loss, in nats a byte")
    figure.legend(loc="outside upper center", ncols=len(methods), frameon=False)
    figure.savefig(path, dpi=90)


def _run(jobs: Sequence[Job], rate: int | None = None) -> list[Pairs]:
    """Gives the first rank's figures for each job."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
    worker = [sys.executable, str(Path(__file__).with_name("data_parallel.py"))]
    with tempfile.TemporaryDirectory() as folder, _link(rate) as hosts, ExitStack() as stack:
        ranks = []
        for rank, host in enumerate(hosts):
            arguments = [str(rank), f"{folder}/store", json.dumps(jobs)]
            command = ["ip", "netns", "exec", host, *worker, *arguments]
            ranks.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE))
            stack.callback(ranks[-1].kill)
        figures: list[Pairs] = json.loads(ranks[0].communicate()[0])
        return figures


@contextmanager
def _link(rate: int | None) -> Iterator[list[str]]:
    """Gives two namespaces, joined by a wire of this many Mbit/s each way."""

    def call(command: str) -> None:
        subprocess.run(command.split(), check=True)

    hosts = [f"shoestring-{os.getpid()}-{rank}" for rank in range(2)]
    with ExitStack() as stack:
        for host in hosts:
            call(f"ip netns add {host}")
            stack.callback(call, f"ip netns delete {host}")
        call(f"ip -n {hosts[0]} link add wire type veth peer name wire netns {hosts[1]}")
        for number, host in enumerate(hosts, 1):
            call(f"ip -n {host} address add 10.0.0.{number}/24 dev wire")
            call(f"ip -n {host} link set wire up")
            call(f"ip -n {host} link set lo up")
            if rate:  # A burst is 2 ms' worth, so that no packet of ours slips through in one.
                shape = f"tbf rate {rate}mbit burst {max(250 * rate, 3200)} latency 200ms"
                call(f"tc -n {host} qdisc add dev wire root {shape}")
        yield hosts
