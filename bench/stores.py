"""Weight sync through a store: bytes, speed, memory, and catching up."""

import statistics
import tempfile
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem

import shoestring
from corpus import trajectories
from rivals import lossless
from rivals.xor_sync import Tensors, XorPublisher, apply_file, as_arrays, index_bytes
from tables import print_table

_CACHE = Path(__file__).parents[1] / "build" / "corpus"
_STEPS, _GAPS = 40, (3, 8, 11, 20)
_DISTILGPT2 = partial(trajectories.replay, "distilbert/distilgpt2", _STEPS, _CACHE)
_SMOLLM2 = partial(trajectories.replay, "HuggingFaceTB/SmolLM2-135M-Instruct", 3, _CACHE)


def report() -> None:
    """Prints three tables."""
    headings = ["Step", "Bytes", "XOR, zstd 19", "Over ours", "Indices and values", "Over ours"]
    sizes = [
        *_sizes("distilgpt2", _DISTILGPT2(), (1, 20, 40)),
        *_sizes("SmolLM2", _SMOLLM2(), (3,)),
    ]
    print_table(headings, sizes)
    headings = ["Model", "Call", "Seconds", "XOR, zstd 1", "Ratio", "Copies held", "At the peak"]
    print_table(headings, (row for times in (1, 10) for row in _speeds(times)))
    fsspec.register_implementation("slow", _SlowFolder, clobber=True)
    headings = ["Store", "MB written a step", "Worker", "Most bytes", "Most time", "Mean MB"]
    print_table(headings, (row for scheme in ("file", "slow") for row in _gaps(scheme)))


def _sizes(name: str, run: Iterator[Tensors], steps: tuple[int, ...]) -> Iterator[list[str]]:
    publisher = shoestring.Publisher(next(run), history=0)
    for step, weights in enumerate(run, 1):
        old = as_arrays(publisher.replica) if step in steps else None
        ours = len(publisher.publish(weights))
        if old:
            new = as_arrays(weights)
            theirs = lossless.make_patch(new, old, 19).nbytes, index_bytes(new, old)
            cells = (cell for nbytes in theirs for cell in (f"{nbytes:,}", f"{nbytes / ours:.2f}×"))
            yield [f"{name}, {step}", f"{ours:,}", *cells]


def _speeds(times: int) -> Iterator[list[str]]:
    """The larger model is rotated copies of the first. The first fetch is a new worker's."""
    run = _DISTILGPT2()

    def enlarged(weights: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        for turn in range(times):
            yield from ((f"{turn}.{name}", x.roll(turn)) for name, x in weights.items())

    masters = {name: x.float() for name, x in enlarged(next(run))}
    theirs = {name: x.bfloat16() for name, x in masters.items()}
    ours = {name: torch.ones_like(x) for name, x in theirs.items()}
    meter = _Meter(sum(x.nbytes for x in ours.values()))
    with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
        file, options = Path(folder, "xor"), dict[str, Any](threads=1)
        peer, in_place = (
            XorPublisher(masters, file),
            shoestring.Subscriber(folder, model=ours, **options),
        )
        copying = shoestring.Subscriber(folder, framework="torch", **options)
        create = partial(shoestring.Publisher, masters, store=folder, dtype="bfloat16", **options)
        publisher = meter.run("publish", create)
        meter.run("fetch and `apply`", lambda: in_place.wait().apply())
        meter.run("fetch and `changes`", lambda: deque(copying.wait().tensors(), 0))
        for _ in range(5):
            for name, tensor in enlarged(next(run)):
                masters[name].copy_(tensor)
            meter.run("publish", lambda: publisher.publish(masters), lambda: _settle(publisher))
            meter.run("their publish", lambda: peer.publish(masters))
            meter.run(
                "fetch and `apply`", lambda: meter.time("`apply` alone", in_place.wait().apply)
            )
            meter.run("fetch and `changes`", lambda: deque(copying.wait().changes(), 0))
            meter.run("their apply", lambda: apply_file(file, theirs))
        publisher.close()
    if shoestring.fingerprint(ours) != shoestring.fingerprint(theirs):
        raise RuntimeError("the workers differ")
    for call in ("publish", "fetch and `changes`", "fetch and `apply`", "`apply` alone"):
        own, other = (
            meter.median(call),
            meter.median("their " + ("publish" if call == "publish" else "apply")),
        )
        cells = [f"{own:.3f}", f"{other:.3f}", f"{other / own:.2f}×", *meter.copies(call)]
        yield [f"{meter.model_bytes / 1e6:,.0f} MB", call, *cells]


def _gaps(scheme: str) -> Iterator[list[str]]:
    """Each figure is over that of a worker that fetches the first full copy."""
    run = _DISTILGPT2()
    with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
        join = partial(shoestring.Subscriber, f"{scheme}://{folder}", framework="torch", threads=1)
        publisher = shoestring.Publisher(next(run), store=f"{scheme}://{folder}", threads=1)
        workers = {gap: join() for gap in _GAPS}
        full = [*map(statistics.median, zip(*map(_catch_up, workers.values()), strict=True))]
        first, written = {*Path(folder).glob("*/*")}, dict[Path, int]()
        costs = defaultdict(list)
        for step, weights in enumerate(run, 1):
            publisher.publish(weights)
            _settle(publisher)
            written |= {path: path.stat().st_size for path in {*Path(folder).glob("*/*")} - first}
            for gap in (gap for gap in _GAPS if step % gap == 0):
                costs[f"every {gap} steps"].append(_catch_up(workers[gap]))
            if step % 4 == 3:  # just before the patches are merged
                costs["new"].append(_catch_up(join()))
    for worker, found in costs.items():
        nbytes, seconds = zip(*found, strict=True)
        yield [
            "a local disk" if scheme == "file" else "1 Gbit/s",
            f"{sum(written.values()) / _STEPS / 1e6:.1f}",
            worker,
            *(f"{max(each) / one:.2f}×" for each, one in zip((nbytes, seconds), full, strict=True)),
            f"{statistics.fmean(nbytes) / 1e6:.1f}",
        ]


def _catch_up(subscriber: shoestring.Subscriber) -> tuple[float, float]:
    start, before = time.perf_counter(), subscriber.bytes_fetched
    deque(subscriber.wait().tensors(), 0)
    return subscriber.bytes_fetched - before, time.perf_counter() - start


def _settle(publisher: shoestring.Publisher) -> None:
    """Waits for the work that would overlap with the next training step."""
    if publisher._writer:
        publisher._writer._wait()


class _Meter:
    """Keeps each party's times, and the private memory that its calls leave behind or reach."""

    def __init__(self, model_bytes: int) -> None:
        self.model_bytes = model_bytes
        self._seconds: dict[str, list[float]] = defaultdict(list)
        self._held: dict[str, int] = defaultdict(int)
        self._peak: dict[str, int] = defaultdict(int)

    def time(self, name: str, work: Callable[[], Any]) -> Any:
        start, result = time.perf_counter(), work()
        self._seconds[name].append(time.perf_counter() - start)
        return result

    def run(self, name: str, work: Callable[[], Any], then: Callable[[], object] = tuple) -> Any:
        done, samples = threading.Event(), [_private_bytes()]

        def sample() -> None:
            while not done.wait(0.005):
                samples.append(_private_bytes())

        (sampler := threading.Thread(target=sample)).start()
        result = self.time(name, work)
        then()
        done.set()
        sampler.join()
        self._peak[name] = max(self._peak[name], self._held[name] + max(samples) - samples[0])
        self._held[name] += _private_bytes() - samples[0]
        return result

    def median(self, name: str) -> float:
        return statistics.median(self._seconds[name][-5:])

    def copies(self, name: str) -> list[str]:
        both = self._held, self._peak
        return [f"{each[name] / self.model_bytes:.2f}" if name in each else "" for each in both]


def _private_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])


class _SlowFolder(LocalFileSystem):  # type: ignore[misc]
    """Each transfer also takes as long as it would at 1 Gbit/s."""

    protocol = "slow"

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return path.removeprefix("slow://")

    def cat_file(self, path: str) -> bytes:
        self._wait_for(path)
        return Path(path).read_bytes()

    def pipe_file(self, path: str, data: bytes, **options: Any) -> None:
        super().pipe_file(path, data, **options)
        self._wait_for(path)

    def cp_file(self, source: str, target: str, **options: Any) -> None:
        super().cp_file(source, target, **options)
        self._wait_for(target)

    def _wait_for(self, path: str) -> None:
        time.sleep(Path(path).stat().st_size / 125e6)
